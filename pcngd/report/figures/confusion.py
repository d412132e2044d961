"""Which class is taken for which, at the end of training."""

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import BELOW_PANEL, CHARACTER, INK, canvas, name_ticks, text_width
from pcngd.report.problems import Problem
from pcngd.report.statistics import mean_of_known

# Percentages are written into the cells up to this many classes, and this many cells in all panels.
MOST_NUMBERED, MOST_CELLS = 10, 800


def confusion(problem: Problem) -> Figure | None:
    shares = {}
    for method in problem.methods:
        counts = np.array([run.metrics.confusion for run in method.best.runs])
        if not np.isnan(counts).all():
            with np.errstate(all="ignore"):
                shares[method.label] = mean_of_known(counts / counts.sum(2, keepdims=True), 0)
    if not shares:
        return None
    classes = len(problem.classes)
    ticks, names = zip(*name_ticks(problem.classes).items(), strict=True)
    side = 2.5 if len(shares) <= 8 or classes > MOST_NUMBERED else 1.7
    room = max(map(text_width, names)) * 0.85
    upright = room + CHARACTER / 2 > side / len(ticks)
    note = "Percent of each true class, mean over replicas; shaded by its square root."
    figure, panels = canvas(
        problem.name,
        list(shares),
        ("predicted class", "true class"),
        note,
        size=(side, side),
        left=room + 0.5,
        gap=0.25,
        below=BELOW_PANEL + (room - 0.1 if upright else 0),
    )
    for axes, share in zip(panels, shares.values(), strict=True):
        axes.imshow(share, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none", aspect="auto")
        axes.grid(False)
        axes.spines[:].set_visible(True)
        axes.set(xticks=[], yticks=[])
        if axes.get_xlabel():
            axes.set_xticks(ticks, names, rotation=90 if upright else 0, size=7)
        if axes.get_ylabel():
            axes.set_yticks(ticks, names, size=7)
        if classes <= MOST_NUMBERED and len(shares) * classes**2 <= MOST_CELLS:
            for row, column in np.argwhere(share >= (0.03 if classes > 4 else 0)):
                colour, size = "white" if share[row, column] > 0.35 else INK, 6.5 if classes > 4 else 9
                axes.text(column, row, f"{100 * share[row, column]:.0f}", ha="center", va="center", c=colour, size=size)
    return figure
