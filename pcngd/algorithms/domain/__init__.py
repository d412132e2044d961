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
    whole_set: bool = option(False, "use all training examples at every step, in place of a batch")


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
    """Empirical risk minimisation (ERM): a step descends the mean of R_e, the mean loss on training domain e.

    Subclass it for an algorithm of your own, and put the class in `CodeBlocks.RULES`. Declare its options with
    `CodeBlocks.option`. What it keeps in its attributes is saved with each checkpoint, and modules among them are
    trained with the network. You can override:

    - `value(batch, step)`, which returns the number to descend. `batch` has the `inputs`, the `targets` and each
      domain's `sizes`, and `step` counts the completed steps. `self.risks(batch)` gives each R_e, and `self.run` has
      the network's `logits(inputs)`, its `logits_and_features(inputs)` and the `loss(logits, targets)`.
    - `start()`, to make its state, and `measures()`, to log some of it.
    - `scale(step)` and `restarts_optimiser(step)`, for a weight that jumps after a warm-up.

    Example:
        An algorithm that descends the worst domain's loss, tried on two domains of one example each:

        >>> import torch, types
        >>> class Worst(Objective):
        ...     def value(self, batch, step):
        ...         return self.risks(batch).max()
        >>> worst = Worst()
        >>> worst.run = types.SimpleNamespace(logits=lambda x: x, loss=lambda logits, y: (logits - y) ** 2)
        >>> worst.value(DomainBatch(torch.tensor([1.0, 3.0]), torch.zeros(2), sizes=(1, 1)), step=0)
        tensor(9.)
    """

    kind = "domains"
    family = DomainOptions
    run: DomainRun
    fewest_examples = 1  # of each domain in a batch
    fewest_in_whole_set = 1  # the same, under --whole-set
    adapts_features = False  # it needs a trained layer before the last linear one
    with_one_domain: str | None = None  # what becomes of it, for a notice

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        """The number that this step descends."""
        return self.risks(batch).mean()

    def risks(self, batch: DomainBatch) -> Tensor:
        """R_e, for each training domain."""
        logits = self.run.logits(batch.inputs)
        return batch.means(self.run.loss(logits, batch.targets))

    def scale(self, step: int) -> float:
        """What multiplies the whole objective, weight decay included."""
        return 1.0

    def restarts_optimiser(self, step: int) -> bool:
        """Whether the optimiser forgets its moments before this step."""
        return False
