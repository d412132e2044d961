"""The precision in which gradients are added up."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

# A CPU adds squares one after another, which keeps six digits of fp32 up to about this many.
SHORT_SUM = 2**14
TF32_EPS = 2**-10


def upcast(tensor: Tensor) -> Tensor:
    """At least fp32: sums of half-precision products lose too much."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def squared_norms(stack: Tensor) -> Tensor:
    """The squared norm of each `stack[i]`."""
    if stack.ndim == 1:
        return stack.square()
    if stack.is_cpu and stack.numel() > SHORT_SUM * stack.shape[0]:
        if stack.ndim == 2:
            return stack.square().sum(1)
        return torch.linalg.vector_norm(stack, dim=tuple(range(2, stack.ndim))).square_().sum(1)
    return torch.linalg.vector_norm(stack, dim=tuple(range(1, stack.ndim))).square_()


def inner_products(stack: Tensor) -> Tensor:
    """Of every two `stack[i]`."""
    rows = stack.reshape(stack.shape[0], -1)
    return rows @ rows.T


def product_rounding(operand: Tensor) -> float:
    """The largest relative error of a term in a matrix product, one of whose operands has been scaled."""
    if operand.itemsize == 2:  # the scaling alone rounds
        return torch.finfo(operand.dtype).eps / 2
    if operand.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return 1.5 * TF32_EPS
    return 1.5 * torch.finfo(operand.dtype).eps


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """The relative error of a network's arithmetic. By default, cuDNN does fp32 in TF32."""
    return TF32_EPS if dtype == torch.float32 and device.type == "cuda" else torch.finfo(dtype).eps


@contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """No graph and no autocast, for arithmetic on gradients."""
    device = "cpu" if like.is_meta else like.device.type
    with torch.no_grad(), torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        yield
