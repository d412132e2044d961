"""Every figure, by name: those of one problem, and those across problems."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from matplotlib.figure import Figure
from matplotlib.layout_engine import LayoutEngine

from pcngd.errors import BadInput, choose
from pcngd.report import labels
from pcngd.report.figures import clients, curves, domains, results, speedup, sweep
from pcngd.report.figures.canvas import PAGE, house_style
from pcngd.report.problems import Problem
from pcngd.report.shifts import ShiftStudy
from pcngd.report.speedup import Speedup

Subject = Problem | Speedup | ShiftStudy
# Without a date, the same runs give the same bytes.
FORMATS: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}}
OWN_MEASURE = "measure-"  # begins the name of a figure of a user's measure, or of an algorithm's


@dataclass(frozen=True)
class Kind:
    draw: Callable[[Any], Figure | None]  # None where the runs have nothing to show
    title: str
    caption: str


@dataclass(frozen=True)
class Drawing:
    name: str
    title: str
    caption: str
    inches: float  # its width
    images: dict[str, bytes]  # by format


CLASS_FIGURES = {
    "overview": Kind(
        curves.overview,
        "Overview",
        "Under the minority initial drop, the rarest class's recall falls and its loss rises before it is learned.",
    ),
    "sweep": Kind(sweep.sweep, "Settings against their result", "The scores on which each best setting was chosen."),
    "macro_recall": Kind(curves.macro_recall, "Macro recall", "Against steps, and against the time spent in them."),
    "differences": Kind(
        results.differences, "Paired differences", "95% t intervals. One that leaves out zero has a filled dot."
    ),
    "precision_recall": Kind(
        curves.precision_recall,
        "Precision against recall",
        "Of the rarer class, at the step of the results. Precision depends on the test split's class balance.",
    ),
    "recall": Kind(
        partial(curves.by_class, key="test/recall", label="test recall"),
        "Recall by class",
        "Under the minority initial drop, the rare classes fall before they rise.",
    ),
    "loss": Kind(
        partial(curves.by_class, key="train/loss", label="training loss", log=True),
        "Loss by class",
        "Each class's mean cross-entropy on the training set.",
    ),
    "drop": Kind(
        results.drop,
        "Minority initial drop",
        "How much worse than at step 0 the rarest class gets before the chosen step, and for how long.",
    ),
    "tau": Kind(results.tau, "τ", "The first measured step at which test macro recall reaches the threshold."),
    "gradient_norm": Kind(
        partial(curves.by_class, key="grad/norm", label="norm of the mean gradient", log=True),
        "Gradient norms",
        "The norm of each class's mean gradient. Times the class's size, it is the class's pull under GD.",
    ),
    "gradient_angle": Kind(
        curves.angles,
        "Gradient angles",
        "Between each class's gradient and the first class's. Above 90°, helping one hurts the other.",
    ),
    "projection": Kind(
        partial(curves.by_class, key="grad/projection", label="batch projection pₗ"),
        "Batch projection",
        "The cosine between a class's gradient on the next batch and its gradient on the training set.",
    ),
    "confusion": Kind(results.confusion, "Confusion matrix", "On the test split."),
}
CLIENT_FIGURES = {
    "communication": Kind(
        partial(clients.against_costs, key="test/accuracy", label="test accuracy"),
        "Accuracy and its cost",
        "Against rounds, the bytes sent both ways, and the time that the simulated devices would take.",
    ),
    "communication_recall": Kind(
        partial(clients.against_costs, key="test/macro_recall", label="test macro recall"),
        "Macro recall and its cost",
        "Unlike accuracy, it counts a rare class as much as a common one.",
    ),
    "holdings": Kind(clients.holdings, "Who holds what", "Each client's training examples, by class and in all."),
    "drift": Kind(
        clients.drift,
        "Drift",
        "The mean squared distance of the clients' models from their mean, in the round before each measurement.",
    ),
    "client_accuracy": Kind(
        clients.accuracy, "Accuracy by client", "The common model, at the last step, on each client's training data."
    ),
    "client_recall": Kind(
        clients.recall,
        "Recall by client and class",
        "The common model, at the last step, on each client's training data.",
    ),
    "privacy": Kind(clients.privacy, "Privacy", "The ε that one run spends. Tuning on the same data spends more."),
}
DOMAIN_FIGURES = {
    "domain_accuracy": Kind(domains.accuracy, "Accuracy by domain", "The test domains were never trained on."),
    "domain_curves": Kind(
        domains.curves, "Accuracy during training", "Where the panels disagree, validation misleads about new domains."
    ),
}
SPEEDUP_FIGURES = {"speedup": Kind(speedup.speedup, "Speed-up", "In steps of one client, not in time.")}
SHIFT_FIGURES = {
    "shift": Kind(domains.against_shift, "Accuracy against shift", "The mean over each split's test domains."),
    "shift_worst": Kind(
        partial(domains.against_shift, worst=True), "Worst accuracy against shift", "Each split's worst test domain."
    ),
}
FIGURES = CLASS_FIGURES | CLIENT_FIGURES | DOMAIN_FIGURES | SPEEDUP_FIGURES | SHIFT_FIGURES
# With clients, methods differ in what a step is. With domains, the minority initial drop is not the question.
KEPT_WITH_CLIENTS = [
    "sweep",
    "differences",
    "precision_recall",
    "recall",
    "loss",
    "gradient_norm",
    "gradient_angle",
    "confusion",
]
KEPT_WITH_DOMAINS = ["sweep", "differences", "precision_recall", "recall", "confusion"]


def figures_of(subject: Subject) -> list[str]:
    """Those that the page shows, in its order. The first is the overview."""
    names = list(_kinds(subject))
    if isinstance(subject, Problem) and (subject.clients or subject.test_domains):
        kept = KEPT_WITH_CLIENTS if subject.clients else KEPT_WITH_DOMAINS
        return [name for name in names if name in kept or name not in CLASS_FIGURES]
    return names


def draw(subject: Subject, name: str, width: float = PAGE) -> Drawing | None:
    """None where the runs have nothing to show in it. No figure is wider than `width` inches."""
    kinds = _kinds(subject)
    name = choose(name, FIGURES | kinds, "figure")
    if name not in kinds:
        raise BadInput(f"{subject.name} has no figure {name}; choose from {', '.join(kinds)}.")
    with house_style(width):
        figure = None if isinstance(subject, Problem) and not subject.methods else kinds[name].draw(subject)
        if figure is None:
            return None
        problem = subject.splits[0].problem if isinstance(subject, ShiftStudy) else subject
        if isinstance(problem, Problem) and problem.selection.warning:
            figure.supxlabel(problem.selection.warning, size=7, color="#a33a00")
        caption = f"{kinds[name].caption} {figure.get_label()}".strip()
        return Drawing(name, kinds[name].title, caption, figure.get_figwidth(), _encoded(figure))


def render(subject: Subject, name: str, width: float = PAGE) -> dict[str, bytes]:
    """One figure in each format; nothing where the runs lack its measure."""
    drawing = draw(subject, name, width)
    return drawing.images if drawing else {}


def save(subject: Subject, name: str, stem: str | Path, width: float = PAGE) -> list[Path]:
    """Writes `stem`.png and `stem`.pdf, and returns the paths written."""
    images = {Path(f"{stem}.{extension}"): content for extension, content in render(subject, name, width).items()}
    for path, content in images.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return list(images)


def _kinds(subject: Subject) -> dict[str, Kind]:
    if not isinstance(subject, Problem):
        return SPEEDUP_FIGURES if isinstance(subject, Speedup) else SHIFT_FIGURES
    kinds = (DOMAIN_FIGURES if subject.test_domains else {}) | (CLIENT_FIGURES if subject.clients else {})
    keys = dict.fromkeys(key for method in subject.methods for run in method.best.runs for key in run.metrics.custom)
    names = labels.distinct([OWN_MEASURE + labels.slug(key) for key in keys])
    custom = {name: Kind(partial(curves.own_measure, key=key), key, "") for name, key in zip(names, keys, strict=True)}
    return kinds | CLASS_FIGURES | custom


def _encoded(figure: Figure) -> dict[str, bytes]:
    # Laid out once, and not again for each format.
    cast(LayoutEngine, figure.get_layout_engine()).execute(figure)
    figure.set_layout_engine(None)
    buffers = {extension: io.BytesIO() for extension in FORMATS}
    for extension, buffer in buffers.items():
        figure.savefig(buffer, format=extension, metadata=FORMATS[extension])
    return {extension: buffer.getvalue() for extension, buffer in buffers.items()}
