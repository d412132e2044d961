"""The group gradients of a weight whose gradient is a sum of outer products, Σ_i δ_i a_iᵀ."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.gradients.groups import Groups
from pcngd.gradients.precision import squared_norms, upcast
from pcngd.gradients.terms import Squares, Term


@dataclass(frozen=True)
class Costs:
    """What things cost on a kind of device, in multiply-adds. They choose the way, and never change the result."""

    call: int  # the fixed cost of one more batched product, with the calls around it
    cached: int  # writing a number and reading it back twice, while it fits the cache,
    stored: int  # and beyond it
    cache: int  # in numbers
    workspace: int  # temporary matrices are made this many numbers at a time


CPU = Costs(call=2**20, cached=16, stored=80, cache=2**22, workspace=2**21)
GPU = Costs(call=2**30, cached=80, stored=80, cache=0, workspace=2**26)


class Factors(ABC):
    """A layer's inputs a and output gradients δ, with one row for each example.

    An example gives `positions` outer products (a convolution's patches, a sequence's tokens) of
    `fan_out` by `fan_in` numbers.
    """

    inputs: Tensor
    grad_outputs: Tensor
    positions: int
    fan_in: int
    fan_out: int
    has_ghost_norm = True

    @property
    def costs(self) -> Costs:
        return CPU if self.inputs.is_cpu else GPU

    def patches(self, inputs: Tensor) -> Tensor:
        """Rows of `self.inputs`, with `fan_in` numbers for each position."""
        return inputs

    @abstractmethod
    def to_weight(self, gradients: Tensor) -> Tensor:
        """(…, fan_out, fan_in) matrices in the shape of the weight."""

    def joined(self, others: Sequence["Factors"]) -> "Factors | None":
        return None

    def matrices(self, inputs: Tensor, grad_outputs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return self.patches(inputs).reshape(count, -1, self.fan_in), grad_outputs.reshape(count, -1, self.fan_out)

    def form(self, inputs: Tensor, grad_outputs: Tensor, count: int) -> Tensor:
        """The (fan_out, fan_in) gradient of each of `count` equal runs of these rows."""
        patches, grad_outputs = self.matrices(inputs, grad_outputs, count)
        return (grad_outputs[0].T @ patches[0])[None] if count == 1 else torch.bmm(grad_outputs.mT, patches)

    def rows_at_once(self, group_size: int) -> int:
        # A large weight is itself the larger temporary, and should be written only once.
        return max(1, max(self.costs.workspace, 4 * self.fan_in * self.fan_out) // (self.positions * self.fan_in))


class Product(Term):
    """Materialises the gradients of large groups, and takes ghost norms of the small ones.

    A ghost norm is ‖Σ_i δ_i a_iᵀ‖² = Σ_ij (δ_i·δ_j)(a_i·a_j). It never builds the gradient.
    """

    def __init__(self, factors: Factors, groups: Groups) -> None:
        self.factors, self.groups, self.costs = factors, groups, factors.costs
        self.size = factors.fan_in * factors.fan_out
        self.ghosts = range(groups.count)
        self.formed: list[tuple[range, Tensor]] = []
        self.formed_squares: list[Tensor] = []

    def joined(self, others: Sequence[Term]) -> Term | None:
        factors = [other.factors for other in others if isinstance(other, Product)]
        together = self.factors.joined(factors) if len(factors) == len(others) else None
        return None if together is None else Product(together, self.groups)

    def materialise(self) -> None:
        large = self._count_large_groups()
        self.ghosts = range(large, self.groups.count)
        for groups, gradients in self._form(range(large)):
            self.formed.append((groups, gradients))
            self.formed_squares.append(squared_norms(gradients))
        if not self.ghosts:
            del self.factors.inputs, self.factors.grad_outputs

    def squares(self) -> Squares:
        if not self.ghosts:
            return Squares(_cat(self.formed_squares))
        if self.groups.sizes is None:
            return self._masked_ghost_norms()
        squares, masses = list(self.formed_squares), []
        for groups, inputs, grad_outputs in self._blocks(self.ghosts):
            overlaps = self._overlaps(inputs, grad_outputs, len(groups))
            squares.append(overlaps.sum((1, 2)))
            masses.append(overlaps.diagonal(0, 1, 2).sum(1))
        return Squares(_cat(squares), F.pad(_cat(masses), (self.ghosts.start, 0)))

    def stack(self, groups: range) -> Tensor:
        parts = [
            gradients[max(0, groups.start - held.start) : groups.stop - held.start]
            for held, gradients in self.formed
            if held.start < groups.stop and groups.start < held.stop
        ]
        parts += [gradients for _, gradients in self._form(range(max(groups.start, self.ghosts.start), groups.stop))]
        return self.factors.to_weight(_cat(parts))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = self._weighted_ghosts(weights).view(1, -1) if self.ghosts else None
        for groups, gradients in self.formed:
            own, rows = weights[None, groups.start : groups.stop].to(gradients.dtype), gradients.flatten(1)
            total = own @ rows if total is None else total.addmm_(own, rows)
        assert total is not None
        return self.factors.to_weight(total.view(self.factors.fan_out, self.factors.fan_in))

    def _count_large_groups(self) -> int:
        factors, groups, costs = self.factors, self.groups, self.costs
        storing = self.size * (costs.cached if groups.count * self.size < costs.cache else costs.stored)
        if not factors.has_ghost_norm or groups.count * storing < costs.call:
            return groups.count

        def ghost_cost(examples: int) -> int:
            return (examples * factors.positions) ** 2 * (factors.fan_in + factors.fan_out + costs.stored)

        if groups.sizes is None:
            return 0 if ghost_cost(len(groups.ids)) < len(groups.ids) * storing else groups.count

        def prefers_ghost(examples: int) -> bool:
            # A gradient that outgrows its factors would raise the peak of memory.
            outgrows = self.size > 1.5 * examples * factors.positions * (factors.fan_in + factors.fan_out)
            return ghost_cost(examples) < storing or (outgrows and groups.count * self.size > costs.workspace)

        return bisect_left(groups.sizes, True, key=prefers_ghost)

    def _blocks(self, groups: range) -> Iterator[tuple[range, Tensor, Tensor]]:
        factors = self.factors
        row_cost = factors.positions * (self.size + self.costs.cached * (factors.fan_in + factors.fan_out))
        threads = torch.get_num_threads() if factors.inputs.is_cpu else 1
        for block in self.groups.blocks(groups, max_padding=self.costs.call // row_cost):
            is_heavy = block.size * row_cost > self.costs.call
            for part in block.split(factors.rows_at_once(block.size), threads if is_heavy else 1):
                yield part.groups, part.take(factors.inputs), part.take_without_padding(factors.grad_outputs)

    def _form(self, groups: range) -> Iterator[tuple[range, Tensor]]:
        if not groups:
            return
        if self.groups.sizes is None:
            yield groups, self._form_by_example()[groups.start : groups.stop]
            return
        for some, inputs, grad_outputs in self._blocks(groups):
            if len(some) == 1:
                yield some, self._form_one(inputs, grad_outputs)
            else:
                yield some, self._form_several(inputs, grad_outputs, len(some))

    def _form_several(self, inputs: Tensor, grad_outputs: Tensor, count: int) -> Tensor:
        if inputs.is_cpu:  # a GPU multiplies halves many times faster, and adds them in fp32 all the same
            inputs, grad_outputs = upcast(inputs), upcast(grad_outputs)
        return upcast(self.factors.form(inputs.to(grad_outputs.dtype), grad_outputs, count))

    def _form_one(self, inputs: Tensor, grad_outputs: Tensor) -> Tensor:
        most = self.factors.rows_at_once(len(inputs))
        if len(inputs) <= most:
            return self._form_several(inputs, grad_outputs, 1)
        chunks = zip(inputs.split(most), grad_outputs.split(most), strict=True)
        return reduce(Tensor.add_, (self._form_several(*chunk, 1) for chunk in chunks))

    def _form_by_example(self) -> Tensor:
        factors = self.factors
        most = min(factors.rows_at_once(1), max(1, self.costs.workspace // self.size))
        sums = upcast(factors.grad_outputs.new_zeros(self.groups.count, factors.fan_out, factors.fan_in))
        chunks = (rows.split(most) for rows in (self.groups.ids, factors.inputs, factors.grad_outputs))
        for ids, inputs, grad_outputs in zip(*chunks, strict=True):
            sums.index_add_(0, ids, self._form_several(inputs, grad_outputs, len(ids)))
        return sums

    def _overlaps(self, inputs: Tensor, grad_outputs: Tensor, count: int) -> Tensor:
        """(δ_i·δ_j)(a_i·a_j), within each of `count` equal runs of these rows."""
        patches, grad_outputs = self.factors.matrices(upcast(inputs), upcast(grad_outputs), count)
        return torch.bmm(patches, patches.mT).mul_(torch.bmm(grad_outputs, grad_outputs.mT))

    def _masked_ghost_norms(self) -> Squares:
        ids, positions = self.groups.ids, self.factors.positions
        overlaps = self._overlaps(self.factors.inputs, self.factors.grad_outputs, 1)[0]
        pairs = overlaps.view(len(ids), positions, len(ids), positions).sum((1, 3))
        own = overlaps.diagonal().reshape(len(ids), positions).sum(1)
        return Squares(self.groups.add_up((pairs * (ids[:, None] == ids)).sum(1)), self.groups.add_up(own))

    def _weighted_ghosts(self, weights: Tensor) -> Tensor:
        """One ordinary weight gradient, with the rows of δ scaled."""
        rows = [self.factors.inputs, self.factors.grad_outputs, self.groups.ids]
        if self.ghosts.start:
            rows = [self.groups.from_group(self.ghosts.start, values) for values in rows]
        inputs, grad_outputs, ids = upcast(rows[0]), upcast(rows[1]), rows[2]
        scales = weights.to(grad_outputs.dtype).index_select(0, ids).view(-1, *[1] * (inputs.ndim - 1))
        if inputs.numel() < grad_outputs.numel():
            return self._form_one(inputs * scales, grad_outputs)
        return self._form_one(inputs, grad_outputs * scales)


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
