"""The engine: every group's gradient from one forward and one backward pass. docs/engine.md explains it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.backward_pass import collect_terms, statistics_held
from pcngd.gradients.gradient import Gradient, Loss, checked_losses, gradient_of
from pcngd.gradients.graph import BATCH_NORM, Graph, Trace
from pcngd.gradients.groups import Groups
from pcngd.gradients.parts import Looped, OneGroup, Part, chunks_of, heavy_shared_parameters, parts_of
from pcngd.gradients.precision import full_precision, product_rounding
from pcngd.gradients.watch import Watch

# A ghost norm whose square is below this fraction of its mass has lost too many digits to be trusted.
CANCELLED = 1e-2
# The Gram matrix is made from this many numbers of one part's group gradients at a time.
GRAM_NUMBERS = 2**26
MOST_NAMED = 3


@dataclass(frozen=True)
class Slowdown:
    """Why some parameters cost a pass for each group."""

    cause: str
    parameters: list[Tensor]

    def message(self, model: nn.Module, approximate: str) -> str:
        """`approximate` is how the caller spells that choice for BatchNorm."""
        slow = set(self.parameters)
        names = [name for name, parameter in model.named_parameters() if parameter in slow]
        listed = ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED))
        way_out = "freeze these parameters, or write that operation so that each example keeps its own row"
        if self.cause == BATCH_NORM:
            way_out = f"use GroupNorm, put BatchNorm in evaluation mode, or ask for {approximate}"
        elif any(isinstance(module, nn.RNNBase) for module in model.modules()):
            way_out += " (give a recurrent layer padded sequences, not packed ones, and do not checkpoint it)"
        return (
            f"the gradients of {listed} cost a backward pass for each group, since {self.cause}. "
            f"The result is exact. For one pass, {way_out}."
        )


class Pass:
    """The groups' gradients g_l of one batch. Everything by group is in the caller's order."""

    def __init__(self, logits: Any, losses: Tensor, groups: Groups, parts: list[Part]) -> None:
        self.logits, self.losses, self.groups, self.parts = logits, losses, groups, parts
        self.slowdown: Slowdown | None = None
        self.sparse: Callable[[], set[Tensor]] = set  # the parameters to which autograd gives a sparse gradient
        self.reached: set[Tensor] = set()  # the parameters on which the losses depend
        self.outside: set[Tensor] = set()  # plain tensors from before the call that want a gradient, and get none
        self._cancelled: list[int] = []

    @cached_property
    def norms(self) -> Tensor:
        """In fp64. Where ghost norms cannot be checked, they are upper bounds, so that no step is too long."""
        with full_precision(self.losses):
            squares = [one for part in self.parts for one in part.squares()]
            if not squares:
                return self.losses.new_zeros(self.groups.count, dtype=torch.float64)
            total = torch.stack([one.values for one in squares]).sum(0, dtype=torch.float64).clamp_(min=0)
            masses = [one.mass for one in squares if one.mass is not None]
            norms = self._guarded(total, torch.stack(masses).sum(0)) if masses else total.sqrt()
            return self.groups.in_callers_order(norms)

    def weighted_sum(self, weights: Tensor) -> Gradient:
        """Σ_l weights[l]·g_l. It comes last: each part is freed as soon as it has been added up."""
        with full_precision(self.losses):
            weights = self.groups.in_engines_order(weights.to(self._dtype()))
            total, apart = Gradient(), Gradient()
            for group in self._cancelled:
                apart.add(self._materialised(group), weights[group])
            if self._cancelled:
                weights = weights.index_fill(0, torch.tensor(self._cancelled), 0)
            while self.parts:
                total.update(self.parts.pop().weighted_sum(weights))
            if not apart:
                return total
            apart.add(total.dense())
            return apart

    def gram(self) -> Tensor:
        """The inner products of every two g_l."""
        with full_precision(self.losses):
            gram = self.losses.new_zeros(self.groups.count, self.groups.count, dtype=self._dtype())
            for part in self.parts:
                for rows, columns in combinations_with_replacement(
                    chunks_of(self.groups, part.size(), GRAM_NUMBERS), 2
                ):
                    left = part.stack(rows)
                    right = left if rows == columns else part.stack(columns)
                    for parameter in left:
                        products = left[parameter].reshape(len(rows), -1) @ right[parameter].reshape(len(columns), -1).T
                        gram[rows.start : rows.stop, columns.start : columns.stop] += products
            symmetric = gram.triu() + gram.triu(1).T
            return self.groups.in_callers_order(self.groups.in_callers_order(symmetric).T)

    def write_rows(self, columns: dict[Tensor, Tensor], rows: Tensor) -> None:
        """Puts g_l, flattened, in row `rows[l]` of each parameter's columns of a matrix."""
        with full_precision(self.losses):
            rows = self.groups.in_engines_order(rows)
            for part in self.parts:
                for parameter, stack in part.stack(range(self.groups.count)).items():
                    flat = stack.reshape(len(rows), -1).to(columns[parameter].dtype)
                    columns[parameter].index_copy_(0, rows, flat)

    def gradient(self, group: int) -> Gradient:
        places = self.groups.places
        with full_precision(self.losses):
            return self._materialised(group if places is None else places.tolist().index(group))

    def _dtype(self) -> torch.dtype:
        is_double = any(parameter.dtype == torch.float64 for part in self.parts for parameter in part.parameters)
        return torch.float64 if is_double else torch.float32

    def _materialised(self, group: int) -> Gradient:
        stacks = (part.stack(range(group, group + 1)) for part in self.parts)
        return Gradient((parameter, stack[0]) for some in stacks for parameter, stack in some.items())

    def _guarded(self, squares: Tensor, mass: Tensor) -> Tensor:
        if not self.groups.can_branch:
            # One margin for the rounding of the ghost norms, and one for that of the weighted sum.
            eps = torch.finfo(mass.dtype).eps
            return (squares + 16 * eps * mass).sqrt() + 2 * product_rounding(mass) * mass.sqrt()
        self._cancelled = (squares < CANCELLED * mass).nonzero().flatten().tolist()
        norms = squares.sqrt()
        for group in self._cancelled:
            norms[group] = self._materialised(group).norm()
        return norms


class ApproximatePass(Pass):
    """Norms with BatchNorm's statistics held constant; then one true backward pass of the weighted losses."""

    parameters: Sequence[Tensor]

    def weighted_sum(self, weights: Tensor) -> Gradient:
        self.parts = []  # makes room
        with full_precision(self.losses):
            total, by_example = Gradient(), self.groups.in_engines_order(weights)[self.groups.ids]
            total.add(gradient_of(self.losses, self.parameters, by_example))
            return total


def forward(
    model: Callable[[Any], Any],
    inputs: Any,
    targets: Any,
    loss: Loss,
    groups: Groups,
    parameters: Sequence[Tensor],
    one_pass: bool = True,
    approximate: bool = False,
) -> Pass:
    """Runs the model forward and backward. Without `one_pass`, every parameter takes the slow way."""
    with torch.enable_grad(), Watch() as watch:
        logits = model(inputs)
        losses = loss(logits, targets)
    graph = Graph(checked_losses(losses, len(groups.ids)), parameters)
    done = Pass(logits, losses, groups, [])
    if groups.count == 1 or len(losses) == 1:
        with full_precision(losses):
            done.parts = [OneGroup(parameters, losses, groups)]
    else:
        trace = Trace(graph, watch, len(losses), hold_statistics=approximate)
        if trace.held:
            done = ApproximatePass(logits, losses, groups, [])
            done.parameters = parameters
        done.parts, done.slowdown = _parts(losses, groups, trace, one_pass)
    done.sparse = graph.sparse_parameters
    done.reached = set(graph.parameters.values())
    done.outside = graph.other_leaves - watch.new_leaves
    return done


def _parts(losses: Tensor, groups: Groups, trace: Trace, one_pass: bool) -> tuple[list[Part], Slowdown | None]:
    if not one_pass:
        trace.block(trace.graph.root[0], "the loop was asked for")
    with full_precision(losses), statistics_held(trace.held):
        terms = collect_terms(losses, groups, trace, keep_graph=bool(trace.held or trace.slow_parameters()))
        parts = list(parts_of(terms, trace, groups))
    slow = trace.slow_parameters()
    if slow:
        parts.append(Looped(list(slow), losses, trace, groups))
        return parts, Slowdown(next(iter(slow.values())), list(slow)) if one_pass else None
    heavy = heavy_shared_parameters(trace, groups)
    return parts, Slowdown("all examples share a large tensor that is computed from them", heavy) if heavy else None
