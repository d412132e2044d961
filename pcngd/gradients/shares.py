"""One parameter's share of every group's gradient, held in whichever form is cheapest."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

# A sum of this many squares keeps about six digits in fp32.
SHORT_SUM = 2**17


class Share(Protocol):
    squared_norms: Tensor  # by group, in fp64
    # By group: the size of the terms behind `squared_norms`, where these may have cancelled.
    gram_mass: Tensor | None

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σ_l weights[l]·g_l, shaped like the parameter."""

    def stacked(self) -> Tensor:
        """Every g_l, along a new first dimension."""


class Formed:
    """The groups' gradients themselves."""

    gram_mass: Tensor | None = None

    def __init__(self, gradients: Tensor) -> None:
        self.gradients = gradients
        self.squared_norms = squared_norms(gradients)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        rows = self.gradients.reshape(len(weights), -1)
        return (weights.to(rows.dtype) @ rows).view(self.gradients.shape[1:])

    def stacked(self) -> Tensor:
        return self.gradients


def squared_norms(stack: Tensor) -> Tensor:
    """The squared norm of each `stack[i]`, in fp64."""
    if stack.ndim > 2:
        # Short sums in the tensor's own precision are fast; a single long one would lose digits.
        stack = torch.linalg.vector_norm(widen(stack), dim=tuple(range(2, stack.ndim)))
    wide = stack.reshape(len(stack), -1).double()
    return torch.linalg.vecdot(wide, wide)


def total_squared_norm(gradient: Iterable[Tensor]) -> Tensor:
    parts = [squared_norms(part).sqrt() if part.numel() > SHORT_SUM else part for part in gradient]
    norms = torch.stack(torch._foreach_norm(parts)).double()
    return norms @ norms


def widen(tensor: Tensor) -> Tensor:
    """At least fp32: sums of half-precision products lose too much."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


@contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """No graph and no autocast, for arithmetic on gradients."""
    with torch.no_grad(), torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False):
        yield
