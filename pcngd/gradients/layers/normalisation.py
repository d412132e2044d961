"""Normalisation layers. Their weights are few, so each example's gradient is materialised."""

from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.costs import costs_for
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
    axis = op.axis
    channels = op.shape[1:2]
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
    # Half precision stays as it is until the sum: an fp32 copy would double the memory traffic.
    normalised = torch.empty_like(grad)
    if not hasattr(type(saved.node), "_saved_result2"):  # RMSNorm; asking the node itself would unpack the tensor
        return torch.mul(saved["input"], saved["result1"], out=normalised).mul_(grad)
    mean = upcast(saved["result1"])
    inverse_deviation = saved["result2"]
    if costs_for(grad).is_gpu:  # one pass less, which a CPU would not vectorise
        return torch.addcmul(-mean * inverse_deviation, saved["input"], inverse_deviation, out=normalised).mul_(grad)
    return torch.sub(saved["input"], mean, out=normalised).mul_(inverse_deviation).mul_(grad)


def group_norm(op: Operation, index: int) -> Flow:
    if op.axis.dim != 0:
        return None
    if index != 1:
        return op.stride if index == 0 else channel_bias(op, index)
    axis = op.axis
    channels = op.shape[1:2]

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        by_image = _group_norm_by_kernel if saved["input"].is_contiguous() else _group_norm_by_formula
        return per_example(by_image(grad, saved), axis, channels, groups)

    return op.shared(1, term)


def _group_norm_by_kernel(grad: Tensor, saved: Any) -> Tensor:
    """The batch as one image with all the images' channels, whose weight's gradient is then each image's."""
    images, channels = grad.shape[:2]
    _, of_weight, of_bias = torch.ops.aten.native_group_norm_backward(
        grad.contiguous().view(1, images * channels, -1),
        saved["input"].view(1, images * channels, -1),
        saved["result1"].reshape(1, -1),
        saved["result2"].reshape(1, -1),
        saved["weight"].repeat(images),
        1,
        images * channels,
        grad.shape[2:].numel(),
        saved["result1"].numel(),
        (False, True, True),
    )
    saved[channel_sums] = of_bias.view(images, channels)
    by_image: Tensor = of_weight.view(images, channels)
    return by_image


def _group_norm_by_formula(grad: Tensor, saved: Any) -> Tensor:
    """Σ δ·(x − μ)/σ, without a pass over the map to normalise it again."""
    images = grad.shape[0]
    mean = saved["result1"].view(images, -1, 1)
    inverse_deviation = saved["result2"].view(images, -1, 1)
    by_group = (images, mean.shape[1], -1)
    products = channel_sums(costs_for(grad).operand(grad) * saved["input"]).view(by_group)
    centred = torch.addcmul(products, mean, _summed_once(grad, saved).view(by_group), value=-1)
    return centred.mul_(inverse_deviation).flatten(1)


def batch_norm(op: Operation, index: int) -> Flow:
    if op.axis.dim == 1:  # InstanceNorm gives each example channels of its own
        return op.stride if index == 0 else op.axis.run
    if index == 0:
        return Mixes() if op.argument("training") else op.stride
    if op.axis.dim != 0:
        return None
    if index == 2:
        return channel_bias(op, index)
    axis = op.axis
    channels = op.shape[1:2]

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        mean, inverse_deviation = _statistics(saved)
        centred = torch.sub(saved["input"], _by_channel(mean, grad), out=torch.empty_like(grad))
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
