"""Inputs, targets and outputs may be tensors, or dicts, dataclasses, tuples and lists that hold them."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor


def map_leaves(is_leaf: Callable[..., bool], change: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `change` to each leaf of `first`, together with those at the same place in `others`."""
    if is_leaf(first, *others):
        return change(first, *others)
    if isinstance(first, Mapping):  # a Hugging Face output is a dataclass too, and keeps its two sides alike
        entries = copy(first) if isinstance(first, MutableMapping) else {}
        for key, value in first.items():
            entries[key] = map_leaves(is_leaf, change, value, *(other[key] for other in others))
        return entries
    if is_dataclass(first) and not isinstance(first, type):
        rebuilt = copy(first)
        for field in fields(first):
            values = [getattr(whole, field.name) for whole in (first, *others)]
            object.__setattr__(rebuilt, field.name, map_leaves(is_leaf, change, *values))  # it may be frozen
        return rebuilt
    if isinstance(first, tuple | list):
        parts = [map_leaves(is_leaf, change, *values) for values in zip(first, *others, strict=True)]
        is_named_tuple = hasattr(first, "_fields")
        return type(first)(*parts) if is_named_tuple else type(first)(parts)
    return first


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda part: isinstance(part, Tensor), change, value)


def plain_parts(output: Any) -> Any:
    """Detached tensors, numbers and text. Any other object, such as a cache that holds a graph, becomes None."""

    def is_leaf(part: Any) -> bool:
        return not (is_dataclass(part) or isinstance(part, Mapping | tuple | list))

    def keep(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.detach()
        return part if isinstance(part, Number | str) else None

    return map_leaves(is_leaf, keep, output)


def take_rows(value: Any, rows: Tensor, examples: int, square_lists_hold_examples: bool = True) -> Any:
    """Cuts tensors, arrays, and lists with one entry for each example.

    A square list, of n tensors with n rows each in a batch of n, may hold the examples or n separate inputs.
    """
    cut_parts = []

    def has_rows(part: Any) -> bool:
        if not isinstance(part, list):
            return isinstance(part, Tensor | np.ndarray)
        if len(part) != examples:
            return False
        return square_lists_hold_examples or any(getattr(entry, "shape", ())[:1] != (examples,) for entry in part)

    def take(part: Any) -> Any:
        cut_parts.append(part)
        if isinstance(part, list):
            return [part[row] for row in rows.tolist()]
        if part.shape[:1] != (examples,):
            raise ValueError(
                f"chunk_size cuts tensors along their first dimension, and one has shape {tuple(part.shape)} in a "
                f"batch of {examples}; put the examples first, and keep shared tensors in the model"
            )
        if isinstance(part, Tensor):
            return part[rows.to(part.device)]
        return part[rows.numpy()]

    taken = map_leaves(has_rows, take, value)
    if not cut_parts and value is not None:
        raise ValueError(f"chunk_size finds nothing to cut in a {type(value).__name__}; pass tensors")
    return taken


def join_rows(outputs: Sequence[Any], sizes: list[int], rows: Tensor) -> Any:
    """Joins the outputs of forward passes over `sizes` examples, and takes these `rows` of the result.

    A tensor is joined along the dimension that follows the sizes, which must therefore differ. A tensor without such
    a dimension is kept if all passes gave the same, and becomes None otherwise.
    """

    def has_rows(*parts: Any) -> bool:
        if isinstance(parts[0], list):
            return list(map(len, parts)) == sizes
        return isinstance(parts[0], Tensor)

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], list):
            entries = [entry for part in parts for entry in part]
            return [entries[row] for row in rows.tolist()]
        for dim in range(min(part.ndim for part in parts)):
            other_dims = {part.shape[:dim] + part.shape[dim + 1 :] for part in parts}
            if [part.shape[dim] for part in parts] == sizes and len(other_dims) == 1:
                return torch.cat(parts, dim).index_select(dim, rows.to(parts[0].device))
        if all(torch.equal(part, parts[0]) for part in parts):
            return parts[0]
        return None

    return map_leaves(has_rows, join, *outputs)
