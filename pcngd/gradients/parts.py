"""The parameters fall into parts, by how their group gradients are found. A norm adds up all parts' squares."""

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from pcngd.gradients.backward_pass import statistics_held
from pcngd.gradients.gradient import Gradient, gradient_of
from pcngd.gradients.graph import Trace
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.embedding import gives_sparse_gradient
from pcngd.gradients.layers.shapes import RESHAPES, TRANSPOSES
from pcngd.gradients.operation import Edge, is_leaf, stem_of
from pcngd.gradients.precision import squared_norms, upcast
from pcngd.gradients.terms import PerExample, Squares, Term

# Their backward passes only move entries or add zeros, and so keep a norm.
KEEP_NORMS = {*RESHAPES, *TRANSPOSES, "Select", "Slice"}
# Group gradients that are found again on demand are made this many numbers at a time, and kept if one go does it.
CPU_NUMBERS, GPU_NUMBERS = 2**21, 2**26
# A shared computation is slow if it is most of the graph, or if repeated for each group it is this many graphs.
HEAVY = 8


class Part(ABC):
    parameters: Sequence[Tensor]

    @abstractmethod
    def squares(self) -> list[Squares]: ...

    @abstractmethod
    def stack(self, groups: range) -> Gradient:
        """These groups' gradients, along a new first dimension of each parameter."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Gradient: ...

    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)


class Direct(Part):
    """A parameter that is itself an operation's input."""

    def __init__(self, parameter: Tensor, term: Term) -> None:
        self.parameters, self.term = [parameter], term

    def squares(self) -> list[Squares]:
        return [self.term.squares()]

    def stack(self, groups: range) -> Gradient:
        return Gradient({self.parameters[0]: self.term.stack(groups)})

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient({self.parameters[0]: self.term.weighted_sum(weights)})


class SideBySide(Part):
    """Many small ones, such as all the biases, as a single term: on a GPU, calls cost more than arithmetic."""

    def __init__(self, terms: dict[Tensor, PerExample], groups: Groups) -> None:
        self.parameters = list(terms)
        self.term = PerExample(torch.cat([term.rows for term in terms.values()], dim=1), [self.size()], groups)

    def squares(self) -> list[Squares]:
        return [self.term.squares()]

    def stack(self, groups: range) -> Gradient:
        columns = self.term.stack(groups).split([parameter.numel() for parameter in self.parameters], dim=1)
        pairs = zip(self.parameters, columns, strict=True)
        return Gradient((parameter, own.reshape(len(groups), *parameter.shape)) for parameter, own in pairs)

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient.from_flat(self.term.weighted_sum(weights), self.parameters)


class Unreached(Part):
    """Parameters that act on empty tensors alone. Autograd gives them zeros."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters

    def squares(self) -> list[Squares]:
        return []

    def stack(self, groups: range) -> Gradient:
        return Gradient()

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient((parameter, upcast(torch.zeros_like(parameter))) for parameter in self.parameters)


class OneGroup(Part):
    """All parameters, where all examples are of one group. Only the device may know which."""

    def __init__(self, parameters: Sequence[Tensor], losses: Tensor, groups: Groups) -> None:
        self.parameters = parameters
        # The graph is kept, as on the other ways, for a cached weight that the next call uses again.
        self.gradient = gradient_of(losses, parameters, torch.ones_like(losses), keep_graph=True)
        self.is_present = torch.arange(groups.count, device=groups.ids.device) == groups.ids[0]

    def squares(self) -> list[Squares]:
        return [Squares(self.is_present * self.gradient.norm().square())] if self.gradient else []

    def stack(self, groups: range) -> Gradient:
        is_present = self.is_present[groups.start : groups.stop]
        return Gradient((p, is_present.view(-1, *[1] * p.ndim) * part) for p, part in self.gradient.items())

    def weighted_sum(self, weights: Tensor) -> Gradient:
        total = Gradient()
        total.add(self.gradient, (weights * self.is_present).sum())
        return total


class ThroughAutograd(Part):
    """Parameters whose group gradients autograd computes, a few groups at a time."""

    groups: Groups
    room = 1  # in units of the numbers above
    is_linear: bool  # no hook or custom function is on the way, so one weighted pass gives the weighted sum

    @abstractmethod
    def _compute(self, groups: range) -> Gradient: ...

    @abstractmethod
    def _weighted_pass(self, weights: Tensor) -> Gradient: ...

    @cached_property
    def chunks(self) -> list[range]:
        return chunks_of(self.groups, self.size(), self.room * CPU_NUMBERS if self.groups.ids.is_cpu else GPU_NUMBERS)

    @cached_property
    def kept(self) -> Gradient | None:
        return self._of_present(self.chunks[0]) if len(self.chunks) == 1 else None

    def squares(self) -> list[Squares]:
        by_chunk = []
        for groups in self.chunks:
            squares = [squared_norms(stack) for stack in self.stack(groups).values()]
            by_chunk.append(torch.stack(squares).sum(0) if squares else self.groups.ids.new_zeros(len(groups)).float())
        return [Squares(torch.cat(by_chunk))]

    def stack(self, groups: range) -> Gradient:
        if self.kept is None:
            return self._of_present(groups)
        return Gradient((parameter, stack[groups.start : groups.stop]) for parameter, stack in self.kept.items())

    def weighted_sum(self, weights: Tensor) -> Gradient:
        if self.kept is None and self.is_linear:
            return _owned(self._weighted_pass(weights))
        total = Gradient()
        for groups in self.chunks:
            own = weights[groups.start : groups.stop]
            stacks = self.stack(groups).items()
            total.add(Gradient((p, torch.tensordot(own.to(stack.dtype), stack, dims=1)) for p, stack in stacks))
        return total

    def _of_present(self, groups: range) -> Gradient:
        """A hook may turn the zeros of an absent group into anything."""
        stacks, ids = self._compute(groups), self.groups.ids
        if self.is_linear or self.groups.sizes is not None:
            return stacks
        is_absent = self.groups.add_up(torch.ones_like(ids))[groups.start : groups.stop] == 0
        return Gradient((p, stack.masked_fill(is_absent.view(-1, *[1] * p.ndim), 0)) for p, stack in stacks.items())


class Derived(ThroughAutograd):
    """Parameters behind tensors that are computed from them: their own small graph is all that is repeated."""

    def __init__(self, terms: Sequence[tuple[Edge, Term]], nodes: set[Node], trace: Trace, groups: Groups) -> None:
        self.edges: list[Any] = [GradientEdge(*edge) for edge, _ in terms]
        self.terms, self.groups = [term for _, term in terms], groups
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
        return _stacked([self._gradient(grads) for grads in zip(*stacks, strict=True)])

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

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return self._weighted_pass(weights)


class Looped(ThroughAutograd):
    """The slow way, which is exact for any model: a backward pass for each group."""

    room = 8

    def __init__(self, parameters: Sequence[Tensor], losses: Tensor, trace: Trace, groups: Groups) -> None:
        self.parameters, self.losses, self.groups = parameters, losses, groups
        self.is_linear, self.held = trace.is_linear(trace.graph.nodes), trace.held

    def _compute(self, groups: range) -> Gradient:
        with statistics_held(self.held):
            passes = (gradient_of(self.losses, self.parameters, self.groups.ids == group, True) for group in groups)
            return _stacked(list(passes))

    def _weighted_pass(self, weights: Tensor) -> Gradient:
        return gradient_of(self.losses, self.parameters, weights[self.groups.ids], keep_graph=True)


def parts_of(terms: dict[Edge, list[Term]], trace: Trace, groups: Groups) -> Iterator[Part]:
    """For all parameters that are not blocked."""
    graph, useful = trace.graph, trace.useful_nodes()
    behind = {edge: graph.behind([edge[0]]) & useful for edge in terms if edge[0] in useful}
    users: Counter[Node] = Counter()
    for edge, nodes in behind.items():
        users.update(dict.fromkeys(nodes, len(terms[edge])))
    direct: dict[Tensor, Term] = {}
    indirect: dict[type[Derived], list[Edge]] = {Reshaped: [], Derived: []}
    for edge, nodes in behind.items():
        is_alone = all(users[node] == 1 and node not in trace.hooked for node in nodes)
        if not is_alone or not is_leaf(edge[0]):
            keeps_norms = is_alone and all(is_leaf(node) or stem_of(type(node)) in KEEP_NORMS for node in nodes)
            indirect[Reshaped if keeps_norms else Derived].append(edge)
        else:
            direct[graph.parameters[edge[0]]] = terms[edge][0]
    yield from direct_parts(direct, groups)
    if trace.unreached:
        yield Unreached(trace.unreached)
    for kind, edges in indirect.items():
        if edges:
            nodes = set().union(*(behind[edge] for edge in edges))
            yield kind([(edge, term) for edge in edges for term in terms[edge]], nodes, trace, groups)


def direct_parts(terms: dict[Tensor, Term], groups: Groups) -> Iterator[Part]:
    small = {tensor: term for tensor, term in terms.items() if isinstance(term, PerExample) and not term.is_added_up}
    yield from (Direct(parameter, term) for parameter, term in terms.items() if parameter not in small)
    if small:
        yield SideBySide(small, groups)


def heavy_shared_parameters(trace: Trace, groups: Groups) -> list[Tensor]:
    """Those behind a shared computation that is too large to repeat for each group unnoticed."""
    useful = trace.useful_nodes()
    computed = [n for n in trace.shared if n in useful and not is_leaf(n) and stem_of(type(n)) not in KEEP_NORMS]

    def size(nodes: Sequence[Node]) -> int:
        return sum(prod(trace.graph.shapes[node][0]) for node in nodes)

    repeated = groups.count * size(computed)
    if repeated <= CPU_NUMBERS or repeated <= min(HEAVY, groups.count / 2) * size(trace.graph.nodes):
        return []
    behind = trace.graph.behind(computed) & useful
    return [parameter for leaf, parameter in trace.graph.parameters.items() if leaf in behind]


def chunks_of(groups: Groups, size: int, max_numbers: int) -> list[range]:
    step = max(1, max_numbers // max(1, size))
    return [range(first, min(groups.count, first + step)) for first in range(0, groups.count, step)]


def _stacked(gradients: list[Gradient]) -> Gradient:
    if len(gradients) == 1:
        return Gradient((parameter, part[None]) for parameter, part in gradients[0].items())
    parameters = {parameter: None for gradient in gradients for parameter in gradient}
    return Gradient(
        (p, torch.stack([one[p] if p in one else upcast(torch.zeros_like(p)) for one in gradients])) for p in parameters
    )


def _owned(gradient: Gradient) -> Gradient:
    """With tensors of its own, which autograd does not promise."""
    copy = Gradient()
    copy.add(gradient)
    return copy
