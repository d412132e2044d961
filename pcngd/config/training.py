"""The options of a step that every algorithm shares. With the defaults, a step is exactly its formula."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pcngd.config.checks import below_one, integer, not_negative, one_of, positive
from pcngd.config.entries import Entry
from pcngd.config.options import NETWORK, Only, Options, option
from pcngd.errors import BadInput

Schedule = TypeVar("Schedule", bound=Callable[..., float])


def open_ended(schedule: Schedule) -> Schedule:
    """Declares that a schedule does not depend on the horizon, so that a larger budget continues its runs."""
    vars(schedule)["is_open_ended"] = True
    return schedule


def is_open_ended(schedule: Entry) -> bool:
    return getattr(schedule.definition, "is_open_ended", False)


def learning_rate(value: Any, name: str) -> float:
    if str(value).lower().startswith("auto"):
        raise BadInput("LR=auto searches over several runs; give it to ./PythonRunManager.sh, or give a number here.")
    return float(positive(value, name))


class TrainingOptions(Options):
    LR: float = option(0.1, "the learning rate", learning_rate, named_in=None)
    BS: int = option(64, "the batch size, over all classes together", integer(1), named_in=None)
    epochs: int = option(
        10, "the budget in epochs; under GD and PCNGD, an epoch is one step", integer(0), named_in=None
    )
    steps: int | None = option(None, "the budget in steps, in place of --epochs", integer(0), named_in=None)
    loss: str = option(
        "cross-entropy",
        "the training loss: cross-entropy, inverse-frequency, effective-number[:BETA], focal[:GAMMA], "
        "balanced-softmax, logit-adjustment[:STRENGTH], ldam[:MARGIN] or a name of your own in LOSSES",
    )
    optimizer: str = option(
        "sgd", "the optimiser that applies the rule's direction: sgd, adam, adamw or a name of your own in OPTIMIZERS"
    )
    momentum: float = option(
        0.0,
        "the momentum of the SGD optimiser",
        below_one,
        only=Only("an optimiser with a momentum, such as --optimizer sgd", lambda run: run["takes_momentum"]),
    )
    weight_decay: float = option(
        0.0, "the weight decay, which is added to the direction after normalising; adamw decouples it", not_negative
    )
    schedule: str = option(
        "constant",
        "the learning rate's schedule: constant, cosine, step, inverse, decades or a name of your own in SCHEDULES",
    )
    horizon: int | None = option(
        None,
        "the number of steps that a schedule spans; by default, the whole budget",
        integer(1),
        only=Only("a --schedule that spans a horizon, or --reweight-from", lambda run: run["spans_horizon"]),
    )
    augment: str = option(
        "none",
        "the augmentation of training images: crop, flip or crop+flip; given alone, it means both",
        one_of(["none", "crop", "flip", "crop+flip"]),
        alone="crop+flip",
    )
    reweight_from: float | None = option(
        None,
        "deferred re-weighting: apply class weights from this share of the horizon on; given alone, from 0.8",
        below_one,
        alone=0.8,
    )
    engine: str = option(
        "auto",
        "how the classes' gradients are computed: auto takes the fastest way, and loop a backward pass for each class",
        one_of(["auto", "loop"]),
        named_in=NETWORK,
    )
    batch_norm: str = option(
        "exact",
        "how the classes' gradient norms are computed under BatchNorm: exact, or approximate in two passes",
        one_of(["exact", "approximate"]),
        named_in=NETWORK,
        only=Only("rules that weigh each class by its norm", lambda run: run["can_approximate"]),
    )

    # What the names above stand for, once they have been looked up in CodeBlocks.py's tables.
    loss_entry: Entry
    optimizer_entry: Entry
    schedule_entry: Entry
    weights_entry: Entry | None = None  # the loss whose class weights apply

    def spans_horizon(self) -> bool:
        """Whether another horizon would give other steps."""
        return not is_open_ended(self.schedule_entry) or self.reweight_from is not None

    def check(self, others: Mapping[str, Any]) -> None:
        if self.schedule == "inverse" and not self.horizon:
            raise BadInput("--schedule inverse is LR·a/(a + t); give a as --horizon.")
