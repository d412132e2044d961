"""Runs on clients, against what they spend: rounds, bytes, simulated time and privacy."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY
from pcngd.report.figures.curves import SHARE, method_canvas, plot_methods
from pcngd.report.figures.scales import log_range, step_axis
from pcngd.report.metrics import BYTES
from pcngd.report.problems import Problem

EPSILON = "privacy/epsilon"


def against_costs(problem: Problem, key: str, label: str, with_threshold: bool = False) -> Figure:
    costs = ["round", "bytes, up and down", "simulated seconds"]
    note = "Dashed grey: the threshold of τ." if with_threshold else ""
    figure, panels = method_canvas(problem, [""] * 3, (costs, label), note, size=(3.3, 2.6))
    against_rounds(panels[0], problem, key)
    for axes, cost in zip(panels[1:], (BYTES, "comm/seconds"), strict=True):
        log_range(axes, "x", [method.best.curves(cost) for method in problem.methods], in_bytes=cost == BYTES)
        plot_methods(axes, problem, key, against=cost)
    for axes in panels:
        axes.set_ylim(*SHARE)
        if with_threshold:
            axes.axhline(problem.threshold, color=GREY, linewidth=0.8, linestyle="--")
    return figure


def drift(problem: Problem) -> Figure | None:
    drifts = {method: method.best.curves("clients/drift") for method in problem.methods}
    still = [method.label for method, values in drifts.items() if not (values > 0).any()]
    if len(still) == len(drifts):
        return None
    note = f"No drift: {'; '.join(still)}." if still else ""
    figure, (axes,) = method_canvas(problem, [""], ("round", "drift"), note, size=(5.2, 2.7))
    log_range(axes, "y", drifts.values())
    against_rounds(axes, problem, "clients/drift")
    return figure


def privacy(problem: Problem) -> Figure | None:
    spent = {method: method.best.curves(EPSILON) for method in problem.methods}
    exposed = [method.label for method, values in spent.items() if np.isnan(values).all()]
    if len(exposed) == len(spent):
        return None
    deltas = sorted({method.config["delta"] for method in problem.methods if method.label not in exposed})
    note = f"δ = {' or '.join(f'{delta:g}' for delta in deltas)}." + (f" No ε: {'; '.join(exposed)}." * bool(exposed))
    figure, (by_round, by_epsilon) = method_canvas(problem, ["ε", "Test accuracy"], (["round", "ε"], ""), note)
    log_range(by_round, "y", spent.values())
    against_rounds(by_round, problem, EPSILON)
    log_range(by_epsilon, "x", spent.values())
    plot_methods(by_epsilon, problem, "test/accuracy", against=EPSILON)
    by_epsilon.set_ylim(*SHARE)
    return figure


def against_rounds(axes: Axes, problem: Problem, key: str) -> None:
    plot_methods(axes, problem, key, against="round")
    step_axis(axes, max(method.best.estimate("rounds").mean for method in problem.methods))
