"""The options of a step that every algorithm shares. With the defaults, a step is exactly its formula."""

from collections.abc import Mapping
from typing import Any

from pcngd.config import checks
from pcngd.config.checks import Check, below_one, integer, not_negative, one_of, positive
from pcngd.config.options import NETWORK, Only, Options, option
from pcngd.errors import BadInput

LOSSES: dict[str, tuple[float, Check] | None] = {
    "cross-entropy": None,
    "inverse-frequency": None,
    "effective-number": (0.999, below_one),
    "focal": (2.0, not_negative),
    "balanced-softmax": None,
    "logit-adjustment": (1.0, not_negative),
    "ldam": (0.5, not_negative),
}


def spans_horizon(run: Mapping[str, Any]) -> bool:
    return run["schedule"] != "constant" or run["reweight_from"] is not None


def learning_rate(value: Any, name: str) -> float:
    if str(value).lower().startswith("auto"):
        raise BadInput("LR=auto searches over several runs; give it to ./PythonRunManager.sh, or give a number here.")
    return float(positive(value, name))


class TrainingOptions(Options):
    LR: float = option(0.1, "learning rate", learning_rate, named_in=None)
    BS: int = option(64, "batch size, over all classes", integer(1), named_in=None)
    epochs: int = option(10, "the budget; for the whole-set rules an epoch is one step", integer(0), named_in=None)
    steps: int | None = option(None, "the budget in steps, which wins over --epochs", integer(0), named_in=None)
    optimizer: str = option("sgd", "what applies the rule's direction: sgd or adam", one_of(["sgd", "adam"]))
    momentum: float = option(
        0.0, "for sgd", below_one, only=Only("--optimizer sgd", lambda run: run["optimizer"] == "sgd")
    )
    weight_decay: float = option(0.0, "added to the direction, after normalising", not_negative)
    schedule: str = option(
        "constant", "constant, cosine, step or inverse", one_of(["constant", "cosine", "step", "inverse"])
    )
    horizon: int | None = option(
        None,
        "the steps that a schedule spans; default: the budget",
        integer(1),
        only=Only("a --schedule, or --reweight-from", spans_horizon),
    )
    augment: str = option(
        "none",
        "crop, flip or, given alone, crop+flip",
        one_of(["none", "crop", "flip", "crop+flip"]),
        alone="crop+flip",
    )
    loss: str = option(
        "cross-entropy",
        "cross-entropy, inverse-frequency, effective-number[:BETA], focal[:GAMMA], balanced-softmax, "
        "logit-adjustment[:TAU] or ldam[:MARGIN]",
        checks.with_number(LOSSES),
    )
    reweight_from: float | None = option(
        None, "deferred re-weighting: class weights from this share of the horizon on", below_one, alone=0.8
    )
    engine: str = option(
        "auto", "auto, or loop: one backward pass for each class", one_of(["auto", "loop"]), named_in=NETWORK
    )
    batch_norm: str = option(
        "exact",
        "the classes' norms under BatchNorm: exact, or approximate in two passes",
        one_of(["exact", "approximate"]),
        named_in=NETWORK,
        only=Only("rules that weigh each class by its norm", lambda run: run["can_approximate"]),
    )

    def check(self, others: Mapping[str, Any]) -> None:
        if self.schedule == "inverse" and not self.horizon:
            raise BadInput("--schedule inverse is LR·a/(a + t); give a as --horizon.")
