"""Inputs, targets and outputs may be tensors, or dicts, tuples and lists that hold them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `change` to each tensor of `first`, together with those at the same place in `others`."""
    if isinstance(first, Tensor):
        return change(first, *others)
    if isinstance(first, Mapping):
        return {key: map_tensors(change, value, *(other[key] for other in others)) for key, value in first.items()}
    if isinstance(first, tuple | list):
        parts = [map_tensors(change, *values) for values in zip(first, *others, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return first


def take_rows(value: Any, rows: Tensor, examples: int) -> Any:
    def take(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0 or len(tensor) != examples:
            raise ValueError(
                f"chunk_size cuts tensors along their first dimension, and one has shape {tuple(tensor.shape)} in a "
                f"batch of {examples}; put the examples first, and keep shared tensors in the model"
            )
        return tensor[rows.to(tensor.device)]

    found: list[Tensor] = []
    map_tensors(found.append, value)
    if not found and value is not None:
        raise ValueError(f"chunk_size cannot cut a {type(value).__name__} without tensors; pass tensors")
    return map_tensors(take, value)
