"""Accuracy by domain, for the best setting of each method."""

import numpy as np
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import class_label
from pcngd.report.figures.curves import SHARE, last_step, method_canvas, plot_methods
from pcngd.report.figures.results import dot_rows
from pcngd.report.figures.scales import step_axis
from pcngd.report.metrics import MEAN_DOMAIN, WORST_DOMAIN
from pcngd.report.problems import Problem
from pcngd.report.statistics import band, mean_of_known

MOST_ROWS = 12  # for each side


def curves(problem: Problem) -> Figure:
    shown = {"valid/accuracy": "Training domains, held out"}
    if len(problem.test_domains) > 1:
        shown |= {MEAN_DOMAIN: "Mean of the test domains", WORST_DOMAIN: "Worst test domain"}
    else:
        shown[MEAN_DOMAIN] = "Test domain"
    figure, panels = method_canvas(problem, list(shown.values()), ("step", "accuracy"), size=(3.3, 2.4))
    for axes, key in zip(panels, shown, strict=True):
        plot_methods(axes, problem, key)
        step_axis(axes, last_step(problem))
        axes.set_ylim(*SHARE)
    return figure


def accuracy(problem: Problem) -> Figure:
    names, first_test = problem.train_domains + problem.test_domains, len(problem.train_domains)
    values = [method.best.by_domain() for method in problem.methods]
    overall = mean_of_known(np.concatenate(values), 0)
    sides = {"train": range(first_test), "test": range(first_test, len(names))}
    rows = {
        number: f"{side}: {class_label(names, number)}"
        for side, numbers in sides.items()
        for number in sorted(np.array(numbers)[np.argsort(overall[numbers])][:MOST_ROWS].tolist())
    }
    labels, values = list(rows.values()), [one[:, list(rows)] for one in values]
    if len(problem.test_domains) > 1:
        labels += ["mean of the test domains", "worst test domain"]
        values = [
            np.column_stack([one, *(method.best.curves(key)[:, -1] for key in (MEAN_DOMAIN, WORST_DOMAIN))])
            for one, method in zip(values, problem.methods, strict=True)
        ]
    note = "Training domains are scored on their held-out examples."
    note += f" Of each side, the {MOST_ROWS} hardest are shown." if len(rows) < len(names) else ""
    return dot_rows(problem, labels, "accuracy", list(map(band, values)), note)
