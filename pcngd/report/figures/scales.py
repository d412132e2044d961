"""Axes with few, plain ticks: ticks are most of a figure's drawing time."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, NullLocator

from pcngd.report.statistics import Array

# A log axis reaches this far from the median, so that a few wild values cannot flatten all the others.
REACH = 100


def step_axis(axes: Axes, steps: Array) -> None:
    """Linear for a few evenly spaced steps. Else logarithmic, and linear below step 1, so that step 0 has a place."""
    last = max(steps.max(), 1)
    if steps[steps > 0].min(initial=last) > max(1, last / 100):
        axes.locator_params("x", nbins=4, integer=True, steps=[1, 2, 5, 10])
        axes.xaxis.set_major_formatter(lambda value, _: short(value))
        return
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    ticks = [0, *(10**power for power in range(int(math.log10(last)) + 1))]
    if last >= 4 * ticks[-1]:
        ticks.append(int(last))
    axes.set_xticks(ticks, [short(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(-0.1, last * 1.1)


def log_y_axis(axes: Axes, curves: Iterable[Array]) -> None:
    values = np.concatenate([curve[curve > 0] for curve in curves]).clip(1e-100, 1e100)
    values = values.clip(np.median(values) / REACH, np.median(values) * REACH) if values.size else np.ones(1)
    log_axis(axes, "y", values.min() / 1.5, values.max() * 1.5)


def log_range(axes: Axes, which: Literal["x", "y"], values: Iterable[Array], in_bytes: bool = False) -> None:
    """Spans all the positive values, and leaves out the others."""
    positive = np.concatenate([array[array > 0] for array in values]).clip(1e-100, 1e100)
    low, high = (positive.min() / 1.3, positive.max() * 1.3) if positive.size else (1, 10)
    log_axis(axes, which, low, high, "mask")
    if in_bytes:
        axes.xaxis.set_major_formatter(EngFormatter("B"))


def log_axis(axes: Axes, which: Literal["x", "y"], low: float, high: float, nonpositive: str = "clip") -> None:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for multiples in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 4, 5, 7)):
        ticks = [multiple * 10.0**power for power in powers for multiple in multiples]
        ticks = [tick for tick in ticks if low <= tick <= high]
        if len(ticks) >= 3:
            break
    ticks = ticks[:: math.ceil(len(ticks) / 5) or 1]
    getattr(axes, f"set_{which}scale")("log", nonpositive=nonpositive)
    axes.set(**{f"{which}lim": (low, high)})
    axis = getattr(axes, f"{which}axis")
    axis.set_ticks(ticks, [short(tick) for tick in ticks])
    axis.set_minor_locator(NullLocator())


def short(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if size <= value < 1e9:
            return f"{value / size:.4g}{letter}"
    return f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
