"""What each client holds, how well the common model serves it, and what training spends."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from pcngd.report.figures.canvas import canvas, class_label, name_ticks, text_width
from pcngd.report.figures.curves import mark_threshold, measured, method_canvas, plot_band, plot_methods, shade
from pcngd.report.figures.looks import COLOURS, method_looks
from pcngd.report.figures.results import dot_rows
from pcngd.report.figures.scales import log_range, short
from pcngd.report.metrics import BYTES, EPSILON
from pcngd.report.problems import ComparedMethod, Problem
from pcngd.report.statistics import Array, mean_of_known

MOST_NAMED = 20
MOST_COLUMNS = 200  # so that each has two pixels or more
MAP_WIDTH = 3.0


def against_costs(problem: Problem, key: str, label: str) -> Figure:
    costs = {"round": "round", BYTES: "bytes, up and down", "comm/seconds": "simulated seconds"}
    figure, panels = method_canvas(problem, [""] * len(costs), (list(costs.values()), label), sharey=True)
    for axes, cost in zip(panels, costs, strict=True):
        if cost != "round":
            log_range(axes, "x", [method.best.curves(cost) for method in problem.methods], in_bytes=cost == BYTES)
        plot_methods(axes, problem, key, cost)
    if key == "test/macro_recall":
        mark_threshold(figure, problem)
    return figure


def drift(problem: Problem) -> Figure | None:
    drifts = {method: values for method, values in measured(problem, "clients/drift").items() if (values > 0).any()}
    if not drifts:
        return None
    note = _without(problem, list(drifts), "drift")
    figure, (axes,) = method_canvas(problem, [""], ("round", "drift"), note, list(drifts))
    log_range(axes, "y", drifts.values())
    plot_methods(axes, problem, "clients/drift", "round", list(drifts))
    return figure


def privacy(problem: Problem) -> Figure | None:
    spent = measured(problem, EPSILON)
    if not spent:
        return None
    deltas = " or ".join(f"{delta:g}" for delta in sorted({method.config["delta"] for method in spent}))
    methods = list(spent)
    note = f"δ = {deltas}. {_without(problem, methods, 'ε')}"
    figure, (by_round, by_epsilon) = method_canvas(problem, ["", ""], (["round", "ε"], "ε"), note, methods)
    log_range(by_round, "y", spent.values())
    plot_methods(by_round, problem, EPSILON, "round", methods)
    log_range(by_epsilon, "x", spent.values())
    plot_methods(by_epsilon, problem, "test/accuracy", EPSILON, methods)
    by_epsilon.set_ylabel("test accuracy")
    return figure


def holdings(problem: Problem) -> Figure:
    counts = problem.holdings
    shown = _shown(problem)
    sizes = counts.sum(1)
    with np.errstate(all="ignore"):
        shares = np.where(counts > 0, counts / sizes[:, None], np.nan)
    note = (
        f"A client has {sizes.min():,.0f} to {sizes.max():,.0f} examples, and the median one {np.median(sizes):,.0f}."
    )
    if sizes.min() == 0:
        note += f" Empty clients: {(sizes == 0).sum():,}."
    figure, (by_class, by_size) = _maps(problem, ["Each class's share of a client's examples", "Examples"], note)
    _paint([by_class], problem, [shares], "viridis_r")  # dark draws the eye: here to a large share
    by_size.stairs(sizes[shown], np.arange(len(shown) + 1) - 0.5, fill=True, color=COLOURS[0], alpha=0.7)
    by_size.set(xlim=by_class.get_xlim(), ylabel="")
    by_size.grid(False, axis="x")
    by_size.locator_params("y", nbins=4, integer=True)
    by_size.yaxis.set_major_formatter(lambda value, _: short(value))
    return figure


def recall(problem: Problem) -> Figure | None:
    means = {method.label: mean_of_known(method.best.by_client("recall"), 0) for method in problem.methods}
    means = {label: values for label, values in means.items() if not np.isnan(values).all()}
    if not means:
        return None
    figure, panels = _maps(problem, list(means), "")
    _paint(panels, problem, list(means.values()), "viridis")  # and here to a low recall
    return figure


def accuracy(problem: Problem) -> Figure | None:
    values = [method.best.by_client("accuracy") for method in problem.methods]
    if np.isnan(np.concatenate(values)).all():
        return None
    if len(problem.clients) <= MOST_NAMED:
        sizes = enumerate(problem.holdings.sum(1))
        rows = [f"{class_label(problem.clients, number)} ({size:,.0f})" for number, size in sizes]
        return dot_rows(problem, rows, "accuracy on its own data", values, "Brackets: the client's examples.")
    labels = (["clients, from the worst served (%)", "round"], "accuracy on their own data")
    titles = ["All clients, at the last step", "The worst client"]
    figure, (by_rank, by_round) = method_canvas(problem, titles, labels, sharey=True)
    percents = np.linspace(0, 100, MOST_COLUMNS + 1)
    for replicas, look in zip(values, method_looks(problem).values(), strict=True):
        known = [replica[~np.isnan(replica)] for replica in replicas]
        if ranked := [np.percentile(replica, percents, method="inverted_cdf") for replica in known if replica.size]:
            plot_band(by_rank, percents, np.array(ranked), look, shade(problem))
    plot_methods(by_round, problem, "clients/worst_accuracy", "round")
    return figure


def _without(problem: Problem, shown: list[ComparedMethod], what: str) -> str:
    others = [method.label for method in problem.methods if method not in shown]
    return f"No {what}: {'; '.join(others)}." if others else ""


def _shown(problem: Problem) -> NDArray[np.intp]:
    """Many clients are put in order of their commonest classes, and sampled: averages would hide the skew."""
    counts = problem.holdings
    if len(counts) <= MOST_NAMED:
        return np.arange(len(counts))
    first, *second = np.argsort(-counts, axis=1, kind="stable")[:, :2].T
    purity = counts.max(1) / counts.sum(1).clip(1)
    is_empty = counts.sum(1) == 0
    order = np.lexsort([-purity, *second, first, is_empty])
    return order[np.linspace(0, len(counts) - 1, min(len(counts), MOST_COLUMNS)).round().astype(int)]


def _maps(problem: Problem, titles: list[str], note: str) -> tuple[Figure, list[Axes]]:
    """Panels with a column for each client and room for a row for each class."""
    clients = len(problem.clients)
    shown = len(_shown(problem))
    names = [class_label(problem.clients, number) for number in range(clients if clients <= MOST_NAMED else 0)]
    room = max(map(text_width, names), default=0)
    upright = room * shown > MAP_WIDTH - 0.6
    label = "client" if names else f"{clients:,} clients, by their commonest classes"
    note += " A white cell is a class that the client does not hold."
    if shown < clients:
        note += f" An even sample of {shown} clients is shown."
    figure, panels = canvas(titles, (label, "class"), note, panel=(MAP_WIDTH, 1.9 + upright * room))
    for axes in panels:
        named = names if axes.get_xlabel() else []
        axes.set_xticks(range(len(named)), named, rotation=90 if upright else 0)
    return figure, panels


def _paint(panels: list[Axes], problem: Problem, maps: list[Array], palette: str) -> None:
    for axes, values in zip(panels, maps, strict=True):
        image = axes.imshow(values[_shown(problem)].T, palette, vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.grid(False)
        axes.spines[:].set_visible(True)
        ticks = name_ticks(problem.classes) if axes.get_ylabel() else {}
        axes.set_yticks(list(ticks), list(ticks.values()))
    panels[0].figure.colorbar(image, ax=panels, format=PercentFormatter(1), pad=0.02, aspect=30)
