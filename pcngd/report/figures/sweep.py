"""The settings that were tried against the score that chose among them."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, INK, Look, canvas
from pcngd.report.figures.looks import method_looks, nth_look
from pcngd.report.figures.scales import short
from pcngd.report.labels import in_words, varying
from pcngd.report.problems import ComparedMethod, Problem, Setting
from pcngd.report.results import NO_VALIDATION, SELECTION_SCORE, VALIDATION
from pcngd.report.statistics import Estimate, estimate

BEST: Look = {"marker": "o", "markersize": 9, "markerfacecolor": "none", "color": INK, "linestyle": ""}
DROPPED: Look = {"markerfacecolor": "white", "linestyle": ""}
DIVERGED: Look = {"marker": "x", "markersize": 5, "linestyle": "", "markeredgewidth": 1.3}
MOST_TICKS = 6
MOST_LEGEND_ENTRIES = 24
MOST_IN_A_PANEL = 8


@dataclass(frozen=True)
class TriedValue:
    value: float  # of the axis' setting; a rule's own may be text
    score: Estimate
    is_best: bool
    is_dropped: bool  # a trial that its search did not run to the end
    diverged: bool


Lines = dict[str, list[TriedValue]]  # by label


def sweep(problem: Problem) -> Figure | None:
    """Where only the rate varies, each method is a line. Else it is a panel, with a line for each other combination."""
    names = {method: varying(setting.tuned for setting in method.settings) for method in problem.all_methods}
    names = {method: varied for method, varied in names.items() if varied}
    methods = list(names)
    by_method = {method: _lines(method, names[method]) for method in methods}
    points = [point for lines in by_method.values() for line in lines.values() for point in line]
    if not any(point.score.count for point in points):
        return None
    only_rates_vary = all(varied == ["LR"] for varied in names.values())
    if only_rates_vary and len(methods) <= MOST_IN_A_PANEL and not problem.failed:
        titles = [""]
        axis_names = ["LR"]
        shown = [{method.label: lines[""] for method, lines in by_method.items()}]
        looks = {method.label: look for method, look in method_looks(problem).items()}
    else:
        titles = [method.label for method in methods]
        axis_names = [varied[0] for varied in names.values()]
        shown = list(by_method.values())
        labels = dict.fromkeys(label for lines in shown for label in lines)
        looks = {label: nth_look(place) for place, label in enumerate(labels)}
    looks = {label: looks[label] for lines in shown for label in lines}
    legend = [(label, look) for label, look in looks.items() if label and len(looks) <= MOST_LEGEND_ENTRIES]
    legend.append(("chosen", BEST))
    if any(point.is_dropped for point in points):
        legend.append(("dropped early", DROPPED | {"marker": "o", "color": GREY}))
    if any(point.diverged for point in points):
        legend.append(("diverged", DIVERGED | {"color": GREY}))
    searched = any(setting.trials for method in methods for setting in method.settings)
    note = f"At the {problem.selection.step} step, as the mean over each setting's replicas."
    if searched and problem.selection.key == VALIDATION.key:
        note = "Under LR=auto, each point is the highest that the first searched replica reached at that rate."
    x_labels = ["learning rate" if name == "LR" else name.replace("_", " ") for name in axis_names]
    figure, panels = canvas(titles, (x_labels, problem.selection.score or VALIDATION.score), note, legend, sharey=True)
    for axes, lines in zip(panels, shown, strict=True):
        _panel(axes, lines, looks)
    return figure


def _lines(method: ComparedMethod, names: list[str]) -> Lines:
    """The first of the names is the axis."""
    lines: Lines = {}
    for setting in method.settings:
        trials = [] if setting.runs else setting.trials
        has_diverged = any(trial.diverged_at is not None for trial in trials)
        point = TriedValue(
            value=setting.tuned.get(names[0], setting.tuned["LR"]),  # a rate that is not given is LR
            score=_score(method, setting),
            is_best=setting.is_best,
            is_dropped=not has_diverged and any(trial.metrics.steps[-1] < trial.config["budget"] for trial in trials),
            diverged=has_diverged or setting.diverged > 0,
        )
        others = {name: setting.tuned[name] for name in names[1:] if name in setting.tuned}
        lines.setdefault(", ".join(in_words(others)), []).append(point)
    return lines


def _score(method: ComparedMethod, setting: Setting) -> Estimate:
    """Beside trials, the winner too is shown on their first seed alone."""
    on_replicas = estimate([]) if setting.diverged and not setting.competes else setting.estimate(SELECTION_SCORE)
    if method.selection.key != VALIDATION.key:
        return on_replicas
    if not setting.runs or method.selection is NO_VALIDATION:
        return estimate([setting.trial_score])
    searched = {tried.trials[0].config["seed"] for tried in method.settings if tried.trials}
    on_searched = [score for seed, score in setting.by_seed(SELECTION_SCORE).items() if seed in searched]
    return estimate(on_searched) if on_searched else on_replicas


def _panel(axes: Axes, lines: Lines, looks: dict[str, Look]) -> None:
    """Positive numbers stand on a logarithmic scale, and any other values at even spaces."""
    tried = sorted({point.value for points in lines.values() for point in points})
    is_log = all(not isinstance(value, str | bool) and value > 0 for value in tried)
    x = {value: math.log10(value) if is_log else place for place, value in enumerate(tried)}
    for number, (label, points) in enumerate(lines.items()):
        look = looks[label]
        scored = sorted((point for point in points if point.score.count), key=lambda point: x[point.value])
        places, means, errors = np.reshape([(x[p.value], p.score.mean, p.score.error) for p in scored], (-1, 3)).T
        dropped = np.array([point.is_dropped for point in scored], bool)
        axes.plot(places, means, markevery=(~dropped).tolist(), **look)
        axes.plot(places[dropped], means[dropped], **look | DROPPED)
        axes.vlines(places, means - errors, means + errors, look["color"], linewidth=0.7)
        for point in points:
            if point.is_best:
                axes.plot(x[point.value], point.score.mean, **BEST)
            if point.diverged:
                at_the_foot = 0.03 + 0.1 * number / len(lines)
                axes.plot(
                    x[point.value], at_the_foot, transform=axes.get_xaxis_transform(), c=look["color"], **DIVERGED
                )
    ticks = tried[:: math.ceil(len(tried) / MOST_TICKS)]
    labels = [str(value) if isinstance(value, str | bool) else short(value) for value in ticks]
    axes.set_xticks([x[value] for value in ticks], labels)
    axes.margins(0.08, 0.15)
