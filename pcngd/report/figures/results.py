"""Results in rows: the drop, τ and the paired differences by method; accuracy by client or domain."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import EDGE, GREY, INK, Look, canvas, class_label, text_width, wrapped
from pcngd.report.figures.looks import MARKERS, method_looks
from pcngd.report.figures.scales import log_axis, step_axis
from pcngd.report.pairs import compared, leader_pairs
from pcngd.report.problems import Problem
from pcngd.report.statistics import Array

DROPS = {
    "recall_drop": "fall of its recall",
    "loss_rise": "rise of its loss",
    "loss_rise_steps": "steps with a higher loss",
}
WIDEST_LABEL = 3.2


def drop(problem: Problem) -> Figure:
    note = f"Rarest class: {class_label(problem.classes, problem.rarest)}. Bars: mean; dots: replicas."
    figure, panels = _rows(problem.name, [method.label for method in problem.methods], list(DROPS.values()), note)
    for axes, result in zip(panels, DROPS, strict=True):
        means = [method.best.estimate(result).mean for method in problem.methods]
        axes.barh(range(len(means)), means, 0.6, color=[look["color"] for look in method_looks(problem)], alpha=0.55)
        points = [(x, row) for row, one in enumerate(problem.methods) for x in one.best.by_seed(result).values()]
        axes.plot(*zip(*points, strict=True), ".", color=INK, markersize=4, clip_on=False)
        axes.set_xlim(0, max((x for x, _ in points if x > 0), default=1) * 1.05)
        axes.locator_params("x", nbins=4, integer=result.endswith("steps"))
    return figure


def tau(problem: Problem) -> Figure:
    labels = [f"{one.label} ({one.best.reached_tau} of {len(one.best.runs)})" for one in problem.methods]
    note = "Dots: replicas; bar: median; arrow: not reached. Brackets: how many reached it."
    title = f"τ: steps to a test macro recall of {problem.threshold:g}"
    figure, (axes,) = _rows(problem.name, labels, [title], note, width=5)
    for row, (method, look) in enumerate(zip(problem.methods, method_looks(problem), strict=True)):
        reached = [value for value in method.best.by_seed("tau").values() if math.isfinite(value)]
        axes.plot(reached, [row] * len(reached), "o", color=look["color"], alpha=0.5, markersize=5)
        if math.isfinite(method.best.median_tau):
            axes.plot(method.best.median_tau, row, "|", color=INK, markersize=12, markeredgewidth=1.5)
        if len(reached) < len(method.best.runs):
            beyond: Look = {"transform": axes.get_yaxis_transform(), "clip_on": False}
            axes.plot(1.02, row, ">", color=look["color"], markerfacecolor="white", **beyond)
    taus = [value for method in problem.methods for value in method.best.by_seed("tau").values()]
    last = max(max(method.best.steps[-1] for method in problem.methods), 1)
    if min(taus) == 0:
        step_axis(axes, last)
    else:
        log_axis(axes, "x", min(*taus, last) / 2, last * 1.1)
    return figure


def differences(problem: Problem) -> Figure | None:
    pairs = leader_pairs(problem)
    if not any(pair.difference("macro_recall").count for pair in pairs):
        return None
    note = (
        f"{pairs[0].first.label}, the best on {problem.selection.place}, minus each rival on test, in points: "
        "right of zero it is ahead. Lines: 95% t intervals, paired by seed; a single shared seed gives none."
    )
    labels = [pair.second.label + (f" ({pair.caution})" if pair.caution else "") for pair in pairs]
    heading = f"{problem.name}: the lead of {pairs[0].first.label}"
    figure, panels = _rows(heading, labels, [f"{name} (points)" for name in compared(problem).values()], note)
    for axes, result in zip(panels, compared(problem), strict=True):
        axes.axvline(0, color=GREY, linewidth=0.9)
        for row, pair in enumerate(pairs):
            difference = pair.difference(result)
            axes.plot([100 * end for end in difference.interval], [row, row], color=INK, linewidth=1.2)
            fill = INK if difference.excludes_zero else "white"
            axes.plot(100 * difference.mean, row, "o", color=INK, markerfacecolor=fill, markersize=5)
        axes.locator_params("x", nbins=5)
    return figure


def dot_rows(
    problem: Problem, labels: Sequence[str], measure: str, shares: Sequence[tuple[Array, Array]], note: str
) -> Figure:
    """A mark for each method in each row. `shares` has each method's means and standard errors, by row."""
    looks = [
        {"color": look["color"], "marker": MARKERS[place % len(MARKERS)], "markersize": 4.5, "linestyle": ""}
        for place, look in enumerate(method_looks(problem))
    ]
    legend = [(method.label, look) for method, look in zip(problem.methods, looks, strict=True)]
    note = f"Each method at its best setting, at the last step: mean over replicas ± one standard error. {note}"
    figure, (axes,) = _rows(problem.name, labels, [measure], note, 5.5, legend)
    offsets = np.linspace(-0.5, 0.5, len(looks) + 2)[1:-1]
    for (means, errors), look, offset in zip(shares, looks, offsets, strict=True):
        rows = np.arange(len(labels)) + offset
        axes.plot(means, rows, **look)
        axes.hlines(rows, means - errors, means + errors, look["color"], linewidth=1)
    axes.set_xlim(-0.02, 1.02)
    return figure


def _rows(
    heading: str,
    labels: Sequence[str],
    measures: Sequence[str],
    note: str,
    width: float = 2.3,
    legend: Sequence[tuple[str, Look]] = (),
) -> tuple[Figure, list[Axes]]:
    labels = [wrapped(label, WIDEST_LABEL) for label in labels]
    row_height = max(0.12 + 0.14 * max(label.count("\n") + 1 for label in labels), min(0.065 * len(legend), 0.6))
    size, left = (width, row_height * (len(labels) + 0.4)), max(map(text_width, labels)) + 2 * EDGE
    figure, panels = canvas(heading, [""] * len(measures), (measures, ""), note, legend, size, left, gap=0.35)
    for axes in panels:
        axes.set(yticks=[], ylim=(len(labels) - 0.3, -0.7))
        for row in range(0, len(labels), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#f5f6f8", linewidth=0, zorder=0)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].grid(False, axis="y")
    return figure, panels
