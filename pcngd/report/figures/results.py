"""Results in rows or cells: the drop, τ, the paired differences, accuracy by client or domain, and confusion."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from pcngd.report.cautions import pair_caution
from pcngd.report.figures.canvas import GREY, INK, LINE, Look, canvas, class_label, name_ticks, text_width, wrapped
from pcngd.report.figures.looks import method_looks
from pcngd.report.figures.scales import log_axis, step_axis
from pcngd.report.metrics import CONFUSION
from pcngd.report.problems import Problem
from pcngd.report.results import CHOSEN
from pcngd.report.statistics import Array, band, mean_of_known

DROPS = {
    "recall_drop": "fall in its test recall",
    "loss_rise": "rise in its training loss",
    "loss_rise_steps": "steps with a higher training loss",
}
WIDEST_LABEL = 1.7
DOTS: Look = {"linestyle": "", "alpha": 0.6, "markersize": 5}
# Percentages are written into a confusion matrix up to this many classes, and this many cells in all panels.
MOST_NUMBERED = 10
MOST_CELLS = 800


def drop(problem: Problem) -> Figure | None:
    shown = [result for result in DROPS if any(method.best.estimate(result).mean > 0 for method in problem.methods)]
    if not shown:
        return None
    rare = class_label(problem.classes, problem.rarest)
    measures = [f"class {rare}: {DROPS[result]}" for result in shown]
    note = "A bar is the mean, and the dots are the replicas."
    figure, panels = _rows([method.label for method in problem.methods], measures, note)
    for axes, result in zip(panels, shown, strict=True):
        for row, (method, look) in enumerate(method_looks(problem).items()):
            values = list(method.best.by_seed(result).values())
            axes.barh(row, method.best.estimate(result).mean, 0.6, color=look["color"], alpha=0.55)
            axes.plot(values, [row] * len(values), ".", color=INK, clip_on=False)
        axes.set_xlim(left=0)
        axes.locator_params("x", nbins=4, integer=result.endswith("steps"))
    return figure


def tau(problem: Problem) -> Figure | None:
    taus = [[tau for tau in method.best.results["tau"] if math.isfinite(tau)] for method in problem.methods]
    every = np.concatenate(taus)
    if not every.any():
        return None
    labels = [f"{method.label} ({method.best.reached_tau} of {len(method.best.runs)})" for method in problem.methods]
    note = "The marks are the replicas, and the bar is their median. The brackets say how many got there."
    figure, (axes,) = _rows(labels, [f"steps to macro recall {problem.threshold:g}"], note)
    for row, (method, look) in enumerate(method_looks(problem).items()):
        axes.plot(taus[row], [row] * len(taus[row]), **look | DOTS)
        if math.isfinite(method.best.median("tau")):
            axes.plot(method.best.median("tau"), row, "|", color=INK, markersize=11, markeredgewidth=1.3)
    if every.all():
        log_axis(axes, "x", every.min() / 1.5, every.max() * 1.5)
    else:
        step_axis(axes, every)
    return figure


def differences(problem: Problem) -> Figure | None:
    pairs = problem.reference_pairs
    if not any(pair.difference("macro_recall").count for pair in pairs):
        return None
    reference = problem.reference
    labels = []
    for pair in pairs:
        other = pair.second if pair.first is reference else pair.first
        caution = pair_caution(pair)
        labels.append(f"{other.label} ({caution})" if caution else other.label)
    meaning = f"each method minus {reference.label}"
    if pairs[0].first is reference:
        meaning = f"{reference.label} minus each rival"
    note = f"At the {problem.selection.step} step."
    legend = [(meaning, {"color": INK, "marker": "o"})]
    figure, panels = _rows(labels, [f"{name} (points)" for name in problem.shown.values()], note, legend)
    for axes, result in zip(panels, problem.shown, strict=True):
        axes.axvline(0, color=GREY, linewidth=0.8)
        for row, pair in enumerate(pairs):
            difference = pair.difference(CHOSEN + result)
            axes.plot([100 * end for end in difference.interval], [row, row], color=INK)
            fill = INK if difference.excludes_zero else "white"
            axes.plot(100 * difference.mean, row, "o", color=INK, markerfacecolor=fill, markersize=4.5)
        axes.locator_params("x", nbins=5)
    return figure


def dot_rows(problem: Problem, labels: Sequence[str], measure: str, values: Sequence[Array], note: str) -> Figure:
    """A mark for each method in each row. `values` are by method, replica and row."""
    looks: list[Look] = [dict(look, linestyle="") for look in method_looks(problem).values()]
    legend = [(method.label, look) for method, look in zip(problem.methods, looks, strict=True)]
    figure, (axes,) = _rows(labels, [measure], note, legend)
    offsets = np.linspace(-0.5, 0.5, len(looks) + 2)[1:-1]
    for (means, errors), look, offset in zip(map(band, values), looks, offsets, strict=True):
        rows = np.arange(len(labels)) + offset
        axes.plot(means, rows, **look)
        axes.hlines(rows, means - errors, means + errors, look["color"], linewidth=0.8)
    return figure


def _rows(
    labels: Sequence[str], measures: Sequence[str], note: str, legend: Sequence[tuple[str, Look]] = ()
) -> tuple[Figure, list[Axes]]:
    labels = [wrapped(label, WIDEST_LABEL) for label in labels]
    row_height = max(0.06 + LINE * max(label.count("\n") + 1 for label in labels), min(0.06 * len(legend), 0.5))
    size = (2.0, 0.5 + row_height * (len(labels) + 0.4))
    figure, panels = canvas([""] * len(measures), (measures, ""), note, legend, size, sharey=True)
    for axes in panels:
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.3, -0.7)
        axes.grid(False, axis="y")
        for row in range(0, len(labels), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#f5f6f8", linewidth=0, zorder=0)
    return figure, panels


def confusion(problem: Problem) -> Figure | None:
    shares = {}
    for method in problem.methods:
        if (counts := method.best.details(CONFUSION)) is not None:
            with np.errstate(all="ignore"):
                shares[method.label] = mean_of_known(counts / counts.sum(2, keepdims=True), 0)
    if not shares:
        return None
    classes = len(problem.classes)
    ticks, names = zip(*name_ticks(problem.classes).items(), strict=True)
    room = max(map(text_width, names))
    side = 1.3 if classes <= 4 else 1.9
    upright = room * len(ticks) > side
    note = f"At the {problem.selection.step} step, in percent of each true class; shaded by its square root."
    size = (side + 0.3, side + 0.3 + (room / 2 if upright else 0))
    figure, panels = canvas(list(shares), ("predicted class", "true class"), note, panel=size, sharey=True)
    for axes, share in zip(panels, shares.values(), strict=True):
        axes.imshow(share, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none", aspect="auto")
        axes.grid(False)
        axes.spines[:].set_visible(True)
        axes.set_xticks(ticks, names if axes.get_xlabel() else [], rotation=90 if upright else 0)
        axes.set_yticks(ticks, names)
        if classes <= MOST_NUMBERED and len(shares) * classes**2 <= MOST_CELLS:
            for row, column in np.argwhere(share >= (0.03 if classes > 4 else 0)):
                text = axes.text(column, row, f"{100 * share[row, column]:.0f}", ha="center", va="center")
                text.set(
                    color="white" if share[row, column] > 0.35 else INK, size=5.5 if classes > 4 else 8, in_layout=False
                )
    return figure
