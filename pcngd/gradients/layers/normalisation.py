"""Normalisation layers. Their weights are few, so each example's gradient is formed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional as F

from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.call import Call, TokenCall
from pcngd.gradients.shares import Formed, Share


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Call | None:
    return None if weight is None else GroupNormCall(input, weight, bias, num_groups, eps)


@dataclass(eq=False)
class GroupNormCall(Call):
    channel_groups: int
    eps: float
    statistics: tuple[Tensor, Tensor] | None = field(default=None, init=False)  # means, and 1/σ

    def look_at(self, node: Node) -> None:
        # Under activation checkpointing, unpacking a saved tensor would recompute its segment.
        saved = getattr(node, "_raw_saved_result1", None)
        if saved is not None and saved.unpack_hook is None and self.input.element_size() >= 4:
            self.statistics = getattr(node, "_saved_result1"), getattr(node, "_saved_result2")  # noqa: B009

    def weight_share(self, delta: Tensor, groups: Groups, must_form: bool) -> Share:
        inputs, examples = self.input.to(delta.dtype), len(delta)
        if self.statistics is None:
            normalised = torch.group_norm(inputs, self.channel_groups, None, None, self.eps)
            return Formed(groups.add_up(self.bias_rows(normalised * delta, examples)))
        # Σ δ·(x − μ)/σ, without a pass over the map to normalise it again.
        mean, inverse_deviation = (values.view(examples, -1, 1) for values in self.statistics)
        products, sums = (
            self.bias_rows(terms, examples).reshape(examples, self.channel_groups, -1)
            for terms in (delta * inputs, delta)
        )
        return Formed(groups.add_up(((products - mean * sums) * inverse_deviation).flatten(1)))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Call | None:
    return None if weight is None else LayerNormCall(input, weight, bias, eps)


@dataclass(eq=False)
class LayerNormCall(TokenCall):
    eps: float

    def tokens(self) -> int:
        return self.input.numel() // self.weight.numel()

    def weight_share(self, delta: Tensor, groups: Groups, must_form: bool) -> Share:
        terms = F.layer_norm(self.input.to(delta.dtype), self.weight.shape, eps=self.eps) * delta
        return Formed(groups.add_up(terms.reshape(len(groups.ids), -1, *self.weight.shape).sum(1)))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    if training or weight is None or running_mean is None or running_var is None:
        return None
    return FixedBatchNormCall(input, weight, bias, running_mean, running_var, eps)


@dataclass(eq=False)
class FixedBatchNormCall(Call):
    """BatchNorm in evaluation mode."""

    mean: Tensor
    variance: Tensor
    eps: float

    def weight_share(self, delta: Tensor, groups: Groups, must_form: bool) -> Share:
        inputs, mean, variance = (values.to(delta.dtype) for values in (self.input, self.mean, self.variance))
        terms = F.batch_norm(inputs, mean, variance, eps=self.eps).mul_(delta)
        return Formed(groups.add_up(self.bias_rows(terms, len(delta))))
