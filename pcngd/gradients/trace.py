"""Follows the examples back through this batch's autograd graph, from their losses to the weights.

Nothing is remembered from one batch to the next, and nothing is assumed. A rule says where the
examples lie in the gradient of each input of an operation. Behind an operation without a rule, or a
hook, that is a guess, which the backward pass must confirm.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import prod

from torch import Tensor
from torch.autograd.graph import Node

from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers import RULES, shapes
from pcngd.gradients.layers.normalisation import BATCH_NORMS
from pcngd.gradients.operation import (
    NESTED,
    Edge,
    Flow,
    Mixes,
    Operation,
    SharedUse,
    is_custom,
    is_leaf,
    name_of,
    stem_of,
)
from pcngd.gradients.watch import Watch

BATCH_NORM = "BatchNorm in training mixes the examples"
BY_EXAMPLE = "they reach the batch through an operation without a rule"


class Trace:
    """Every node is *by example* (its gradient has a stride), *shared* by the examples, or *blocked*.

    The exception is one that only empty tensors lead to, whose gradient is zero.
    """

    def __init__(self, graph: Graph, watch: Watch, groups: Groups, hold_statistics: bool) -> None:
        self.graph = graph
        self.watch = watch
        self.examples = len(groups.ids_on_host)
        self.hold_statistics = hold_statistics
        self.altered = set(filter(watch.has_own_hooks, graph.nodes))  # no rule holds for these
        self.hooked = watch.hooked  # these too, and those whose output has a hook
        self.hooked |= self.altered
        self.hooked |= {leaf for leaf, parameter in graph.parameters.items() if parameter._backward_hooks}
        self.strides: dict[Node, dict[int, int]] = defaultdict(dict)  # by the node's output
        self.guesses: dict[Node, dict[int, int]] = defaultdict(dict)
        self.unconfirmed: dict[Node, str] = {}  # with the cause to report, should the guess be wrong
        self.shared: dict[Node, Node] = {}  # with a node that reads it
        self.blocked: dict[Node, str] = {}  # with the cause
        self.uses: dict[Node, list[SharedUse]] = defaultdict(list)
        self.held: list[Node] = []  # BatchNorms whose statistics count as constants
        self.unreached: list[Tensor] = []  # parameters that only empty tensors lead to
        self._useful: set[Node] | None = None
        root, output = graph.root
        self.strides[root][output] = 1
        for node in graph.nodes:
            if node not in self.blocked:
                self._visit(node)

    def block(self, node: Node, cause: str) -> None:
        """Sends all parameters behind this node the slow way."""
        self._useful = None
        waiting = [node]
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
            self._follow(node)

    def _follow(self, node: Node) -> None:
        """From the strides of a node's outputs to those of its inputs."""
        if node in self.hooked:
            self.unconfirmed[node] = f"a hook on the output of {name_of(node)} mixes the examples or is not linear"
        stem = None if node in self.altered else stem_of(type(node))
        strides = self.strides[node]
        if node not in self.altered and (self.graph.keeps_order(node) or node in self.watch.in_order):
            for edge in self.graph.edges[node]:
                if edge[0] is not None:
                    self._pass_on(node, edge, strides[0])
            return
        if len(strides) > 1 and stem in shapes.RULES:  # the like pieces of a split all tell the same
            alike = {(stride, *self.graph.shapes[node][output]): output for output, stride in strides.items()}
            strides = {output: strides[output] for output in alike.values()}
        for output, stride in strides.items():
            op = Operation((node, output), self.graph.edges[node], stride, self.examples, self.graph.shapes, self.watch)
            # A layer's rule is for its main output. A gradient penalty can also reach the statistics beside it.
            self._apply_rule(op, stem if output == 0 or stem in shapes.RULES else None)

    def _apply_rule(self, op: Operation, stem: str | None) -> None:
        rule = RULES.get(stem) if stem and op.axis else None
        for index, edge in enumerate(op.edges):
            if edge[0] is None:
                continue
            shape = op.shapes[edge[0]][edge[1]]
            if shape is NESTED:
                self.block(edge[0], f"{name_of(op.node)} reads a nested tensor")
            if 0 in shape:  # an empty tensor has no gradient to follow
                continue
            flow = rule(op, index) if rule else None
            if isinstance(flow, Mixes) and stem in BATCH_NORMS and self.hold_statistics:
                self.held.append(op.node)
                flow = op.stride
            if flow is None:
                self._guess(op, edge)
            else:
                self._pass_on(op.node, edge, flow)

    def _pass_on(self, node: Node, edge: Edge, flow: Flow) -> None:
        maker, output = edge
        if isinstance(flow, int):
            if self.strides[maker].setdefault(output, flow) != flow:
                self.block(maker, f"{name_of(node)} mixes the examples")
        elif isinstance(flow, SharedUse):
            self.uses[node].append(flow)
            self.shared.setdefault(maker, node)
        elif stem_of(type(node)) in BATCH_NORMS:
            self.block(maker, BATCH_NORM)
        else:
            self.block(maker, f"{name_of(node)} mixes the examples")

    def _guess(self, op: Operation, edge: Edge) -> None:
        """The examples lie as in the output, or else they come first."""
        maker, output = edge
        shape = op.shapes[maker][output]
        cause = f"{name_of(op.node)} mixes or reorders the examples, or takes a weight and has no rule"
        if prod(shape) == prod(op.shape):
            stride = op.stride
        elif op.axis and shape[: op.axis.dim + 1] == op.shape[: op.axis.dim + 1]:
            stride = op.axis.stride(shape)
        elif shape and shape[0] % self.examples == 0:
            stride = prod(shape) // self.examples
        else:
            self.block(maker, cause)
            return
        self.guesses[maker].setdefault(output, stride)
        self.unconfirmed[maker] = cause
