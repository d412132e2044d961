"""The parameters fall into parts, by how their group gradients are found. A norm adds up all parts' squares."""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from pcngd.gradients.backward_pass import statistics_held
from pcngd.gradients.costs import costs_for
from pcngd.gradients.gradient import Gradient, gradient_of
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.embedding import gives_sparse_gradient
from pcngd.gradients.layers.shapes import KEEP_NORMS
from pcngd.gradients.operation import Edge, is_leaf, stem_of
from pcngd.gradients.precision import squared_norms, upcast
from pcngd.gradients.slowdown import with_checkpointing_explained
from pcngd.gradients.terms import PerExample, Squares, Term
from pcngd.gradients.trace import Trace

# The slow way computes its group gradients this many workspaces at a time, and keeps them if they all fit.
WORKSPACES_FOR_A_LOOP = 8
# For a Gram matrix every chunk of groups must meet every other, so its chunks are larger: this many numbers.
GRAM_NUMBERS = 2**26


class Part(ABC):
    parameters: Sequence[Tensor]

    @abstractmethod
    def squares(self) -> list[Squares]: ...

    @abstractmethod
    def gram(self, without_ghosts: bool) -> Tensor | float:
        """This part's share of the groups' inner products. Its diagonal is not used."""

    @abstractmethod
    def stack(self, groups: range) -> Gradient:
        """These groups' gradients, along a new first dimension of each parameter."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Gradient: ...


class Direct(Part):
    """A parameter that is itself an operation's input."""

    def __init__(self, parameter: Tensor, term: Term) -> None:
        self.parameters = [parameter]
        self.term = term

    def squares(self) -> list[Squares]:
        return [self.term.squares()]

    def gram(self, without_ghosts: bool) -> Tensor:
        return self.term.gram(without_ghosts)

    def stack(self, groups: range) -> Gradient:
        return Gradient({self.parameters[0]: self.term.stack(groups)})

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient({self.parameters[0]: self.term.weighted_sum(weights)})


class SideBySide(Direct):
    """Many small ones, such as all the biases, as a single term: on a GPU, calls cost more than arithmetic."""

    def __init__(self, terms: dict[Tensor, PerExample], groups: Groups) -> None:
        self.parameters = list(terms)
        rows = torch.cat([term.rows for term in terms.values()], dim=1)
        self.term = PerExample(rows, rows.shape[1:], groups)

    def stack(self, groups: range) -> Gradient:
        return Gradient.from_flat(self.term.stack(groups), self.parameters)

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient.from_flat(self.term.weighted_sum(weights), self.parameters)


class Unreached(Part):
    """Parameters that act on empty tensors alone. Autograd gives them zeros."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters

    def squares(self) -> list[Squares]:
        return []

    def gram(self, without_ghosts: bool) -> float:
        return 0.0

    def stack(self, groups: range) -> Gradient:
        return Gradient()

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient((parameter, upcast(torch.zeros_like(parameter))) for parameter in self.parameters)


class OneGroup(Part):
    """All parameters, where all examples are of one group."""

    def __init__(self, parameters: Sequence[Tensor], losses: Tensor) -> None:
        self.parameters = parameters
        # The graph is kept, as on the other ways, for a cached weight that the next call uses again.
        self.gradient = gradient_of(losses, parameters, torch.ones_like(losses), keep_graph=True)

    def squares(self) -> list[Squares]:
        return [Squares(self.gradient.norm().square()[None])] if self.gradient else []

    def gram(self, without_ghosts: bool) -> Tensor | float:
        return 0.0  # the norm gives its one entry

    def stack(self, groups: range) -> Gradient:
        return Gradient((parameter, part[None]) for parameter, part in self.gradient.items())

    def weighted_sum(self, weights: Tensor) -> Gradient:
        total = Gradient()
        total.add(self.gradient, weights[0])
        return total


class ThroughAutograd(Part):
    """Parameters whose group gradients autograd computes, a few groups at a time."""

    groups: Groups
    workspaces = 1
    is_linear: bool  # no hook or custom function is on the way, so one weighted pass gives the weighted sum

    @abstractmethod
    def _compute(self, groups: range) -> Gradient: ...

    @abstractmethod
    def _weighted_pass(self, weights: Tensor) -> Gradient: ...

    @cached_property
    def chunks(self) -> list[range]:
        room = self.workspaces * costs_for(self.groups.ids).workspace
        return self._chunks_of(min(room, GRAM_NUMBERS))

    @cached_property
    def kept(self) -> Gradient | None:
        return self._compute(self.chunks[0]) if len(self.chunks) == 1 else None

    def squares(self) -> list[Squares]:
        by_chunk = []
        for groups in self.chunks:
            squares = [squared_norms(stack) for stack in self.stack(groups).values()]
            by_chunk.append(torch.stack(squares).sum(0) if squares else self.groups.ids.new_zeros(len(groups)).float())
        return [Squares(torch.cat(by_chunk))]

    def gram(self, without_ghosts: bool) -> Tensor | float:
        gram = self.groups.ids.new_zeros(self.groups.count, self.groups.count, dtype=torch.float64)
        chunks = self._chunks_of(GRAM_NUMBERS)
        for first, rows in enumerate(chunks):
            left = self.stack(rows)
            for columns in chunks[first:]:
                right = left if columns == rows else self.stack(columns)
                for parameter in left:
                    products = left[parameter].reshape(len(rows), -1) @ right[parameter].reshape(len(columns), -1).T
                    gram[rows.start : rows.stop, columns.start : columns.stop] += products
        return gram.triu() + gram.triu(1).T

    def stack(self, groups: range) -> Gradient:
        if self.kept is None:
            return self._compute(groups)
        return Gradient((parameter, stack[groups.start : groups.stop]) for parameter, stack in self.kept.items())

    def weighted_sum(self, weights: Tensor) -> Gradient:
        if self.kept is None and self.is_linear:
            return self._weighted_pass(weights).copy_of_tensors()
        total = Gradient()
        for groups in self.chunks:
            their_weights = weights[groups.start : groups.stop]
            for parameter, stack in self.stack(groups).items():
                total.add(Gradient({parameter: torch.tensordot(their_weights.to(stack.dtype), stack, dims=1)}))
        return total

    def _chunks_of(self, max_numbers: int) -> list[range]:
        count = self.groups.count
        step = max(1, max_numbers // max(1, sum(parameter.numel() for parameter in self.parameters)))
        return [range(first, min(count, first + step)) for first in range(0, count, step)]


class Derived(ThroughAutograd):
    """Parameters behind tensors that are computed from them: their own small graph is all that is repeated."""

    def __init__(self, terms: Sequence[tuple[Edge, Term]], nodes: set[Node], trace: Trace, groups: Groups) -> None:
        self.edges: list[Any] = [GradientEdge(*edge) for edge, _ in terms]
        self.terms = [term for _, term in terms]
        self.groups = groups
        self.parameters = [tensor for leaf, tensor in trace.graph.parameters.items() if leaf in nodes]
        self.is_linear = trace.is_linear(nodes)
        self.can_batch = self.is_linear and not any(map(gives_sparse_gradient, nodes))

    def _compute(self, groups: range) -> Gradient:
        stacks = [term.stack(groups) for term in self.terms]
        if self.can_batch and len(groups) > 1:
            # vmap refuses a few of torch's own backward formulas. The loop gives the same numbers.
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                parts = torch.vmap(lambda *grads: self._send_back(grads, materialize_grads=True))(*stacks)
                return Gradient.from_autograd(self.parameters, parts)
        return _stacked((self._gradient(grads) for grads in zip(*stacks, strict=True)), len(groups))

    def _weighted_pass(self, weights: Tensor) -> Gradient:
        return self._gradient([term.weighted_sum(weights).to_dense() for term in self.terms])

    def _gradient(self, grads: Sequence[Tensor]) -> Gradient:
        return Gradient.from_autograd(self.parameters, self._send_back(grads, allow_unused=True))

    def _send_back(self, grads: Sequence[Tensor], **options: Any) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.edges, self.parameters, grads, retain_graph=True, **options)


class Reshaped(Derived):
    """Parameters that are only reshaped, transposed or sliced on their way, which leaves the norms as they are."""

    def squares(self) -> list[Squares]:
        return [term.squares() for term in self.terms]

    def gram(self, without_ghosts: bool) -> Tensor | float:
        return sum(term.gram(without_ghosts) for term in self.terms)

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return self._weighted_pass(weights)


class Looped(ThroughAutograd):
    """The slow way, which is exact for any model: a backward pass for each group."""

    workspaces = WORKSPACES_FOR_A_LOOP

    def __init__(self, parameters: Sequence[Tensor], losses: Tensor, trace: Trace, groups: Groups) -> None:
        self.parameters = parameters
        self.losses = losses
        self.groups = groups
        self.is_linear = trace.is_linear(trace.graph.nodes)
        self.held = trace.held

    def _compute(self, groups: range) -> Gradient:
        with statistics_held(self.held), with_checkpointing_explained():
            passes = (gradient_of(self.losses, self.parameters, self.groups.ids == group, True) for group in groups)
            return _stacked(passes, len(groups))

    def _weighted_pass(self, weights: Tensor) -> Gradient:
        return gradient_of(self.losses, self.parameters, weights[self.groups.ids], keep_graph=True)


def parts_of(terms: dict[Edge, list[Term]], trace: Trace, groups: Groups) -> Iterator[Part]:
    """For all parameters that are not blocked. `terms` holds the group gradients of each shared tensor."""
    useful = trace.useful_nodes()
    behind = {edge: trace.graph.behind([edge[0]]) & useful for edge in terms if edge[0] in useful}
    terms_through: dict[Node, int] = defaultdict(int)
    for edge, nodes in behind.items():
        for node in nodes:
            terms_through[node] += len(terms[edge])
    small: dict[Tensor, PerExample] = {}
    indirect: dict[type[Derived], list[Edge]] = defaultdict(list)
    for edge, nodes in behind.items():
        is_alone = all(terms_through[node] == 1 and node not in trace.hooked for node in nodes)
        term = terms[edge][0]
        if not is_alone or not is_leaf(edge[0]):
            keeps_norms = is_alone and all(is_leaf(node) or stem_of(type(node)) in KEEP_NORMS for node in nodes)
            indirect[Reshaped if keeps_norms else Derived].append(edge)
        elif isinstance(term, PerExample) and not term.is_added_up:
            small[trace.graph.parameters[edge[0]]] = term
        else:
            yield Direct(trace.graph.parameters[edge[0]], term)
    if small:
        yield SideBySide(small, groups)
    if trace.unreached:
        yield Unreached(trace.unreached)
    for kind, edges in indirect.items():
        nodes = set().union(*(behind[edge] for edge in edges))
        yield kind([(edge, term) for edge in edges for term in terms[edge]], nodes, trace, groups)


def _stacked(gradients: Iterable[Gradient], count: int) -> Gradient:
    """Each is copied before the next is computed, since a custom function may return one buffer again and again."""
    stacks = Gradient()
    for place, gradient in enumerate(gradients):
        for parameter, part in gradient.items():
            if parameter not in stacks:
                stacks[parameter] = part.new_zeros(count, *part.shape)
            stacks[parameter][place] = part
    return stacks
