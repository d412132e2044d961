"""Speed-up against the number of clients, and against the local steps of a round."""

import math
from collections.abc import Callable
from itertools import count
from operator import attrgetter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, Look, canvas
from pcngd.report.figures.looks import nth_look
from pcngd.report.figures.scales import log_axis, log_range, short
from pcngd.report.speedup import Point, Speedup

LINEAR: Look = {"color": GREY, "linewidth": 0.5}
MISSED: Look = {"marker": "x", "linestyle": "", "markersize": 5, "markeredgewidth": 1.3}
VALUES: dict[str, Callable[[Point], int]] = {"K": attrgetter("clients"), "H": attrgetter("local_steps")}
LABELS = {"K": "K, the number of clients", "H": "H, the local steps of a round"}
OTHER = {"K": "H", "H": "K"}
MOST_TICKS = 8


def speedup(study: Speedup) -> Figure | None:
    if study.caution:
        return None
    tried = {name: sorted(set(map(value, study.points))) for name, value in VALUES.items()}
    varied = [name for name in VALUES if len(tried[name]) > 1]
    if not varied:
        return None
    places = count()
    looks = {OTHER[name]: {value: nth_look(next(places)) for value in tried[OTHER[name]]} for name in varied}
    legend = [(f"{OTHER[name]} = {value:,}", look) for name in varied for value, look in looks[OTHER[name]].items()]
    legend += [("linear in K", LINEAR)] if "K" in varied else []
    if any(math.isnan(study.of(point)) for point in study.points):
        legend.append(("not reached", MISSED | {"color": GREY}))
    base = study.base
    note = (
        f"Steps to {study.goal} at K = {base.clients:,} and H = {base.local_steps:,}, which are {base.steps:,.12g}, "
        "divided by each point's. Each is at its fastest setting, and as fine as its measurements."
    )
    figure, panels = canvas([""] * len(varied), ([LABELS[name] for name in varied], "speed-up"), note, legend)
    linear = np.array(tried["K"]) / base.clients
    for axes, name in zip(panels, varied, strict=True):
        _panel(axes, study, name, looks[OTHER[name]])
        if name == "K":
            axes.plot(tried["K"], linear, **LINEAR)
        log_axis(axes, "x", tried[name][0] / 1.3, tried[name][-1] * 1.3)
        ticks = tried[name][:: math.ceil(len(tried[name]) / MOST_TICKS)]
        axes.set_xticks(ticks, list(map(short, ticks)))
        found = np.array(list(map(study.of, study.points)))
        log_range(axes, "y", [found, found / 1.5, linear])  # with room for the crosses
    return figure


def _panel(axes: Axes, study: Speedup, name: str, looks: dict[int, Look]) -> None:
    for place, (other, look) in enumerate(looks.items()):
        line = {VALUES[name](point): study.of(point) for point in study.points if VALUES[OTHER[name]](point) == other}
        axes.plot(list(line), list(line.values()), **look)
        if missed := [x for x, y in line.items() if math.isnan(y)]:
            heights = [0.03 + 0.08 * place / len(looks)] * len(missed)
            axes.plot(missed, heights, transform=axes.get_xaxis_transform(), color=look["color"], **MISSED)
