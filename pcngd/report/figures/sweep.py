"""The settings that were tried against their validation score."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from pcngd.report.figures.canvas import GREY, INK, Look, canvas
from pcngd.report.figures.looks import COLOURS, DASHES
from pcngd.report.figures.scales import short
from pcngd.report.labels import in_words, varying
from pcngd.report.problems import Problem
from pcngd.report.selection import Method
from pcngd.report.setting import Setting

BEST: Look = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "color": INK, "linestyle": ""}
DIVERGED: Look = {"marker": "x", "color": "#c01048", "linestyle": "", "markeredgewidth": 1.6}
UNSCORED: Look = {"marker": "s", "markersize": 4, "markerfacecolor": "none", "color": GREY, "linestyle": ""}
MOST_TICKS, MOST_LEGEND_ENTRIES = 5, 24


def sweep(problem: Problem) -> Figure | None:
    """The first tuned setting that varies is the x axis; each combination of the others is a line."""
    methods = [method for method in problem.methods + problem.failed if len(method.settings) > 1]
    changing = {name for method in methods for name in varying(one.tuned for one in method.settings)}
    names = [name for name in varying(one.tuned for method in methods for one in method.settings) if name in changing]
    if not names:
        return None
    lines = dict.fromkeys(_line(one, names) for method in methods for one in method.settings)
    looks = {
        line: {"color": COLOURS[(5 + index) % 8], "linestyle": DASHES[index // 8 % 4], "marker": "."}
        for index, line in enumerate(lines)
    }
    legend = [(line, look) for line, look in looks.items() if line and len(looks) <= MOST_LEGEND_ENTRIES]
    legend += [("chosen", BEST), ("a replica diverged", DIVERGED)]
    if any(not one.runs and not one.diverged for method in methods for one in method.settings):
        legend.append(("no finished run", UNSCORED))
    note = "At the last step: mean over the seeds that a method's settings share, ± one standard error."
    labels = (names[0], "validation macro recall")
    figure, panels = canvas(problem.name, [method.label for method in methods], labels, note, legend)
    for axes, method in zip(panels, methods, strict=True):
        _panel(axes, method, names, looks)
    scores = [method.score(one).mean for method in methods for one in method.candidates] or [0, 1]
    margin = max(0.02, (max(scores) - min(scores)) / 6)
    for axes in panels:
        axes.set_ylim(min(scores) - margin, max(scores) + margin)
        axes.locator_params("y", nbins=5)
    return figure


def _panel(axes: Axes, method: Method, names: list[str], looks: dict[str, Look]) -> None:
    def x(setting: Setting) -> float:
        return setting.tuned.get(names[0], setting.tuned["LR"])  # first_lr defaults to LR

    for line, look in looks.items():
        if settings := sorted((one for one in method.candidates if _line(one, names) == line), key=x):
            scores = [method.score(one) for one in settings]
            means, errors = [score.mean for score in scores], [score.error for score in scores]
            has_errors = not all(map(math.isnan, errors))
            axes.errorbar(list(map(x, settings)), means, errors if has_errors else None, elinewidth=0.8, **look)
    if method.candidates:
        axes.plot(x(method.best), method.score(method.best).mean, **BEST)
    for one in method.settings:
        if one.diverged or not one.runs:
            axes.plot(x(one), 0.04, transform=axes.get_xaxis_transform(), **(DIVERGED if one.diverged else UNSCORED))
    ticks = sorted(set(map(x, method.settings)))
    if ticks[0] > 0:
        axes.set(xscale="log", xlim=(ticks[0] / 1.4, ticks[-1] * 1.4))
    ticks = ticks[:: math.ceil(len(ticks) / MOST_TICKS)]
    axes.set_xticks(ticks, list(map(short, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())


def _line(setting: Setting, names: list[str]) -> str:
    return ", ".join(in_words({name: setting.tuned[name] for name in names[1:] if name in setting.tuned}))
