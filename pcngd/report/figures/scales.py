"""Axes with few, plain ticks: ticks are most of a figure's drawing time."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from pcngd.report.statistics import Array

# A log axis shows no more than this, so that one wild value cannot flatten all the others.
SMALLEST, LARGEST = 1e-12, 1e12


def step_axis(axes: Axes, last: float) -> None:
    """Logarithmic from step 1, and linear below it, so that step 0 has a place."""
    last = max(last, 1)
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    ticks = [0, *(10**power for power in range(int(math.log10(last)) + 1))]
    axes.set_xticks(ticks, [short(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(-0.1, last * 1.1)


def log_y_axis(axes: Axes, curves: Iterable[Array]) -> None:
    values = np.concatenate([curve[curve > 0] for curve in curves]).clip(SMALLEST, LARGEST)
    low, high = (values.min() / 1.3, values.max() * 1.3) if values.size else (0.1, 10)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for multiples in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 4, 5, 7)):
        ticks = [tick for power in powers for one in multiples if low <= (tick := one * 10.0**power) <= high]
        if len(ticks) >= 3:
            break
    ticks = ticks[:: math.ceil(len(ticks) / 6) or 1]
    axes.set_yscale("log")
    axes.set_yticks(ticks, [short(tick) for tick in ticks])
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(low, high)


def short(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if size <= value < 1e9:
            return f"{value / size:g}{letter}"
    return f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
