"""From the groups' gradients g_l to the weights w_l of the direction Σ_l w_l·g_l."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from pcngd.gradients.gradient import Gradient
from pcngd.gradients.matrix import GradientMatrix

SMALLEST_NORM = 1e-12
# All groups' gradients are held at once if they have at most this many numbers (512 MiB in fp32).
MAX_NUMBERS = 2**27


class GroupGradients(Protocol):
    @property
    def norms(self) -> Tensor: ...

    def gram(self) -> Tensor: ...

    def weighted_sum(self, weights: Tensor) -> Gradient: ...


class GroupStatistics:
    """What a weighting sees: the groups that are present, in rising order of their numbers."""

    def __init__(self, numbers: Tensor, sizes: Tensor, norms: Tensor, gram: Callable[[], Tensor]) -> None:
        self.numbers, self.sizes = numbers, sizes
        self.norms = norms  # of the summed gradients g_l
        self._gram = gram

    @cached_property
    def gram(self) -> Tensor:
        """The inner products of every two g_l. They cost about a backward pass, so they wait until they are read."""
        return self._gram()


Weighting = Callable[[GroupStatistics], Any]
# For groups that come a few at a time: from their norms, and their places among all groups, to their weights.
Weigh = Callable[[Tensor, slice], Tensor]


def unit_length(norms: Tensor, places: slice | None = None) -> Tensor:
    """The weights that normalise. A zero gradient adds nothing, and a tiny one stays finite."""
    return norms.clamp(min=SMALLEST_NORM).reciprocal()


def weights_from(
    weighting: Weighting, gradients: GroupGradients, numbers: Tensor, sizes: Tensor, dtype: torch.dtype, scale: Any = 1
) -> Tensor:
    """One for each of `gradients`' groups, whose `numbers` and `sizes` these are. `scale` multiplied the losses.

    With `sizes` on the host, the host does not wait for the device.
    """
    present = sizes.nonzero().flatten().to(numbers.device, non_blocking=True)
    places, dtype = present[numbers[present].argsort()], torch.promote_types(dtype, torch.float32)
    statistics = GroupStatistics(
        numbers[places],
        sizes.to(numbers.device, non_blocking=True)[places],
        (gradients.norms[places] / scale).to(dtype),
        lambda: (gradients.gram()[places][:, places] / scale / scale).to(dtype),
    )
    chosen = torch.as_tensor(weighting(statistics), dtype=torch.float64, device=places.device).detach()
    if chosen.shape != places.shape:
        raise ValueError(
            f"weights must return one value for each of the {len(places)} groups that are present, "
            f"not shape {tuple(chosen.shape)}; to weigh by group number, index with groups.numbers"
        )
    # A zero gradient adds nothing, even where its weight is infinite.
    weights = torch.zeros_like(gradients.norms).index_copy_(0, places, chosen)
    return weights.masked_fill_(gradients.norms == 0, 0)


class Swept:
    """Group gradients that are too many to hold: one sweep over the batch gives the norms, and another the sum."""

    def __init__(
        self,
        sweep: Callable[[Weigh], tuple[Gradient, Tensor]],
        matrix: Callable[[], GradientMatrix],
        device: torch.device,
    ) -> None:
        self.sweep, self.matrix, self.device = sweep, matrix, device

    @cached_property
    def norms(self) -> Tensor:
        with same_draws_afterwards(self.device):
            return self.sweep(lambda norms, places: torch.zeros_like(norms))[1]

    def gram(self) -> Tensor:
        with same_draws_afterwards(self.device):
            return self.matrix().gram()

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return self.sweep(lambda norms, places: weights[places])[0]


def same_draws_afterwards(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
