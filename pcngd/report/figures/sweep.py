"""The settings that were tried against the score that chose among them."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, INK, Look, canvas
from pcngd.report.figures.looks import nth_look
from pcngd.report.figures.scales import short
from pcngd.report.labels import COMMON_TUNED, in_words, varying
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
    axis_first = {method: _axis_first(method, names) for method in methods}
    lines = dict.fromkeys(_line(one, axis_first[method]) for method in methods for one in method.settings)
    looks = {line: nth_look(index) | {"marker": "."} for index, line in enumerate(lines)}
    legend = [(line, look) for line, look in looks.items() if line and len(looks) <= MOST_LEGEND_ENTRIES]
    legend.append(("chosen", BEST))
    if any(one.diverged for method in methods for one in method.settings):
        legend.append(("a replica diverged", DIVERGED))
    if any(not one.runs and not one.diverged for method in methods for one in method.settings):
        legend.append(("no finished run", UNSCORED))
    note = "At the last step: mean over the seeds that a method's settings share, ± one standard error."
    axis_names = [axis_first[method][0] for method in methods]
    labels = (axis_names if len(set(axis_names)) > 1 else axis_names[0], problem.selection.axis)
    figure, panels = canvas(problem.name, [method.label for method in methods], labels, note, legend)
    for axes, method in zip(panels, methods, strict=True):
        _panel(axes, method, axis_first[method], looks)
    estimates = [method.score(one) for method in methods for one in method.candidates]
    scores = [one.mean + side * (one.error if one.count > 1 else 0) for one in estimates for side in (-1, 1)] or [0, 1]
    margin = max(0.02, (max(scores) - min(scores)) / 6)
    for axes in panels:
        axes.set_ylim(min(scores) - margin, max(scores) + margin)
        axes.locator_params("y", nbins=5)
    return figure


def _axis_first(method: Method, names: list[str]) -> list[str]:
    """A setting that only some rules have is the axis of those alone, and of those where nothing before it varies."""
    own = varying(one.tuned for one in method.settings)
    shared = names[0] if names[0] in COMMON_TUNED else "LR"
    axis = own[0] if own and own[0] not in COMMON_TUNED else shared
    return [axis, *(name for name in names if name != axis and (name in own or name in COMMON_TUNED))]


def _panel(axes: Axes, method: Method, names: list[str], looks: dict[str, Look]) -> None:
    """The values that were tried stand at even spaces: one far-off LR must not crowd the others together."""
    values = {one: one.tuned.get(names[0], one.tuned["LR"]) for one in method.settings}  # a missing rate is LR
    tried = sorted(set(values.values()))

    def x(setting: Setting) -> int:
        return tried.index(values[setting])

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
    ticks = range(0, len(tried), math.ceil(len(tried) / MOST_TICKS))
    axes.set_xticks(ticks, [short(tried[tick]) for tick in ticks])
    axes.set_xlim(-0.5, len(tried) - 0.5)


def _line(setting: Setting, names: list[str]) -> str:
    return ", ".join(in_words({name: setting.tuned[name] for name in names[1:] if name in setting.tuned}))
