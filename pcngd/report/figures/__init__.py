"""Every figure of a problem, by name."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from pcngd.errors import choose
from pcngd.report.figures import confusion, curves, results, sweep
from pcngd.report.figures.canvas import house_style
from pcngd.report.problems import Problem

# Without a date, the same runs give the same bytes.
FORMATS: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Kind:
    draw: Callable[[Problem], Figure | None]  # None where the runs have nothing to show
    title: str
    caption: str


FIGURES = {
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


def render(problem: Problem, name: str) -> dict[str, bytes]:
    """One figure in each format; nothing where the runs lack its measure."""
    with house_style():
        figure = FIGURES[choose(name, FIGURES, "figure")].draw(problem) if problem.methods else None
        return {} if figure is None else _encoded(figure)


def save(problem: Problem, name: str, stem: str | Path) -> list[Path]:
    """Writes `stem`.png and `stem`.pdf, and returns the paths written."""
    images = {Path(f"{stem}.{extension}"): content for extension, content in render(problem, name).items()}
    for path, content in images.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return list(images)


def _encoded(figure: Figure) -> dict[str, bytes]:
    buffers = {extension: io.BytesIO() for extension in FORMATS}
    for extension, buffer in buffers.items():
        figure.savefig(buffer, format=extension, metadata=FORMATS[extension])
    return {extension: buffer.getvalue() for extension, buffer in buffers.items()}
