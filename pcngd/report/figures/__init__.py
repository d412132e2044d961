"""Every figure, by name: those of one problem, and those across problems."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pcngd.errors import BadInput, choose
from pcngd.report.figures import clients, communication, confusion, curves, domains, results, shift, speedup, sweep
from pcngd.report.figures.canvas import house_style
from pcngd.report.problems import Problem
from pcngd.report.shifts import ShiftStudy
from pcngd.report.speedup import Speedup

Subject = Problem | Speedup | ShiftStudy
# Without a date, the same runs give the same bytes.
FORMATS: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Kind:
    draw: Callable[[Any], Figure | None]  # None where the runs have nothing to show
    title: str
    caption: str


CLASS_FIGURES = {
    "overview": Kind(curves.overview, "Overview", "Test recall of the rarest class, and the mean over all classes."),
    "macro_recall": Kind(curves.macro_recall, "Macro recall", "Against steps, and against the time spent in them."),
    "differences": Kind(
        results.differences, "Paired differences", "An interval that leaves out zero is drawn with a filled dot."
    ),
    "recall": Kind(
        partial(curves.by_class, key="test/recall", label="test recall", including=(0, 1)),
        "Recall by class",
        "Under the minority initial drop, the rare classes fall before they rise.",
    ),
    "loss": Kind(
        partial(curves.by_class, key="train/loss", label="training loss"),
        "Loss by class",
        "Each class's mean cross-entropy on the training set.",
    ),
    "drop": Kind(
        results.drop,
        "Minority initial drop",
        "How much worse than at step 0 the rarest class gets on the test split, and for how long.",
    ),
    "tau": Kind(results.tau, "τ", "The first measured step at which test macro recall reaches the threshold."),
    "sweep": Kind(sweep.sweep, "Settings against their result", "The scores on which each best setting was chosen."),
    "gradient_norm": Kind(
        partial(curves.by_class, key="grad/norm", label="norm of the mean gradient"),
        "Gradient norms",
        "The norm of each class's mean gradient. Times the class's size, it is the class's pull under GD.",
    ),
    "gradient_angle": Kind(
        curves.angles,
        "Gradient angles",
        "Between each class's gradient and the first class's. Above 90°, helping one hurts the other.",
    ),
    "projection": Kind(
        partial(curves.by_class, key="grad/projection", label="batch projection pₗ", including=(0.8, 1)),
        "Batch projection",
        "The cosine between a class's gradient on the next batch and its gradient on the training set.",
    ),
    "confusion": Kind(confusion.confusion, "Confusion matrix", "On the test split, at the last step."),
}
CLIENT_FIGURES = {
    "communication": Kind(
        partial(communication.against_costs, key="test/accuracy", label="test accuracy"),
        "Accuracy and its cost",
        "Against rounds, the bytes sent both ways, and the time that the simulated devices would take.",
    ),
    "communication_recall": Kind(
        partial(communication.against_costs, key="test/macro_recall", label="test macro recall", with_threshold=True),
        "Macro recall and its cost",
        "Unlike accuracy, it counts a rare class as much as a common one.",
    ),
    "holdings": Kind(clients.holdings, "Who holds what", "Each client's training examples, by class and in all."),
    "drift": Kind(
        communication.drift,
        "Drift",
        "The mean squared distance of the clients' models from their mean, in the round before each measurement.",
    ),
    "client_accuracy": Kind(clients.accuracy, "Accuracy by client", "The common model, on each client's own data."),
    "client_recall": Kind(clients.recall, "Recall by client and class", "The common model, on each client's own data."),
    "privacy": Kind(
        communication.privacy, "Privacy", "The ε that one run spends. Tuning on the same data spends more."
    ),
}
DOMAIN_FIGURES = {
    "domain_accuracy": Kind(domains.accuracy, "Accuracy by domain", "The test domains were never trained on."),
    "domain_curves": Kind(
        domains.curves, "Accuracy during training", "Where the panels disagree, validation misleads about new domains."
    ),
}
SPEEDUP_FIGURES = {"speedup": Kind(speedup.speedup, "Speed-up", "In steps of one client, not in time.")}
SHIFT_FIGURES = {
    "shift": Kind(shift.against_shift, "Accuracy against shift", "The mean over each split's test domains."),
    "shift_worst": Kind(
        partial(shift.against_shift, worst=True), "Worst accuracy against shift", "Each split's worst test domain."
    ),
}
FIGURES = CLASS_FIGURES | CLIENT_FIGURES | DOMAIN_FIGURES | SPEEDUP_FIGURES | SHIFT_FIGURES
# With clients, methods differ in what a step is. With domains, the minority initial drop is not the question.
KEPT_WITH_CLIENTS = ["differences", "sweep", "recall", "loss", "gradient_norm", "gradient_angle", "confusion"]
KEPT_WITH_DOMAINS = ["differences", "sweep", "recall", "confusion"]


def figures_of(subject: Subject) -> list[str]:
    """Those that the page shows, in its order. The first is the overview."""
    kept = list(CLASS_FIGURES) if isinstance(subject, Problem) else []
    if isinstance(subject, Problem) and (subject.clients or subject.test_domains):
        kept = KEPT_WITH_CLIENTS if subject.clients else KEPT_WITH_DOMAINS
    return [*_own_figures(subject), *kept]


def render(subject: Subject, name: str) -> dict[str, bytes]:
    """One figure in each format; nothing where the runs lack its measure."""
    name = choose(name, FIGURES, "figure")
    possible = [*_own_figures(subject), *(CLASS_FIGURES if isinstance(subject, Problem) else ())]
    if name not in possible:
        raise BadInput(f"{subject.name} has no figure {name}; choose from {', '.join(possible)}.")
    with house_style():
        figure = None if isinstance(subject, Problem) and not subject.methods else FIGURES[name].draw(subject)
        return {} if figure is None else _encoded(figure)


def save(subject: Subject, name: str, stem: str | Path) -> list[Path]:
    """Writes `stem`.png and `stem`.pdf, and returns the paths written."""
    images = {Path(f"{stem}.{extension}"): content for extension, content in render(subject, name).items()}
    for path, content in images.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return list(images)


def _own_figures(subject: Subject) -> list[str]:
    if not isinstance(subject, Problem):
        return list(SPEEDUP_FIGURES if isinstance(subject, Speedup) else SHIFT_FIGURES)
    return [*(DOMAIN_FIGURES if subject.test_domains else ()), *(CLIENT_FIGURES if subject.clients else ())]


def _encoded(figure: Figure) -> dict[str, bytes]:
    buffers = {extension: io.BytesIO() for extension in FORMATS}
    for extension, buffer in buffers.items():
        figure.savefig(buffer, format=extension, metadata=FORMATS[extension])
    return {extension: buffer.getvalue() for extension, buffer in buffers.items()}
