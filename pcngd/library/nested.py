"""Inputs, targets and outputs may be tensors, or dicts, dataclasses, tuples and lists that hold them."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor


def map_leaves(is_leaf: Callable[[Any], bool], change: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `change` to each leaf of `first`, together with those at the same place in `others`."""

    def mapped(*values: Any) -> Any:
        return map_leaves(is_leaf, change, *values)

    if is_leaf(first):
        return change(first, *others)
    if is_dataclass(first) and not isinstance(first, type):
        rebuilt = copy(first)
        for field in fields(first):
            value = mapped(*(getattr(whole, field.name) for whole in (first, *others)))
            # A Hugging Face output is a mapping too, and its own setattr keeps the two sides alike.
            (setattr if isinstance(first, Mapping) else object.__setattr__)(rebuilt, field.name, value)
        return rebuilt
    if isinstance(first, Mapping):
        entries = copy(first) if isinstance(first, MutableMapping) else {}
        for key, value in first.items():
            entries[key] = mapped(value, *(other[key] for other in others))
        return entries
    if isinstance(first, tuple | list):
        parts = [mapped(*values) for values in zip(first, *others, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return first


def map_tensors(change: Callable[..., Any], first: Any, *others: Any) -> Any:
    return map_leaves(lambda value: isinstance(value, Tensor), change, first, *others)


def take_rows(value: Any, rows: Tensor, examples: int) -> Any:
    """Cuts tensors, arrays, and lists with one entry for each example."""
    cut = []

    def has_rows(part: Any) -> bool:
        return isinstance(part, Tensor | np.ndarray) or (isinstance(part, list) and len(part) == examples)

    def take(part: Any) -> Any:
        cut.append(part)
        if isinstance(part, list):
            return [part[row] for row in rows.tolist()]
        if part.ndim == 0 or len(part) != examples:
            raise ValueError(
                f"chunk_size cuts tensors along their first dimension, and one has shape {tuple(part.shape)} in a "
                f"batch of {examples}; put the examples first, and keep shared tensors in the model"
            )
        return part[rows.to(part.device) if isinstance(part, Tensor) else rows.numpy()]

    taken = map_leaves(has_rows, take, value)
    if not cut and value is not None:
        raise ValueError(f"chunk_size finds nothing to cut in a {type(value).__name__}; pass tensors")
    return taken
