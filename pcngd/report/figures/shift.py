"""Accuracy on the test domains against their shift from the training domains, by method."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, Look, canvas
from pcngd.report.figures.looks import MARKERS, looks_of
from pcngd.report.figures.scales import linear_y_axis
from pcngd.report.labels import counted
from pcngd.report.shift_files import SHIFTS, Shift
from pcngd.report.shifts import ShiftStudy, Split
from pcngd.report.statistics import Array

BIN = 0.1
MOST_ROWS = 3
MARKS: Look = {"linestyle": "", "alpha": 0.55, "markeredgewidth": 0}
LINE: Look = {"marker": ""}
Measured = list[tuple[Split, Shift]]


def against_shift(study: ShiftStudy, worst: bool = False) -> Figure | None:
    measured = [(split, split.shift) for split in study.splits if split.shift]
    if not measured or (worst and all(len(split.test_domains) == 1 for split, _ in measured)):
        return None
    methods, rows = study.methods, _rows(measured)
    plain = looks_of(range(len(methods)))
    looks = [look | {"marker": MARKERS[place % len(MARKERS)], "markersize": 4} for place, look in enumerate(plain)]
    note = (
        "Marks: a split, with each method at its best setting; mean over replicas. Lines join the means of the marks "
        f"in bins of width {BIN:g}. Grey, at the foot: each shift's interval."
    )
    labels = (
        [f"{name} shift" for _ in rows for name in SHIFTS],
        f"{'worst' if worst else 'mean'} accuracy of the test domains",
    )
    legend = list(zip(methods.values(), looks, strict=True))
    figure, panels = canvas(study.name, [title for title in rows for _ in SHIFTS], labels, note, legend, (4.4, 2.7))
    drawn = [
        _panel(axes, splits, shift, dict(zip(methods, looks, strict=True)), worst)
        for axes, (splits, shift) in zip(panels, ((one, name) for one in rows.values() for name in SHIFTS), strict=True)
    ]
    for axes in panels:
        linear_y_axis(axes, drawn, [np.nanmin(np.concatenate([*drawn, [1]])) - 0.06])
        axes.set_xlim(-0.03, 1.03)
    return figure


def _rows(measured: Measured) -> dict[str, Measured]:
    """By the number of training domains: at one shift, a rule may do well with two and badly with one."""
    counts = sorted({len(split.problem.train_domains) for split, _ in measured})
    if len(counts) > MOST_ROWS:
        return {"": measured}
    return {
        counted(count, "training domain"): [one for one in measured if len(one[0].problem.train_domains) == count]
        for count in counts
    }


def _panel(axes: Axes, measured: Measured, name: str, looks: dict[str, Look], worst: bool) -> Array:
    """Returns the accuracies that it drew."""
    points: dict[str, list[tuple[float, float]]] = {method: [] for method in looks}
    for split, shift in measured:
        for method in split.methods:
            points[method.name].append((shift.values[name], split.accuracy(method, worst).mean))
    for found, look in zip(points.values(), looks.values(), strict=True):
        x, y = np.array([point for point in found if not np.isnan(point[1])]).reshape(-1, 2).T
        bins = [np.round(x / BIN) == one for one in np.unique(np.round(x / BIN))]
        axes.plot(x, y, **look | MARKS)
        axes.plot([x[one].mean() for one in bins], [y[one].mean() for one in bins], **look | LINE)
    low, high = zip(*sorted(shift.intervals[name] for _, shift in measured), strict=True)
    heights = [0.015 * (1 + place % 4) for place in range(len(low))]
    axes.hlines(heights, low, high, GREY, linewidth=1.2, transform=axes.get_xaxis_transform())
    return np.array([y for found in points.values() for _, y in found])
