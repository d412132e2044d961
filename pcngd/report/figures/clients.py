"""What each client holds, and how well the common model serves it."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from pcngd.report.figures.canvas import BELOW_PANEL, Look, canvas, class_label, name_ticks, text_width
from pcngd.report.figures.communication import against_rounds
from pcngd.report.figures.curves import SHARE, method_canvas, plot_band, shade
from pcngd.report.figures.looks import HEAD, method_looks
from pcngd.report.figures.results import dot_rows
from pcngd.report.figures.scales import short
from pcngd.report.problems import Problem
from pcngd.report.statistics import Array, band, mean_of_known

MOST_NAMED = 20
MOST_COLUMNS = 200  # so that each has two pixels or more
NOT_HELD = "#ffffff"
SHARES, RECALLS = "viridis_r", "viridis"  # dark draws the eye: to a large share, and to a low recall
Numbers = NDArray[np.intp]


def holdings(problem: Problem) -> Figure:
    counts, shown = problem.holdings, _shown(problem)
    sizes = counts.sum(1)
    with np.errstate(all="ignore"):
        shares = np.where(counts > 0, counts / sizes[:, None], np.nan)
    note = f"Examples of a client: {sizes.min():,.0f} to {sizes.max():,.0f}, median {np.median(sizes):,.0f}."
    note += f" Empty clients: {(sizes == 0).sum():,}." if sizes.min() == 0 else ""
    titles = ["Each class's share of a client's examples", "Examples"]
    figure, (by_class, by_size) = _maps(problem, titles, note, 4.6, SHARES)
    _paint(by_class, problem, shares, SHARES)
    if len(shown) <= MOST_NAMED:
        by_size.bar(shown, sizes, color=HEAD, alpha=0.7)
    else:
        by_size.stairs(sizes[shown], np.arange(len(shown) + 1) - 0.5, fill=True, color=HEAD, alpha=0.7)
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
    note = "Recall on each client's own training data, at the last step: mean over replicas."
    figure, panels = _maps(problem, list(means), note, 4.6 if len(means) <= 2 else 3.2, RECALLS)
    for axes, values in zip(panels, means.values(), strict=True):
        _paint(axes, problem, values, RECALLS)
    return figure


def accuracy(problem: Problem) -> Figure | None:
    values = [method.best.by_client("accuracy") for method in problem.methods]
    if np.isnan(np.concatenate(values)).all():
        return None
    if len(problem.clients) <= MOST_NAMED:
        names = [class_label(problem.clients, number) for number in range(len(problem.clients))]
        rows = [f"{name} ({size:,.0f})" for name, size in zip(names, problem.holdings.sum(1), strict=True)]
        note = "Brackets: the client's examples."
        return dot_rows(problem, rows, "accuracy on the client's own training data", list(map(band, values)), note)
    labels = (["clients, from the worst served (%)", "round"], "accuracy on their own training data")
    figure, (by_rank, by_round) = method_canvas(problem, ["All clients, at the last step", "The worst client"], labels)
    percents = np.linspace(0, 100, MOST_COLUMNS + 1)
    for replicas, look in zip(values, method_looks(problem), strict=True):
        known = [one[~np.isnan(one)] for one in replicas]
        if ranked := [np.percentile(one, percents, method="inverted_cdf") for one in known if one.size]:
            plot_band(by_rank, percents, np.array(ranked), look, shade(problem))
    against_rounds(by_round, problem, "clients/worst_accuracy")
    for axes in (by_rank, by_round):
        axes.set_ylim(*SHARE)
    return figure


def _shown(problem: Problem) -> Numbers:
    """Many clients are put in order of their commonest classes, and sampled: averages would hide the skew."""
    counts = problem.holdings
    if len(counts) <= MOST_NAMED:
        return np.arange(len(counts))
    first, *second = np.argsort(-counts, axis=1, kind="stable")[:, :2].T
    order = np.lexsort([-counts.max(1) / counts.sum(1).clip(1), *second, first, counts.sum(1) == 0])
    return order[np.linspace(0, len(counts) - 1, min(len(counts), MOST_COLUMNS)).round().astype(int)]


def _maps(problem: Problem, titles: list[str], note: str, width: float, palette: str) -> tuple[Figure, list[Axes]]:
    """Panels with a column for each client and room for a row for each class."""
    clients, shown = len(problem.clients), len(_shown(problem))
    names = [class_label(problem.clients, number) for number in range(clients if clients <= MOST_NAMED else 0)]
    room = max(map(text_width, names), default=0) * 0.85
    upright = room + 0.05 > width / shown
    label = "client" if names else f"{clients:,} clients, by their commonest classes"
    note += f" An even sample of {shown} clients is shown." if shown < clients else ""
    legend = [(f"{share:.0%}", _swatch(colormaps[palette](share))) for share in np.linspace(0, 1, 5)]
    figure, panels = canvas(
        problem.name,
        titles,
        (label, "class"),
        note,
        [*legend, ("not held", _swatch(NOT_HELD))],
        size=(width, 2.3),
        left=max(map(text_width, name_ticks(problem.classes).values())) * 0.85 + 0.5,
        below=BELOW_PANEL + (room - 0.1 if upright else 0),
    )
    for axes in panels:
        named = names if axes.get_xlabel() else []
        axes.set_xticks(range(len(named)), named, rotation=90 if upright else 0, size=7)
    return figure, panels


def _paint(axes: Axes, problem: Problem, values: Array, palette: str) -> None:
    axes.imshow(values[_shown(problem)].T, cmap=palette, vmin=0, vmax=1, interpolation="none", aspect="auto")
    axes.grid(False)
    axes.spines[:].set_visible(True)
    ticks = name_ticks(problem.classes) if axes.get_ylabel() else {}
    axes.set_yticks(list(ticks), list(ticks.values()), size=7)


def _swatch(colour: object) -> Look:
    return {"marker": "s", "markersize": 10, "linestyle": "", "color": "#98a2b3", "markerfacecolor": colour}
