"""Normalisation layers. Their weights are few, so each example's gradient is materialised."""

from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.elementwise import broadcast, per_example
from pcngd.gradients.operation import Flow, Mixes, Operation, Rule
from pcngd.gradients.precision import upcast
from pcngd.gradients.terms import Term

BATCH_NORMS = {"NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"}


def channel_sums(maps: Tensor) -> Tensor:
    """From (image, channel, …) to (image, channel)."""
    dtype = torch.promote_types(maps.dtype, torch.float32)
    return maps.sum(tuple(range(2, maps.ndim)), dtype=dtype) if maps.ndim > 2 else maps.to(dtype)


def channel_bias(op: Operation, index: int) -> Flow:
    axis, channels = op.axis, op.shape[1:2]
    return op.shared(index, lambda grad, saved, groups: per_example(_summed_once(grad, saved), axis, channels, groups))


def _summed_once(grad: Tensor, saved: Any) -> Tensor:
    """The weight and the bias both need it."""
    if channel_sums not in saved:
        saved[channel_sums] = channel_sums(grad)
    sums: Tensor = saved[channel_sums]
    return sums


def layer_norm(op: Operation, index: int) -> Flow:
    if op.axis.dim >= len(op.shape) - len(op.argument("normalized_shape")):
        return Mixes()
    return broadcast(op, index, _layer_norm_weight if index == 1 else lambda grad, saved: grad)


def _layer_norm_weight(grad: Tensor, saved: Any) -> Tensor:
    if not hasattr(type(saved.node), "_saved_result2"):  # RMSNorm; asking the node itself would unpack the tensor
        return (upcast(saved["input"]) * saved["result1"]).mul_(grad)
    return (upcast(saved["input"]) - saved["result1"]).mul_(saved["result2"]).mul_(grad)


def group_norm(op: Operation, index: int) -> Flow:
    if op.axis.dim != 0:
        return None
    if index != 1:
        return op.stride if index == 0 else channel_bias(op, index)
    axis, channels = op.axis, op.shape[1:2]

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        # Σ δ·(x − μ)/σ, without a pass over the map to normalise it again.
        mean, inverse_deviation = (saved[name].view(len(grad), -1, 1) for name in ("result1", "result2"))
        by_group = (len(grad), mean.shape[1], -1)
        products = channel_sums(upcast(grad) * saved["input"]).view(by_group)
        centred = torch.addcmul(products, mean, _summed_once(grad, saved).view(by_group), value=-1)
        return per_example(centred.mul_(inverse_deviation).flatten(1), axis, channels, groups)

    return op.shared(1, term)


def batch_norm(op: Operation, index: int) -> Flow:
    if op.axis.dim == 1:  # InstanceNorm gives each example channels of its own
        return op.stride if index == 0 else op.axis.run
    if index == 0:
        return Mixes() if op.argument("training") else op.stride
    if op.axis.dim != 0:
        return None
    if index == 2:
        return channel_bias(op, index)
    axis, channels = op.axis, op.shape[1:2]

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        mean, inverse_deviation = _statistics(saved)
        centred = upcast(saved["input"]) - _by_channel(mean, grad)
        return per_example(channel_sums(centred.mul_(grad)) * inverse_deviation, axis, channels, groups)

    return op.shared(1, term)


def with_statistics_held(grad: Tensor, saved: Any) -> Tensor:
    """The gradient of BatchNorm's input, were the batch's mean and variance constants."""
    scale = _statistics(saved)[1] if saved["weight"] is None else _statistics(saved)[1] * saved["weight"]
    return grad * _by_channel(scale, grad).to(grad.dtype)


def _statistics(saved: Any) -> tuple[Tensor, Tensor]:
    """The mean, and one over the standard deviation."""
    if saved["training"]:
        return saved["result1"], saved["result2"]
    eps = saved["eps" if hasattr(type(saved.node), "_saved_eps") else "epsilon"]
    return saved["running_mean"], (upcast(saved["running_var"]) + eps).rsqrt()


def _by_channel(values: Tensor, maps: Tensor) -> Tensor:
    return values.view(-1, *[1] * (maps.ndim - 2))


RULES: dict[str, Rule] = {
    "NativeLayerNorm": layer_norm,
    "FusedRmsNorm": layer_norm,
    "NativeGroupNorm": group_norm,
    **dict.fromkeys(BATCH_NORMS, batch_norm),
}
