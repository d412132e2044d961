"""One operation of the autograd graph, and where the examples lie in its gradients.

Count a gradient's entries in row-major order. It has *stride* s if entry e comes from example
(e // s) % B alone. A batch-first tensor has the size of one example as its stride, a (T, B, D) one
has D, and no reshaping changes it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import GraphExecGroup

from pcngd.gradients.groups import Groups
from pcngd.gradients.terms import Term
from pcngd.gradients.watch import Watch

Edge = tuple[Node, int]  # a tensor: the node that made it, and which of its outputs it is
NESTED = [0]  # stands for the shape of a nested tensor, which has none


class Axis(NamedTuple):
    """The dimension that runs over the examples, and how many of its places each holds in a row."""

    dim: int
    run: int

    def stride(self, shape: Sequence[int]) -> int:
        return self.run * prod(shape[self.dim + 1 :])

    def by_example(self, tensor: Tensor, examples: int) -> Tensor:
        """With shape (example, its places along the axis, the other dimensions…)."""
        shape = tensor.shape
        if self.dim == 0 and shape[0] == examples * self.run:
            return tensor.view(examples, self.run, *shape[1:])
        split = tensor.unflatten(self.dim, (-1, examples, self.run))
        return split.movedim((self.dim + 1, self.dim, self.dim + 2), (0, 1, 2)).flatten(1, 2)


def axis_of(shape: Sequence[int], stride: int, examples: int) -> Axis | None:
    """None where a reshaping has spread the examples over several dimensions."""
    for dim in reversed(range(len(shape))):
        if shape[dim] % (stride * examples) == 0:
            return Axis(dim, stride)
        if stride % shape[dim]:
            return None
        stride //= shape[dim]
    return None


class Shapes(dict[Node, list[list[int]]]):
    """Of each node's outputs. Autograd lists them all at each request, and a sequence's `unbind` has many."""

    def __missing__(self, node: Node) -> list[list[int]]:
        shapes = [NESTED if output.is_nested_tensor else output.shape for output in node._input_metadata]
        self[node] = shapes
        return shapes


class Saved(dict[Any, Any]):
    """What autograd saved for a node, by name. It is read while the backward pass is at that node."""

    def __init__(self, node: Node, reader: GraphExecGroup) -> None:
        self.node = node
        self.reader = reader

    def __missing__(self, name: str) -> Any:
        # Activation checkpointing hands out each tensor once to each reader, and the pass itself is one.
        with self.reader:
            self[name] = value = getattr(self.node, f"_saved_{name}")
        return value


@dataclass(frozen=True, eq=False)
class SharedUse:
    """An input that all examples share, such as a weight. Autograd would sum its gradient over the batch."""

    edge: Edge
    term: Callable[[Tensor, Any, Groups], Term]  # from the operation's `grad_output` and its `Saved`


class Mixes:
    """The gradient of each of this input's rows comes from several examples."""


# What becomes of the examples in the gradient of an input: a stride, or one of the above. None: no rule knows.
Flow = int | SharedUse | Mixes | None


class Operation:
    """A node whose output's gradient has a known stride."""

    __slots__ = ("axis", "edges", "examples", "node", "shape", "shapes", "stride", "watch")

    def __init__(
        self, output: Edge, edges: Sequence[Any], stride: int, examples: int, shapes: Shapes, watch: Watch
    ) -> None:
        self.node = output[0]
        self.shape = shapes[output[0]][output[1]]
        self.edges = edges  # its inputs
        self.stride = stride
        self.examples = examples
        self.shapes = shapes
        self.watch = watch
        self.axis: Any = axis_of(self.shape, stride, examples)  # a rule is called only where there is one

    def input_shape(self, index: int) -> list[int]:
        maker, output = self.edges[index]
        return self.shapes[maker][output]

    def is_complex(self) -> bool:
        return bool(_metadata((self.node, 0)).dtype.is_complex)

    def argument(self, name: str) -> Any:
        return getattr(self.node, f"_saved_{name}")

    def dims(self, name: str, ndim: int) -> list[int]:
        """An argument that names one or more dimensions, counted from 0. To name none is to name all."""
        named = self.argument(name)
        listed = [named] if isinstance(named, int) else named or range(ndim)
        return [signed(dim) % max(1, ndim) for dim in listed]

    def along(self, index: int, dim: int) -> int | None:
        """The stride of an input whose dimension `dim` matches the output's axis place for place."""
        shape = self.input_shape(index)
        if 0 <= dim < len(shape) and shape[dim] == self.shape[self.axis.dim]:
            return self.axis.run * prod(shape[dim + 1 :])
        return None

    def shared(self, index: int, term: Callable[[Tensor, Any, Groups], Term]) -> SharedUse:
        return SharedUse(self.before_casts(self.edges[index]), term)

    def before_casts(self, edge: Edge) -> Edge:
        """Autocast's copy of a weight has the weight's own gradient."""
        while type(edge[0]).__name__ == "ToCopyBackward0" and edge[0] not in self.watch.hooked:
            source: Any = edge[0].next_functions[0]
            before = _metadata(source)
            after = _metadata(edge)
            if before.device != after.device or before.dtype.is_complex:
                break
            edge = source
        return edge


Rule = Callable[[Operation, int], Flow]  # for the input with that index


def _metadata(edge: Edge) -> Any:
    return edge[0]._input_metadata[edge[1]]


def signed(number: int) -> int:
    """Autograd reports a negative argument as an unsigned number."""
    return number - 2**64 if number >= 2**63 else number


@cache
def stem_of(kind: type) -> str | None:
    """`Addmm` for `AddmmBackward0`. None for a user's `autograd.Function`, whatever it is called."""
    match = re.fullmatch(r"(\w+)Backward\d", kind.__name__)
    is_torchs = getattr(torch._C._functions, kind.__name__, None) is kind  # type: ignore[attr-defined]
    return match[1] if match and is_torchs else None


def is_leaf(node: Node) -> bool:
    return type(node) is torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def is_custom(node: Node) -> bool:
    """Whether it is a user's `autograd.Function`, whose backward pass can be anything."""
    return hasattr(node, "apply")


def name_of(node: Node) -> str:
    name = node.name().rpartition("::")[2]
    return "an in-place operation on a view" if name == "CopySlices" else name
