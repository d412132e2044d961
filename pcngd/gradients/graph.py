"""Follows the examples back through this batch's autograd graph, from their losses to the weights.

Nothing is remembered from one batch to the next, and nothing is assumed. A rule says where the
examples lie in the gradient of each input of an operation. Behind an operation without a rule, or a
hook, that is a guess, which the backward pass must confirm.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from pcngd.gradients.layers import rule_for
from pcngd.gradients.layers.elementwise import WITHOUT_WEIGHTS
from pcngd.gradients.layers.embedding import gives_sparse_gradient
from pcngd.gradients.layers.normalisation import BATCH_NORMS
from pcngd.gradients.layers.shapes import RESHAPES
from pcngd.gradients.operation import (
    NESTED,
    Edge,
    Flow,
    Mixes,
    Operation,
    Shapes,
    SharedUse,
    is_custom,
    is_leaf,
    name_of,
    stem_of,
)
from pcngd.gradients.watch import Watch

BATCH_NORM = "BatchNorm in training mixes the examples"
BY_EXAMPLE = "they reach the batch through an operation without a rule"


class Graph:
    """The nodes behind the losses, each before those that made its inputs."""

    def __init__(self, losses: Tensor, parameters: Sequence[Tensor]) -> None:
        root: Any = losses.grad_fn or losses.view_as(losses).grad_fn
        self.root: Edge = (root, losses.output_nr)
        self.edges: dict[Node, Sequence[Any]] = {root: root.next_functions}
        readers: Counter[Node] = Counter()
        waiting = [root]
        while waiting:
            for maker, _ in self.edges[waiting.pop()]:
                if maker is not None:
                    readers[maker] += 1
                    if maker not in self.edges:
                        self.edges[maker] = maker.next_functions
                        waiting.append(maker)
        self.nodes: list[Node] = [root]
        for node in self.nodes:
            for maker, _ in self.edges[node]:
                if maker is not None:
                    readers[maker] -= 1
                    if not readers[maker]:
                        self.nodes.append(maker)
        self.other_leaves: set[Tensor] = set()  # plain tensors that require a gradient
        self.parameters = self._checked_leaves(parameters)
        self.shapes = Shapes()

    def behind(self, starts: Iterable[Node]) -> set[Node]:
        found = set(starts)
        waiting = list(found)
        while waiting:
            for maker, _ in self.edges[waiting.pop()]:
                if maker is not None and maker not in found:
                    found.add(maker)
                    waiting.append(maker)
        return found

    def sparse_parameters(self) -> set[Tensor]:
        """Those to which autograd would give a sparse gradient."""
        sparse = {self.edges[node][0][0] for node in self.nodes if gives_sparse_gradient(node)}
        if sparse:
            sparse -= {maker for node in self.nodes if not gives_sparse_gradient(node) for maker, _ in self.edges[node]}
        return {self.parameters[leaf] for leaf in sparse if leaf in self.parameters}

    def dtypes(self) -> set[torch.dtype]:
        return {output.dtype for node in self.nodes for output in node._input_metadata}

    def _checked_leaves(self, parameters: Sequence[Tensor]) -> dict[Node, Tensor]:
        own, leaves = set(parameters), {}
        for node in self.nodes:
            if is_leaf(node):
                tensor = node.variable  # type: ignore[attr-defined]
                if tensor in own:
                    leaves[node] = tensor
                elif isinstance(tensor, nn.Parameter):
                    raise ValueError(
                        "the loss depends on a parameter outside the model, which would get no gradient; "
                        "make it part of the model, or detach what it computes"
                    )
                else:
                    self.other_leaves.add(tensor)
            elif type(node).__name__ == "CheckpointFunctionBackward":
                raise ValueError("reentrant checkpointing hides its parameters from autograd; pass use_reentrant=False")
        return leaves


class Trace:
    """Every node is *by example* (its gradient has a stride), *shared* by the examples, or *blocked*.

    The exception is one that only empty tensors lead to, whose gradient is zero.
    """

    def __init__(self, graph: Graph, watch: Watch, examples: int, hold_statistics: bool = False) -> None:
        self.graph, self.watch, self.examples, self.hold_statistics = graph, watch, examples, hold_statistics
        self.altered = {node for node in graph.nodes if watch.has_own_hooks(node)}  # no rule holds for these
        self.hooked = self.altered | watch.hooked  # these too, and those whose output has a hook
        self.hooked.update(leaf for leaf, parameter in graph.parameters.items() if parameter._backward_hooks)
        self.strides: dict[Node, dict[int, int]] = defaultdict(dict)  # by the node's output
        self.guesses: dict[Node, dict[int, int]] = defaultdict(dict)
        self.unconfirmed: dict[Node, str] = {}  # with the cause to report, should the guess be wrong
        self.shared: dict[Node, Node] = {}  # with a node that reads it
        self.blocked: dict[Node, str] = {}  # with the cause
        self.uses: dict[Node, list[SharedUse]] = defaultdict(list)
        self.held: list[Node] = []  # BatchNorms whose statistics count as constants
        self.unreached: list[Tensor] = []  # parameters that only empty tensors lead to
        self._useful: set[Node] | None = None
        self.strides[graph.root[0]][graph.root[1]] = 1
        for node in graph.nodes:
            self._visit(node)

    def block(self, node: Node, cause: str) -> None:
        waiting, self._useful = [node], None
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self.blocked:
                self.blocked[node] = cause
                waiting.extend(maker for maker, _ in self.graph.edges[node])

    def slow_parameters(self) -> dict[Tensor, str]:
        return {tensor: self.blocked[leaf] for leaf, tensor in self.graph.parameters.items() if leaf in self.blocked}

    def is_linear(self, nodes: Iterable[Node]) -> bool:
        """Whether all their backward passes are torch's own, so that they turn a sum into a sum."""
        return not any(node in self.hooked or is_custom(node) for node in nodes)

    def useful_nodes(self) -> set[Node]:
        """Those that lead to a parameter which is not blocked."""
        if self._useful is None:
            self._useful = self.graph.parameters.keys() - self.blocked.keys()
            for node in reversed(self.graph.nodes):
                for maker, _ in self.graph.edges[node]:
                    if maker in self._useful:
                        self._useful.add(node)
                        break
        return self._useful

    def _visit(self, node: Node) -> None:
        if node in self.blocked:
            return
        if node in self.guesses:
            self.strides[node] = self.guesses[node] | self.strides[node]
        if node in self.shared and node in self.strides:
            self.block(node, f"{name_of(self.shared[node])} mixes the examples")
        elif node in self.shared:
            for maker, _ in self.graph.edges[node]:
                self.shared.setdefault(maker, node)
        elif node not in self.strides:
            if not self.is_linear([node]):
                self.block(node, f"{name_of(node)} or a hook on it lies behind an empty tensor")
            elif node in self.graph.parameters:
                self.unreached.append(self.graph.parameters[node])
        elif is_leaf(node):
            self.block(node, self.unconfirmed.get(node, BY_EXAMPLE))
        else:
            if node in self.hooked:
                self.unconfirmed[node] = f"a hook on the output of {name_of(node)} mixes the examples or is not linear"
            self._follow(node)

    def _follow(self, node: Node) -> None:
        edges, shapes, stem = self.graph.edges[node], self.graph.shapes, stem_of(type(node))
        rule = None if node in self.altered else rule_for(type(node))
        keeps_order = stem in RESHAPES or (stem in WITHOUT_WEIGHTS and len(edges) == 1) or node in self.watch.in_order
        for output, stride in self.strides[node].items():
            if keeps_order and node not in self.altered:
                for edge in edges:
                    if edge[0] is not None:
                        self._pass_on(node, edge, stride)
                continue
            op = Operation((node, output), edges, stride, self.examples, shapes, self.hooked)
            for index, edge in enumerate(edges):
                if edge[0] is None:
                    continue
                if 0 in (shape := shapes[edge[0]][edge[1]]):  # an empty tensor has no gradient to follow
                    if shape is NESTED:
                        self.block(edge[0], f"{name_of(node)} reads a nested tensor")
                    continue
                flow = rule(op, index) if rule and op.axis else None
                if isinstance(flow, Mixes) and stem in BATCH_NORMS and self.hold_statistics:
                    self.held.append(node)
                    flow = stride
                if flow is None:
                    self._guess(op, edge)
                else:
                    self._pass_on(node, edge, flow)

    def _pass_on(self, node: Node, edge: Edge, flow: Flow) -> None:
        maker, output = edge
        if isinstance(flow, SharedUse):
            self.uses[node].append(flow)
            self.shared.setdefault(maker, node)
        elif not isinstance(flow, int):
            is_batch_norm = stem_of(type(node)) in BATCH_NORMS
            self.block(maker, BATCH_NORM if is_batch_norm else f"{name_of(node)} mixes the examples")
        elif self.strides[maker].setdefault(output, flow) != flow:
            self.block(maker, f"{name_of(node)} mixes the examples")

    def _guess(self, op: Operation, edge: Edge) -> None:
        """The examples lie as in the output, or else they come first."""
        maker, shape = edge[0], op.shapes[edge[0]][edge[1]]
        cause = f"{name_of(op.node)} mixes or reorders the examples, or takes a weight and has no rule"
        if prod(shape) == prod(op.shape):
            stride = op.stride
        elif op.axis and shape[: op.axis.dim + 1] == op.shape[: op.axis.dim + 1]:
            stride = op.axis.stride(shape)
        else:
            stride = prod(shape) // self.examples if shape and shape[0] % self.examples == 0 else 0
        if stride:
            self.guesses[maker].setdefault(edge[1], stride)
            self.unconfirmed[maker] = cause
        else:
            self.block(maker, cause)
