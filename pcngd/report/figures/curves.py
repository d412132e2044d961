"""Measures against steps, for the best setting of each method."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, Look, canvas, class_label
from pcngd.report.figures.looks import class_groups, method_looks
from pcngd.report.figures.scales import linear_y_axis, log_y_axis, step_axis
from pcngd.report.metrics import FIRST_COSINES
from pcngd.report.problems import Problem
from pcngd.report.statistics import Array, band, mean_of_known

SHARE = (-0.02, 1.02)
MOST_SINGLE_CLASSES = 10  # drawn as thin lines behind their groups
BANDS = "Each method at its best setting. Lines: mean over replicas; bands: ± one standard error."


def overview(problem: Problem) -> Figure:
    rare, looks = problem.rarest, method_looks(problem)
    titles = [f"Rarest class: {class_label(problem.classes, rare)} ({problem.counts[rare]:,} examples)", "Macro recall"]
    figure, panels = method_canvas(problem, titles, ("step", "test recall"))
    for method, look in zip(problem.methods, looks, strict=True):
        plot_band(panels[0], method.best.steps, method.best.curves("test/recall")[:, :, rare], look, shade(problem))
    plot_methods(panels[1], problem, "test/macro_recall")
    for axes in panels:
        step_axis(axes, last_step(problem))
        axes.set_ylim(*SHARE)
    return figure


def macro_recall(problem: Problem) -> Figure:
    labels, note = (["step", "seconds of training"], "test macro recall"), "Dashed grey: the threshold of τ."
    figure, (by_step, by_time) = method_canvas(problem, ["", ""], labels, note)
    plot_methods(by_step, problem, "test/macro_recall")
    plot_methods(by_time, problem, "test/macro_recall", against="seconds")
    step_axis(by_step, last_step(problem))
    for axes in (by_step, by_time):
        axes.axhline(problem.threshold, color=GREY, linewidth=0.8, linestyle="--")
        axes.set_ylim(*SHARE)
    return figure


def angles(problem: Problem) -> Figure | None:
    def in_degrees(cosines: Array) -> Array:
        degrees = np.degrees(np.arccos(cosines.clip(-1, 1)))
        degrees[:, :, 0] = np.nan  # the first class's angle to itself
        return degrees

    label = f"angle to class {class_label(problem.classes, 0)} (°)"
    return by_class(problem, FIRST_COSINES, label, (80, 100), in_degrees)


def by_class(
    problem: Problem,
    key: str,
    label: str,
    including: tuple[float, float] | None = None,
    convert: Callable[[Array], Array] = np.asarray,
) -> Figure | None:
    """A panel for each method that has the measure. The y axis is linear if it is `including` a range, else log."""
    shown = {one: values for one in problem.methods if not np.isnan(values := convert(one.best.curves(key))).all()}
    if not shown:
        return None
    groups = [
        group
        for group in class_groups(problem)
        if not all(np.isnan(values[:, :, group.members]).all() for values in shown.values())
    ]
    singles = 3 < len(problem.classes) <= MOST_SINGLE_CLASSES
    note = f"{BANDS} Thin lines: single classes." if singles else BANDS
    legend = [(group.label, {"color": group.colour}) for group in groups]
    figure, panels = canvas(problem.name, [method.label for method in shown], ("step", label), note, legend)
    drawn = []
    for axes, (method, values) in zip(panels, shown.items(), strict=True):
        for group in groups:
            members = values[:, :, group.members]
            drawn.append(plot_band(axes, method.best.steps, mean_of_known(members, 2), {"color": group.colour}))
            if singles:
                drawn += list(mean_of_known(members, 0)) if including else []
                axes.plot(method.best.steps, mean_of_known(members, 0), color=group.colour, linewidth=0.5, alpha=0.45)
    for axes in panels:
        step_axis(axes, last_step(problem))
        if including:
            linear_y_axis(axes, drawn, including)
        else:
            log_y_axis(axes, drawn)
    return figure


def method_canvas(
    problem: Problem,
    titles: Sequence[str],
    labels: tuple[str | Sequence[str], str],
    note: str = "",
    size: tuple[float, float] | None = None,
) -> tuple[Figure, list[Axes]]:
    """Panels with a line for each method."""
    legend = [(method.label, look) for method, look in zip(problem.methods, method_looks(problem), strict=True)]
    size = size or ((3.6, 2.4) if len(problem.methods) <= 8 else (5.2, 3.8))
    return canvas(problem.name, titles, labels, f"{BANDS} {note}".strip(), legend, size)


def plot_methods(axes: Axes, problem: Problem, key: str, against: str | None = None) -> None:
    """Against steps, or against another measure's mean."""
    for method, look in zip(problem.methods, method_looks(problem), strict=True):
        x = mean_of_known(method.best.curves(against), 0) if against else method.best.steps
        plot_band(axes, x, method.best.curves(key), look, shade(problem))


def plot_band(axes: Axes, x: Sequence[float] | Array, values: Array, look: Look, alpha: float = 0.18) -> Array:
    """Draws the mean of `values`, by replica and step, with its standard error. Returns the mean."""
    mean, error = band(values)
    error[np.isinf(error)] = np.nan
    if axes.get_yscale() == "log":  # zero has no place on it
        mean[mean <= 0], error[mean <= error] = np.nan, np.nan
    known = np.pad(~np.isnan(mean), 1)
    lone = np.flatnonzero(known[1:-1] & ~known[:-2] & ~known[2:]).tolist()  # a line would not show these
    axes.plot(x, mean, marker="." if lone else "", markevery=lone, **look)
    if not np.isnan(error).all():
        axes.fill_between(x, mean - error, mean + error, color=look["color"], alpha=alpha, linewidth=0)
    return mean


def shade(problem: Problem) -> float:
    """Many bands on top of one another must not hide the lines."""
    return min(0.18, 0.8 / len(problem.methods))


def last_step(problem: Problem) -> int:
    return max(method.best.steps[-1] for method in problem.methods)
