"""Operations that move, cut or reduce dimensions. They keep the examples apart if they spare the batch's."""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.operation import Flow, Operation, Rule, signed

# The same entries in the same order. These need no rule.
RESHAPES = {"Alias", "Clone", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
TRANSPOSES = {"Permute", "T", "Transpose"}
# Their backward passes only move entries or add zeros, and so keep norms and inner products.
KEEP_NORMS = {*RESHAPES, *TRANSPOSES, "Select", "Slice"}


def permutation_of(node: Any, ndim: int) -> list[int]:
    """For one of `TRANSPOSES`."""
    dims = list(range(ndim))
    if hasattr(node, "_saved_dims"):
        return [signed(dim) % ndim for dim in node._saved_dims]
    if not hasattr(node, "_saved_dim0"):
        return dims[::-1]
    first = signed(node._saved_dim0)
    second = signed(node._saved_dim1)
    dims[first] = second
    dims[second] = first
    return dims


def transpose(op: Operation, index: int) -> Flow:
    return op.along(0, permutation_of(op.node, len(op.shape))[op.axis.dim])


def acting_on(dims: Callable[[Operation], Iterable[int]]) -> Rule:
    """For an operation that treats all places along its other dimensions alike and apart."""
    return lambda op, index: None if op.axis.dim in dims(op) else op.along(index, op.axis.dim)


def along_argument(name: str) -> Rule:
    return acting_on(lambda op: op.dims(name, len(op.shape)))


def on_last(count: int) -> Rule:
    return acting_on(lambda op: range(len(op.shape) - count, len(op.shape)))


def cut_or_join(op: Operation, index: int) -> Flow:
    if op.input_shape(index) == op.shape:
        return op.stride
    return None if op.axis.dim in op.dims("dim", len(op.shape)) else op.along(index, op.axis.dim)


def constant_pad(op: Operation, index: int) -> Flow:
    from_last = len(op.shape) - 1 - op.axis.dim
    return None if any(op.argument("pad")[2 * from_last : 2 * from_last + 2]) else op.along(0, op.axis.dim)


def reduction(op: Operation, index: int) -> Flow:
    """Over named dimensions: one over all of them has no example left in its output, and never gets here."""
    ndim = len(op.input_shape(0))
    if ndim == len(op.shape):
        return op.along(0, op.axis.dim)
    reduced = op.dims("dim", ndim)
    return op.along(0, [dim for dim in range(ndim) if dim not in reduced][op.axis.dim])


def stack(op: Operation, index: int) -> Flow:
    (new,) = op.dims("dim", len(op.shape))
    return None if new == op.axis.dim else op.along(index, op.axis.dim - (new < op.axis.dim))


def batch_first(op: Operation, index: int) -> Flow:
    return op.along(index, 0) if op.axis.dim == 0 else None


def patches(op: Operation, index: int) -> Flow:
    has_batch = len(op.shape) + len(op.input_shape(0)) == 7
    return batch_first(op, index) if has_batch else None


def windows(op: Operation, index: int) -> Flow:
    cut = op.dims("dimension", len(op.shape) - 1)
    return None if op.axis.dim in (*cut, len(op.shape) - 1) else op.along(0, op.axis.dim)


def complex_view(op: Operation, index: int) -> Flow:
    stride, rest = divmod(op.stride * prod(op.input_shape(0)), prod(op.shape))
    return None if rest else stride


def indexing(op: Operation, index: int) -> Flow:
    """`x[:, order]`, or `x[torch.arange(B), last]`, where one of the indices counts up."""
    indices = op.argument("indices")
    indexed = [dim for dim, places in enumerate(indices) if places is not None]
    if any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in indexed):
        return None
    spared = [dim for dim in range(len(op.input_shape(0))) if dim not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0  # of the output's dimensions that they make
    end = first + len(op.shape) - len(spared)
    if not first <= op.axis.dim < end:
        return op.along(0, spared[op.axis.dim if op.axis.dim < first else op.axis.dim - (end - first)])
    counting = [op.shape[op.axis.dim], *[1] * (end - 1 - op.axis.dim)]  # the shape of an index along the examples
    candidates = [dim for dim in indexed if op.along(0, dim) and list(indices[dim].shape[-len(counting) :]) == counting]
    # Reading an index from a GPU makes the host wait, so one that `torch.arange` made is looked for first.
    for counts_up in (op.watch.counts_up, partial(_counts_up, counting)):
        for dim in candidates:
            if counts_up(indices[dim]):
                return op.along(0, dim)
    return None


def _counts_up(shape: list[int], indices: Tensor) -> bool:
    return not indices.is_meta and bool((indices.cpu() == torch.arange(shape[0], device="cpu").view(shape)).all())


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **dict.fromkeys(TRANSPOSES, transpose),
    **_each("ViewAsComplex ViewAsReal", complex_view),
    **_each("Cat Slice Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes", cut_or_join),
    **_each(
        "Cummax Cummin Cumprod Cumsum FftC2C FftC2R FftR2C Gather Glu Logcumsumexp LogSoftmax SafeSoftmax Scatter "
        "ScatterAdd Softmax Sort Topk",
        along_argument("dim"),
    ),
    **_each("Flip Roll", along_argument("dims")),
    **_each(
        "Amax Amin Kthvalue LinalgVectorNorm Logsumexp Max Mean Median Min Norm Prod Select Std StdMean Sum Unbind "
        "Var VarMean",
        reduction,
    ),
    **_each("ReflectionPad1D ReplicationPad1D UpsampleLinear1D UpsampleNearest1D", on_last(1)),
    **_each(
        "AdaptiveAvgPool2D AdaptiveMaxPool2D AvgPool2D MaxPool2DWithIndices ReflectionPad2D ReplicationPad2D "
        "UpsampleBicubic2D UpsampleBicubic2DAa UpsampleBilinear2D UpsampleBilinear2DAa UpsampleNearest2D "
        "ScaledDotProductCudnnAttention ScaledDotProductEfficientAttention ScaledDotProductFlashAttention "
        "ScaledDotProductFlashAttentionForCpu",
        on_last(2),
    ),
    **_each(
        "AdaptiveAvgPool3D AdaptiveMaxPool3D AvgPool3D MaxPool3DWithIndices PixelShuffle PixelUnshuffle "
        "ReflectionPad3D ReplicationPad3D UpsampleNearest3D UpsampleTrilinear3D",
        on_last(3),
    ),
    **_each("ChannelShuffle GridSampler2D MultiMarginLoss NllLoss NllLoss2D", batch_first),
    **_each("Col2Im Im2Col", patches),
    "ConstantPadNd": constant_pad,
    "Stack": stack,
    "Unfold": windows,
}
