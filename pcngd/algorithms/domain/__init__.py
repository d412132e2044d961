"""Algorithms for data split over domains. Each is an objective; R_e is the mean loss on training domain e."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pcngd.algorithms import Algorithm
from pcngd.config.options import Options, option

if TYPE_CHECKING:
    from torch import Tensor

    from pcngd.gradients.gradient import Loss


class DomainOptions(Options):
    whole_set: bool = option(False, "take all training examples at every step")


@dataclass(frozen=True)
class DomainRun:
    """What an objective may know of its run. Under torchrun, each process gets the outputs for the whole batch."""

    logits: Callable[[Tensor], Tensor]
    logits_and_features: Callable[[Tensor], tuple[Tensor, Tensor]]  # the features are the last linear layer's inputs
    loss: Loss
    counts: Tensor  # each training domain's examples, as floats on the device
    feature_width: int
    budget: int
    seed: int
    takes_whole_set: bool


@dataclass(frozen=True)
class DomainBatch:
    """The training domains' examples, one domain after the other."""

    inputs: Tensor
    targets: Tensor
    sizes: tuple[int, ...]

    def means(self, values: Tensor) -> Tensor:
        """From a value for each example to one for each domain."""
        import torch

        return torch.stack([part.mean() for part in values.split(self.sizes)])


class Objective(Algorithm):
    """ERM: the mean of R_e. The modules that a subclass keeps in attributes are trained with the network."""

    kind, family = "domains", DomainOptions
    run: DomainRun
    fewest_examples = 1  # of each domain in a batch
    fewest_in_whole_set = 1  # the same, under --whole-set
    adapts_features = False  # it needs a trained layer before the last linear one
    with_one_domain: str | None = None  # what becomes of it, for a notice

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        return self.risks(batch).mean()

    def risks(self, batch: DomainBatch) -> Tensor:
        return batch.means(self.run.loss(self.run.logits(batch.inputs), batch.targets))

    def scale(self, step: int) -> float:
        """What multiplies the whole objective, weight decay included."""
        return 1.0

    def restarts_optimiser(self, step: int) -> bool:
        return False
