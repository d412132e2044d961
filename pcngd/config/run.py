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
    SampleIndex: int = unnamed(1, "the replica's number", integer(0))
    FolderName: str = unnamed("Results", "where results go", checks.place)
    algorithm: str = unnamed("PCNSGD+O", "a name in CodeBlocks.RULES, such as SGD, PCNSGD+O, FedAvg or IRM")
    seed: int | None = unnamed(None, "default: the run's stored seed, or else one from the clock", integer(0))
    define: list[str] | None = unnamed(None, "run this Python file first; it may be given several times", checks.places)
    accept_edits: bool = unnamed(False, "go on with a stored run although its network or rule has been edited")
    stop_after: int | None = unnamed(None, "stop after this many measurements without a new best", integer(1))
    pause_at: float | None = unnamed(None, "pause at the first measurement past this share of the budget", fraction)
    checkpoint_seconds: float = unnamed(60.0, "the longest time between checkpoints", not_negative)
    wandb: str = unnamed("auto", "auto, online, offline or off", one_of(["auto", "online", "offline", "off"]))

    def check(self, others: Mapping[str, Any]) -> None:
        if self.stop_after and others["valid_from"] == "none":
            raise BadInput("--stop-after watches the validation data; leave it out, or use --valid-from train.")


class MeasuringOptions(Options):
    measurements: int | None = unnamed(
        None,
        "log-spaced, besides the first and the last step; default: 6 to 30, as many as are cheap",
        integer(0, 10**6),
    )
    even_measurements: int = unnamed(0, "evenly spaced ones besides those, to find the best step", integer(0, 10**6))
    measure_every: int | None = unnamed(None, "measure at these spaces instead", integer(1))
    gradient_sample: int | None = unnamed(
        None, "training examples behind the gradient measures; 0: none; default: all, where that is cheap", integer(0)
    )
    train_sample: int | None = unnamed(None, "training examples behind the train/ measures; default: all", integer(1))
    logit_shift: float | None = unnamed(
        None,
        "the τ of the shifted/ measures; default: the best on validation data",
        checks.finite,
    )
    tau_threshold: float = unnamed(0.7, "tau counts the steps until macro recall reaches this", fraction)
