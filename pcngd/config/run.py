"""The options of a run's life: its place, its seed, when it is measured and when it stops."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pcngd.config import checks
from pcngd.config.checks import fraction, integer, not_negative, one_of
from pcngd.config.options import Options, option
from pcngd.errors import BadInput

unnamed = partial(option, named_in=None)  # none of these changes the weights that a step gives


class RunOptions(Options):
    SampleIndex: int = unnamed(1, "the number of this replica", integer(0))
    FolderName: str = unnamed("Results", "the folder where results go", checks.place)
    algorithm: str = unnamed("PCNSGD+O", "the update rule: a name in RULES, such as SGD, PCNSGD+O, FedAvg or IRM")
    seed: int | None = unnamed(
        None, "the random seed; by default, the one that the run began with, or one from the clock", integer(0)
    )
    define: list[str] | None = unnamed(
        None, "a Python file with your own definitions, which runs first; you can give several", checks.places
    )
    accept_edits: bool = unnamed(
        False, "continue a run although one of its definitions has been edited, or changes a global variable"
    )
    stop_after: int | None = unnamed(
        None, "stop early, after this many measurements without a better validation score", integer(1)
    )
    pause_at: float | None = unnamed(None, "pause at the first measurement past this share of the budget", fraction)
    checkpoint_seconds: float = unnamed(60.0, "the longest time between two checkpoints, in seconds", not_negative)
    wandb: str = unnamed(
        "auto",
        "logging to Weights & Biases: online, offline, off, or auto, which is online only if you are logged in",
        one_of(["auto", "online", "offline", "off"]),
    )

    def check(self, others: Mapping[str, Any]) -> None:
        if self.stop_after and others["valid_from"] == "none":
            raise BadInput("--stop-after watches the validation data; leave it out, or use --valid-from train.")


class MeasuringOptions(Options):
    measurements: int | None = unnamed(
        None,
        "the number of log-spaced measurements between the first and the last step; by default 6 to 30, "
        "as many as are cheap",
        integer(0, 10**6),
    )
    even_measurements: int = unnamed(
        0, "the number of evenly spaced measurements to add, which help to find the best step", integer(0, 10**6)
    )
    measure_every: int | None = unnamed(None, "measure every X steps, in place of the log-spaced schedule", integer(1))
    gradient_sample: int | None = unnamed(
        None,
        "the number of training examples on which gradients are measured, or 0 for no such measures; "
        "by default all, where that is cheap",
        integer(0),
    )
    train_sample: int | None = unnamed(
        None, "the number of training examples on which the train/ scores are taken; by default, all", integer(1)
    )
    logit_shift: float | None = unnamed(
        None,
        "the strength of post-hoc logit adjustment in the shifted/ scores; by default, the best on validation data",
        checks.finite,
    )
    tau_threshold: float = unnamed(
        0.7, "the macro recall for which the measure tau counts the steps that a run needs to reach it", fraction
    )
