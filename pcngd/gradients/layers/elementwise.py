"""Operations on single entries. An input that is broadcast over the batch is shared by its examples.

That one rule covers biases, layer scales, position tables, class tokens and hand-written norms.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.groups import Groups
from pcngd.gradients.operation import Axis, Flow, Operation, Rule, axis_of
from pcngd.gradients.terms import PerExample

# From the output's gradient and the saved tensors to an input's gradient, before it is summed to the input's shape.
Derivative = Callable[[Tensor, Any], Tensor]


def per_example(gradient: Tensor, axis: Axis, shape: Sequence[int], groups: Groups) -> PerExample:
    """Sums `gradient` to `shape`, as autograd does after broadcasting, but keeps the examples apart."""
    rows = axis.by_example(gradient, len(groups.ids))
    kept = [1] * (gradient.ndim - len(shape)) + list(shape)
    kept = [1, *kept[: axis.dim], *kept[axis.dim + 1 :]]
    summed = [dim for dim, size in enumerate(kept, start=1) if size < rows.shape[dim]]
    dtype = torch.promote_types(rows.dtype, torch.float32)
    rows = rows.sum(summed, dtype=dtype) if summed else rows.to(dtype)
    return PerExample(rows.reshape(len(rows), -1), shape, groups)


def broadcast(op: Operation, index: int, derivative: Derivative | None) -> Flow:
    shape = op.input_shape(index)
    if shape == op.shape:
        return op.stride
    stride = op.along(index, op.axis.dim - len(op.shape) + len(shape))
    if stride is not None or derivative is None or op.is_complex():
        return stride
    axis = op.axis
    return op.shared(index, lambda grad, saved, groups: per_example(derivative(grad, saved), axis, shape, groups))


def elementwise(*derivatives: Derivative | None) -> Rule:
    """`derivatives` has one for each input that may be shared."""
    return lambda op, index: broadcast(op, index, derivatives[index] if index < len(derivatives) else None)


def repeat(op: Operation, index: int) -> Flow:
    """Repeating (a, b) is expanding (1, a, 1, b)."""
    shape = op.input_shape(0)
    times = op.argument("repeats")
    padded = [1] * (len(times) - len(shape)) + shape
    expanded = [size for pair in zip(times, padded, strict=True) for size in pair]
    axis = axis_of(expanded, op.stride, op.examples)
    if axis is None:
        return None
    if axis.dim % 2:
        return Axis(axis.dim // 2, axis.run).stride(padded)

    def term(grad: Tensor, saved: Any, groups: Groups) -> PerExample:
        sums = per_example(grad.reshape(expanded), axis, [size for length in padded for size in (1, length)], groups)
        return PerExample(sums.rows, shape, groups)

    return op.shared(0, term)


def scaled(grad: Tensor, factor: Any) -> Tensor:
    return grad if factor == 1 else grad * factor


def _same(grad: Tensor, saved: Any) -> Tensor:
    return grad


def _times(name: str, grad: Tensor, saved: Any) -> Tensor:
    return grad * saved[name]


def _divide(op: Operation, index: int) -> Flow:
    if getattr(op.node, "_saved_rounding_mode", None) is not None:
        return broadcast(op, index, None)
    if index == 0:
        return broadcast(op, 0, lambda grad, saved: grad / saved["other"])
    return broadcast(op, 1, lambda grad, saved: -grad * (saved["self"] / saved["other"] / saved["other"]))


def _exponent(grad: Tensor, saved: Any) -> Tensor:
    base = saved["self"]
    exponent = saved["exponent"]
    return grad * (saved["result"] * base.log()).masked_fill_((base == 0) & (exponent >= 0), 0)


_NAMES = """
    Abs Acos Asin Atan Atan2 BinaryCrossEntropy BinaryCrossEntropyWithLogits Ceil Celu Clamp ClampMax ClampMin Complex
    Cos Cosh Elu Erf Erfc Exp Exp2 Expm1 Floor Gelu Hardshrink Hardsigmoid Hardswish Hardtanh HuberLoss LeakyRelu Lerp
    Lgamma Log Log10 Log1P Log2 LogSigmoid Logaddexp Logit Maximum Minimum Mish MseLoss NanToNum
    NativeDropout Neg Polar Reciprocal Relu Round RreluWithNoise Rsqrt Rsub Sgn Sigmoid Sign Silu Sin Sinh SmoothL1Loss
    SoftMarginLoss Softplus Softshrink Sqrt Tan Tanh Threshold Tril Triu Xlogy
"""
# With one input, these keep its shape. `masked_fill` does not: its mask can broadcast the input.
WITHOUT_WEIGHTS = set(_NAMES.split())
# These need their rule only where an input is broadcast.
MAY_BROADCAST = {"Add", "Sub", "Mul", "Div", "Addcmul", "MaskedFill", *WITHOUT_WEIGHTS}

RULES: dict[str, Rule] = {
    **dict.fromkeys(WITHOUT_WEIGHTS, elementwise()),
    "Expand": elementwise(_same),
    "Repeat": repeat,
    "Add": elementwise(_same, lambda grad, saved: scaled(grad, saved["alpha"])),
    "Sub": elementwise(_same, lambda grad, saved: scaled(grad, -saved["alpha"])),
    "Mul": elementwise(partial(_times, "other"), partial(_times, "self")),
    "Div": _divide,
    "Pow": elementwise(None, _exponent),
    "Addcmul": elementwise(
        _same,
        lambda grad, saved: scaled(grad * saved["tensor2"], saved["value"]),
        lambda grad, saved: scaled(grad * saved["tensor1"], saved["value"]),
    ),
    "Where": elementwise(
        lambda grad, saved: torch.where(saved["condition"], grad, 0),
        lambda grad, saved: torch.where(saved["condition"], 0, grad),
    ),
    "MaskedFill": elementwise(
        lambda grad, saved: grad.masked_fill(saved["mask"], 0),
        lambda grad, saved: torch.where(saved["mask"], grad, 0),
    ),
    "PreluKernel": elementwise(None, lambda grad, saved: grad * saved["self"].clamp(max=0)),
}
