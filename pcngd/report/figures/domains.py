"""Accuracy by domain, and against the shift between the training and the test domains."""

from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, Look, canvas, class_label
from pcngd.report.figures.curves import measured, method_canvas, plot_methods
from pcngd.report.figures.looks import looks_of
from pcngd.report.figures.results import dot_rows
from pcngd.report.labels import counted
from pcngd.report.metrics import MEAN_DOMAIN, WORST_DOMAIN
from pcngd.report.problems import Problem
from pcngd.report.results import LEFT_OUT_ACCURACY
from pcngd.report.shifts import SHIFTS, DomainSplit, SavedShift, ShiftStudy
from pcngd.report.statistics import mean_of_known

MOST_DOMAINS = 12  # of each side
MOST_ROWS = 3  # of panels
BIN = 0.1
MARKS: Look = {"linestyle": "", "alpha": 0.55, "markeredgewidth": 0}
LINE: Look = {"marker": ""}
Measured = list[tuple[DomainSplit, SavedShift]]


def curves(problem: Problem) -> Figure:
    shown = {"valid/accuracy": "Training domains, held out"}
    if len(measured(problem, LEFT_OUT_ACCURACY)) == len(problem.methods):
        shown[LEFT_OUT_ACCURACY] = "Left-out training domains"
    if len(problem.test_domains) > 1:
        shown |= {MEAN_DOMAIN: "Mean of the test domains", WORST_DOMAIN: "Worst test domain"}
    else:
        shown[MEAN_DOMAIN] = "Test domain"
    figure, panels = method_canvas(problem, list(shown.values()), ("step", "accuracy"), sharey=True)
    for axes, key in zip(panels, shown, strict=True):
        plot_methods(axes, problem, key)
    return figure


def accuracy(problem: Problem) -> Figure:
    names = problem.train_domains + problem.test_domains
    first_test = len(problem.train_domains)
    values = [method.best.by_domain(chosen=True) for method in problem.methods]
    overall = mean_of_known(np.concatenate(values), 0)
    rows: dict[int, str] = {}
    for side, numbers in (("train", np.arange(first_test)), ("test", np.arange(first_test, len(names)))):
        hardest = numbers[np.argsort(overall[numbers])][:MOST_DOMAINS]
        rows |= {number: f"{side}: {class_label(names, number)}" for number in sorted(hardest.tolist())}
    labels = list(rows.values())
    values = [by_domain[:, list(rows)] for by_domain in values]
    if len(problem.test_domains) > 1:
        labels += ["test domains' mean", "worst test domain"]
        for place, method in enumerate(problem.methods):
            summaries = [method.best.values(key, chosen=True) for key in (MEAN_DOMAIN, WORST_DOMAIN)]
            values[place] = np.column_stack([values[place], *summaries])
    note = f"At the {problem.selection.step} step. Training domains are scored on their held-out examples."
    if len(rows) < len(names):
        note += f" Of each side, the {MOST_DOMAINS} hardest are shown."
    return dot_rows(problem, labels, "accuracy", values, note)


def against_shift(study: ShiftStudy, worst: bool = False) -> Figure | None:
    splits = [(split, split.shift) for split in study.splits if split.shift]
    if not splits or (worst and all(len(split.test_domains) == 1 for split, _ in splits)):
        return None
    methods = study.methods
    rows = _by_training_domains(splits)
    by_name = {method.name: method for split in study.splits for method in split.methods}
    looks = dict(zip(methods, looks_of(by_name[name] for name in methods), strict=True))
    note = f"Marks: splits. Lines join their means in bins of width {BIN:g}. Grey, at the foot: each shift's interval."
    x_labels = [f"{name} shift" for _ in rows for name in SHIFTS]
    y_label = f"{'worst' if worst else 'mean'} accuracy of the test domains"
    legend = [(methods[name], look) for name, look in looks.items()]
    titles = [title for title in rows for _ in SHIFTS]
    figure, panels = canvas(titles, (x_labels, y_label), note, legend, (3.0, 2.1), sharey=True)
    for axes, (row, name) in zip(panels, product(rows.values(), SHIFTS), strict=True):
        _panel(axes, row, name, looks, worst)
    return figure


def _by_training_domains(splits: Measured) -> dict[str, Measured]:
    """At one shift, a rule may do well with two training domains and badly with one."""
    rows: dict[str, Measured] = {}
    for split, shift in sorted(splits, key=lambda pair: len(pair[0].problem.train_domains)):
        rows.setdefault(counted(len(split.problem.train_domains), "training domain"), []).append((split, shift))
    return rows if len(rows) <= MOST_ROWS else {"": splits}


def _panel(axes: Axes, splits: Measured, name: str, looks: dict[str, Look], worst: bool) -> None:
    points: dict[str, list[tuple[float, float]]] = {method: [] for method in looks}
    for split, shift in splits:
        for method in split.methods:
            points[method.name].append((shift.reading(name)[0], split.accuracy(method, worst, chosen=True).mean))
    for found, look in zip(points.values(), looks.values(), strict=True):
        x, y = np.reshape([point for point in found if not np.isnan(point[1])], (-1, 2)).T
        bins = [np.round(x / BIN) == number for number in np.unique(np.round(x / BIN))]
        axes.plot(x, y, **look | MARKS)
        axes.plot([x[inside].mean() for inside in bins], [y[inside].mean() for inside in bins], **look | LINE)
    for place, interval in enumerate(sorted(shift.reading(name)[1:] for _, shift in splits)):
        axes.plot(interval, [0.015 * (1 + place % 4)] * 2, color=GREY, transform=axes.get_xaxis_transform())
    axes.margins(y=0.12)
    axes.set_xlim(min(-0.01, axes.get_xlim()[0]), max(BIN, axes.get_xlim()[1]))  # a shift near zero must look it
