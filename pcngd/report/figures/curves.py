"""Measures against steps, for the best setting of each method."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, Look, canvas, class_label
from pcngd.report.figures.looks import Groups, class_groups, method_looks, nth_look
from pcngd.report.figures.scales import log_y_axis, step_axis
from pcngd.report.labels import counted
from pcngd.report.metrics import FIRST_COSINES, PRECISIONS
from pcngd.report.problems import ComparedMethod, Problem
from pcngd.report.statistics import Array, band, mean_of_known
from pcngd.store.measures import RECALL_LEVELS, entry_names

MOST_SINGLE_LINES = 10  # classes, drawn thin behind their groups; the entries of a list
BETWEEN_MARKS = 0.2  # of a panel's diagonal


def overview(problem: Problem) -> Figure:
    """The paper's main picture."""
    rare = class_label(problem.classes, problem.rarest)
    about = f"Rarest class: {rare} ({counted(problem.counts[problem.rarest], 'example')})"
    titles = [about, about, "All classes"]
    figure, (recall, loss, macro) = method_canvas(problem, titles, ("step", "test recall"))
    plot_methods(recall, problem, "test/rare_recall")
    plot_methods(loss, problem, "train/rare_loss")
    plot_methods(macro, problem, "test/macro_recall")
    loss.set_ylabel("training loss")
    macro.set_ylabel("test macro recall")
    return figure


def macro_recall(problem: Problem) -> Figure:
    labels = (["step", "seconds of training"], "test macro recall")
    figure, (by_step, by_time) = method_canvas(problem, ["", ""], labels, sharey=True)
    plot_methods(by_step, problem, "test/macro_recall")
    plot_methods(by_time, problem, "test/macro_recall", "seconds")
    mark_threshold(figure, problem)
    return figure


def precision_recall(problem: Problem) -> Figure | None:
    precisions = {method: method.best.details(PRECISIONS) for method in problem.methods}
    if all(values is None for values in precisions.values()):
        return None
    rare = class_label(problem.classes, problem.rarest)
    figure, (axes,) = method_canvas(problem, [""], (f"test recall of class {rare}", "test precision"))
    for method, look in method_looks(problem).items():
        if (values := precisions[method]) is not None:
            plot_band(axes, np.linspace(0, 1, RECALL_LEVELS), values, look, shade(problem))
    return figure


def by_class(problem: Problem, key: str, label: str, log: bool = False) -> Figure | None:
    return by_entry(problem, measured(problem, key), class_groups(problem), label, log)


def angles(problem: Problem) -> Figure | None:
    cosines = measured(problem, FIRST_COSINES)
    degrees = {method: np.degrees(np.arccos(values.clip(-1, 1))) for method, values in cosines.items()}
    for values in degrees.values():
        values[:, :, 0] = np.nan  # the first class's angle to itself
    return by_entry(problem, degrees, class_groups(problem), f"angle to class {class_label(problem.classes, 0)} (°)")


def own_measure(problem: Problem, key: str) -> Figure | None:
    """A number gets a line for each method, and a list a panel for each. One that stays at zero gets nothing."""
    curves = measured(problem, key)
    if not any(np.nan_to_num(values).any() for values in curves.values()):
        return None
    first = next(iter(curves))
    curves = {method: values for method, values in curves.items() if values.shape[2:] == curves[first].shape[2:]}
    if curves[first].ndim == 2:
        figure, (axes,) = method_canvas(problem, [""], ("step", key), methods=list(curves))
        plot_methods(axes, problem, key, methods=list(curves))
        return figure
    length = curves[first].shape[2]
    # Nothing says that a user's own list goes by class, even where it is as long.
    is_users = key in first.config.get("own_measures", ())
    names = [f"entry {number}" for number in range(length)] if is_users else entry_names(key, length, first.config)
    groups: Groups = {f"mean of its {length} entries": (list(range(length)), nth_look(0))}
    if names == problem.classes:
        groups = class_groups(problem)
    elif length <= MOST_SINGLE_LINES:
        groups = {class_label(names, number): ([number], nth_look(number)) for number in range(length)}
    return by_entry(problem, curves, groups, key)


def by_entry(
    problem: Problem, curves: dict[ComparedMethod, Array], groups: Groups, label: str, log: bool = False
) -> Figure | None:
    """A panel for each method, and in it a line for each group of a list's entries."""
    known = {}
    for name, (members, look) in groups.items():
        if any(_is_known(values[:, :, members]) for values in curves.values()):
            known[name] = members, look
    if not known:
        return None
    singles = len(groups) < sum(len(members) for members, _ in groups.values()) <= MOST_SINGLE_LINES
    legend = [(name, look) for name, (_, look) in known.items()]
    note = "The thin lines are single classes." if singles else ""
    size = (1.6, 1.9 if len(curves) <= 3 else 1.6)
    figure, panels = canvas([method.label for method in curves], ("step", label), note, legend, size, sharey=True)
    if log:
        means = [mean_of_known(values[:, :, members], 2) for values in curves.values() for members, _ in known.values()]
        log_y_axis(panels[0], [mean_of_known(values, 0) for values in means])
    for axes, (method, values) in zip(panels, curves.items(), strict=True):
        for members, look in known.values():
            plot_band(axes, method.best.steps, mean_of_known(values[:, :, members], 2), look)
            if singles:
                each = mean_of_known(values[:, :, members], 0)
                axes.plot(method.best.steps, each, color=look["color"], linewidth=0.4, alpha=0.45)
        step_axis(axes, np.concatenate([other.best.steps for other in problem.methods]))
    return figure


def measured(problem: Problem, key: str) -> dict[ComparedMethod, Array]:
    """The curves of those methods that have any value of it."""
    curves = {method: method.best.curves(key) for method in problem.methods}
    return {method: values for method, values in curves.items() if _is_known(values)}


def method_canvas(
    problem: Problem,
    titles: Sequence[str],
    labels: tuple[str | Sequence[str], str],
    note: str = "",
    methods: Sequence[ComparedMethod] = (),
    sharey: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Panels with a line for each method, or for each of `methods`."""
    legend = [(method.label, look) for method, look in _looks(problem, methods).items()]
    return canvas(titles, labels, note, legend, (2.0, 2.1) if len(legend) <= 8 else (3.3, 2.8), sharey)


def plot_methods(
    axes: Axes, problem: Problem, key: str, against: str = "step", methods: Sequence[ComparedMethod] = ()
) -> None:
    """Against steps, or against another measure's mean. Steps and rounds get their own axis."""
    drawn = []
    for method, look in _looks(problem, methods).items():
        x = np.array(method.best.steps) if against == "step" else mean_of_known(method.best.curves(against), 0)
        plot_band(axes, x, method.best.curves(key), look, shade(problem))
        drawn.append(x)
    if against in ("step", "round"):
        step_axis(axes, np.concatenate(drawn))


def plot_band(axes: Axes, x: Sequence[float] | Array, values: Array, look: Look, alpha: float = 0.18) -> None:
    """Draws the mean of `values`, by replica and step, with its standard error."""
    mean, error = band(values)
    error[np.isinf(error)] = np.nan
    if axes.get_yscale() == "log":  # zero has no place on it
        error[mean <= error] = np.nan
        mean[mean <= 0] = np.nan
    known = np.pad(~np.isnan(mean), 1)
    lone = np.flatnonzero(known[1:-1] & ~known[:-2] & ~known[2:]).tolist()  # a line would not show these
    if lone or not known.any():
        marks: Look = {"marker": look["marker"] or ".", "markevery": lone}
    else:  # each line's marks begin elsewhere, so that lines on top of one another both show
        marks = {"markevery": (BETWEEN_MARKS * (0.38 * len(axes.lines) % 1), BETWEEN_MARKS)}
    axes.plot(x, mean, **look | marks)
    if _is_known(error):
        axes.fill_between(x, mean - error, mean + error, color=look["color"], alpha=alpha, linewidth=0)


def mark_threshold(figure: Figure, problem: Problem) -> None:
    """Only where the curves come near it, so that it does not stretch the axis."""
    low, high = figure.axes[0].get_ylim()
    if low < problem.threshold < high:
        figure.set_label("The thin grey line is the threshold of τ.")
        for axes in figure.axes:
            axes.axhline(problem.threshold, color=GREY, linewidth=0.5)


def shade(problem: Problem) -> float:
    """Many bands on top of one another must not hide the lines."""
    return min(0.18, 0.8 / len(problem.methods))


def _looks(problem: Problem, methods: Sequence[ComparedMethod]) -> dict[ComparedMethod, Look]:
    looks = method_looks(problem)
    return {method: looks[method] for method in methods or problem.methods}


def _is_known(values: Array) -> bool:
    return not np.isnan(values).all()
