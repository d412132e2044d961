"""One gradient of a whole model, and the plain way to it: a backward pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcngd.gradients.precision import SHORT_SUM, squared_norms, upcast
from pcngd.gradients.saturation import without_saturation

Loss = Callable[[Any, Any], Tensor]  # from the model's output and the targets to each example's loss


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each example's −log p_y, in at least fp32. `targets` are class numbers or probabilities.

    It is computed in fp64. So a well-fitted example's value and gradient are right to 1e-16, far below the floor
    on the norm, under any kind of differentiation.
    """
    losses = F.cross_entropy(logits.double(), targets, reduction="none")
    return losses.to(torch.promote_types(logits.dtype, torch.float32))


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

    def copy_of_tensors(self) -> "Gradient":
        """With tensors of its own, which autograd does not promise."""
        return Gradient((parameter, part.clone()) for parameter, part in self.items())

    def dense(self) -> "Gradient":
        return Gradient((parameter, part.to_dense()) for parameter, part in self.items())

    @torch.no_grad()
    def add_to_grad(self) -> None:
        """As `loss.backward()` would. The parameters may take over this gradient's tensors."""
        for parameter, part in self.items():
            if parameter.grad is None:
                if part.is_sparse:
                    parameter.grad = part.to(parameter.dtype)
                elif part.stride() == parameter.stride() and part.dtype == parameter.dtype:
                    parameter.grad = part
                else:
                    parameter.grad = torch.empty_like(parameter).copy_(part)
            elif parameter.grad.is_sparse:
                parameter.grad = (part.to(parameter.dtype) + parameter.grad).to(parameter.dtype)
            else:
                parameter.grad.add_(part)

    def norm(self) -> Tensor:
        """Over all parameters, in fp64."""
        parts = [
            squared_norms(part).sqrt() if part.is_cpu and part.numel() > 8 * SHORT_SUM else part
            for part in self.values()
        ]
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)), dtype=torch.float64)

    def flat(self, parameters: Iterable[Tensor]) -> Tensor:
        parts = (self[p].to_dense() if p in self else upcast(torch.zeros_like(p)) for p in parameters)
        return torch.cat([part.reshape(-1) for part in parts])

    @classmethod
    def from_flat(cls, vector: Tensor, parameters: Sequence[Tensor]) -> "Gradient":
        """The last dimension of `vector` runs over the parameters' entries. Any others stay in front."""
        parts = vector.split_with_sizes([parameter.numel() for parameter in parameters], dim=-1)
        in_front = vector.shape[:-1]
        pairs = zip(parameters, parts, strict=True)
        return cls((parameter, part.view(in_front + parameter.shape)) for parameter, part in pairs)

    @classmethod
    def from_autograd(cls, parameters: Sequence[Tensor], parts: Sequence[Tensor | None]) -> "Gradient":
        pairs = zip(parameters, parts, strict=True)
        return cls((parameter, upcast(part.to_dense())) for parameter, part in pairs if part is not None)


def weighted_loss(losses: Tensor, weights: Tensor) -> Tensor:
    """Σ_i weights[i]·losses[i]. Handing autograd the weights instead would import sympy, which takes half a second."""
    with torch.enable_grad():
        return (losses * weights.detach()).sum()


def gradient_of(losses: Tensor, parameters: Sequence[Tensor], weights: Tensor, keep_graph: bool = False) -> Gradient:
    """The gradient of Σ_i weights[i]·losses[i]."""
    with without_saturation(losses):
        parts = torch.autograd.grad(weighted_loss(losses, weights), parameters, None, keep_graph, allow_unused=True)
    return Gradient.from_autograd(parameters, parts)


def trainable(model: nn.Module) -> list[Tensor]:
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no trainable parameter; set requires_grad on at least one")
    if any(parameter.is_complex() for parameter in parameters):
        raise ValueError("complex parameters are not supported; store them as pairs of reals (torch.view_as_real)")
    return parameters


def checked_losses(losses: Tensor, examples: int) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != (examples,):
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(
            f"loss must return one value for each of the {examples} examples, not {found}; "
            "use reduction='none', and sum over any further dimensions"
        )
    if not losses.requires_grad:
        raise ValueError("the loss does not depend on any trainable parameter; is it detached, or in inference mode?")
    return losses
