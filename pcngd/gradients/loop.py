"""The plain way to a group's gradient: a backward pass of its own. It is exact for any model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.gradients.shares import total_squared_norm, widen

Loss = Callable[[Any, Any], Tensor]
# From the norms of some groups' gradients to their weights, element by element.
Weigh = Callable[[Tensor], Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(widen(logits), targets, reduction="none")


class Gradient(dict[Tensor, Tensor]):
    """A gradient, by parameter. A parameter that the loss does not reach is left out."""

    def add(self, other: "Gradient", weight: Tensor | None = None) -> None:
        for parameter, part in other.items():
            if parameter not in self:
                # A copy: autograd may hand out one tensor for two parameters, or an expanded one.
                self[parameter] = part.clone() if weight is None else part * weight
            elif weight is None:
                self[parameter].add_(part)
            else:
                self[parameter].addcmul_(part, weight)

    @torch.no_grad()
    def add_to_grad(self) -> None:
        """As `loss.backward()` would. The parameters may take over this gradient's tensors."""
        for parameter, part in self.items():
            if parameter.grad is None:
                same_layout = part.stride() == parameter.stride() and part.dtype == parameter.dtype
                parameter.grad = part if same_layout else torch.empty_like(parameter).copy_(part)
            elif parameter.grad.is_sparse:
                parameter.grad = (part + parameter.grad).to(parameter.dtype)
            else:
                parameter.grad.add_(part)

    def squared_norm(self) -> Tensor:
        return total_squared_norm(self.values())

    def flat(self, parameters: Iterable[Tensor]) -> Tensor:
        return torch.cat([(self[p] if p in self else widen(torch.zeros_like(p))).reshape(-1) for p in parameters])

    @classmethod
    def from_flat(cls, vector: Tensor, parameters: Sequence[Tensor]) -> "Gradient":
        parts = vector.split([parameter.numel() for parameter in parameters])
        return cls((parameter, part.view(parameter.shape)) for parameter, part in zip(parameters, parts, strict=True))


def gradient_of(losses: Tensor, parameters: Sequence[Tensor], weights: Tensor, keep_graph: bool = False) -> Gradient:
    """The gradient of Σ_i weights[i]·losses[i]."""
    parts = torch.autograd.grad(losses, parameters, weights.to(losses.dtype), keep_graph, allow_unused=True)
    return Gradient((p, widen(part.to_dense())) for p, part in zip(parameters, parts, strict=True) if part is not None)
