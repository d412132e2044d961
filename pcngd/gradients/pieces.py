"""The parts of a step, and the sum that grows from them. `joint.py` decides in which order they are computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pcngd.gradients.engine import Pass
from pcngd.gradients.gradient import Gradient
from pcngd.gradients.weighting import GroupGradients, Weigh


class OneGradient:
    """The gradient of a single group, from ordinary backward passes."""

    def __init__(self, whole: Gradient) -> None:
        self.whole = whole
        self.norms = whole.norm()[None]

    def gram(self) -> Tensor:
        return self.norms.square()[None]

    def gradient(self, group: int) -> Gradient:
        return self.whole

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient((parameter, part * weights[0]) for parameter, part in self.whole.items())


@dataclass(frozen=True, eq=False)
class Piece:
    """A part of the step that this process computes at once."""

    places: Sequence[int]  # of its groups, in rising order
    compute: Callable[[], Pass | OneGradient]


class RunningSum:
    """Σ_l w_l·g_l and the norms ‖g_l‖, over the groups that have been added. Without `weigh`, only the norms."""

    def __init__(self, weigh: Weigh | None, count: int, device: torch.device) -> None:
        self.weigh = weigh
        self.total = Gradient()
        self.norms = torch.zeros(count, dtype=torch.float64, device=device)

    def add(self, gradients: GroupGradients, places: Sequence[int], members: Sequence[int]) -> None:
        """Adds the groups with the indices `members` among `gradients`. They have these `places` in the step."""
        in_step = as_index(places, self.norms.device)
        in_gradients = as_index(members, self.norms.device)
        norms = gradients.norms[in_gradients]
        self.norms[in_step] = norms
        if self.weigh is None:
            return
        weights = self.weigh(norms, in_step)
        if isinstance(gradients, OneGradient):
            self.total.add(gradients.whole, weights[0])  # without a scaled copy
            return
        all_weights = torch.zeros_like(gradients.norms)
        all_weights[in_gradients] = weights.to(all_weights.dtype)
        self.include(gradients.weighted_sum(all_weights).dense())

    def include(self, part: Gradient) -> None:
        if self.total:
            self.total.add(part)
        else:
            self.total = part


def as_index(rising: Sequence[int], device: torch.device) -> slice | Tensor:
    """A slice where one will do, since that needs no copy to the device."""
    if rising[-1] - rising[0] == len(rising) - 1:
        return slice(rising[0], rising[-1] + 1)
    return index_tensor(rising, device)


def index_tensor(numbers: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(numbers).to(device, non_blocking=True)
