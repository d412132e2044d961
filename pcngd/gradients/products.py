"""The group gradients of a weight whose gradient is a sum of outer products, Σ_i δ_i a_iᵀ."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.gradients.costs import Costs, costs_for, matrix_products
from pcngd.gradients.groups import Groups, consecutive_groups
from pcngd.gradients.precision import inner_products, product_rounding, squared_norms, upcast
from pcngd.gradients.terms import Squares, Term

# All groups' gradients of one weight may always take this many numbers, however small its factors are.
HARMLESS_NUMBERS = 2**21
# Rows that are scaled in fp16 are first brought to this largest entry, in order to use its narrow range.
FP16_PEAK = 2.0**14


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
        return costs_for(self.grad_outputs)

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
        return matrix_products(grad_outputs.mT, patches)

    def rows_at_once(self, group_size: int) -> int:
        # A large weight is itself the larger temporary, and should be written only once.
        return max(1, max(self.costs.workspace, 4 * self.fan_in * self.fan_out) // (self.positions * self.fan_in))


class Product(Term):
    """Materialises the gradients of large groups, and takes ghost norms of the small ones.

    A ghost norm is ‖Σ_i δ_i a_iᵀ‖² = Σ_ij (δ_i·δ_j)(a_i·a_j). It never builds the gradient. We call the terms of
    that sum overlaps. Between the rows of two groups, they add up to the inner product of the groups' gradients.
    """

    def __init__(self, factors: Factors, groups: Groups) -> None:
        self.factors = factors
        self.groups = groups
        self.costs = factors.costs
        self.size = factors.fan_in * factors.fan_out
        self.ghosts = range(groups.count)  # the groups that are not materialised
        self.held = groups  # those whose rows the factors still hold, numbered from `ghosts.start`
        self.formed: list[tuple[range, Tensor]] = []
        self.formed_squares: list[Tensor] = []

    def joined(self, others: Sequence[Term]) -> Term | None:
        factors = [other.factors for other in others if isinstance(other, Product)]
        together = self.factors.joined(factors) if len(factors) == len(others) else None
        return None if together is None else Product(together, self.groups)

    def materialise(self) -> None:
        large = self._count_large_groups()
        for groups, gradients in self._form(range(large)):
            self.formed.append((groups, gradients))
            self.formed_squares.append(squared_norms(gradients))
        self.ghosts = range(large, self.groups.count)
        factors = self.factors
        if not self.ghosts:
            del factors.inputs, factors.grad_outputs
        elif large:
            factors.inputs = self.groups.from_group(large, factors.inputs)
            factors.grad_outputs = self.groups.from_group(large, factors.grad_outputs)
            self.held = consecutive_groups(self.groups.sizes[large:], self.groups.ids.device)

    def squares(self) -> Squares:
        if not self.ghosts:
            return Squares(_cat(self.formed_squares))
        squares = list(self.formed_squares)
        masses = []
        for patches, grad_outputs in self._ghost_matrices():
            overlaps = matrix_products(patches, patches.mT).mul_(matrix_products(grad_outputs, grad_outputs.mT))
            squares.append(overlaps.sum((1, 2)))
            masses.append(torch.linalg.vector_norm(overlaps, 1, (1, 2)))
        mass = F.pad(_cat(masses), (self.ghosts.start, 0))
        return Squares(_cat(squares), mass, product_rounding(patches))

    def gram(self, without_ghosts: bool) -> Tensor:
        if self.formed or without_ghosts or not self._are_overlaps_cheaper():
            return self._gram_from_gradients()
        return self._gram_from_overlaps()

    def stack(self, groups: range) -> Tensor:
        parts = [
            gradients[max(0, groups.start - some.start) : groups.stop - some.start]
            for some, gradients in self.formed
            if some.start < groups.stop and groups.start < some.stop
        ]
        parts += [gradients for _, gradients in self._form(range(max(groups.start, self.ghosts.start), groups.stop))]
        return self.factors.to_weight(_cat(parts))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = self._weighted_ghosts(weights).view(1, -1) if self.ghosts else None
        for groups, gradients in self.formed:
            their_weights = weights[None, groups.start : groups.stop].to(gradients.dtype)
            if total is None:
                total = their_weights @ gradients.flatten(1)
            else:
                total.addmm_(their_weights, gradients.flatten(1))
        assert total is not None
        return self.factors.to_weight(total.view(self.factors.fan_out, self.factors.fan_in))

    def _count_large_groups(self) -> int:
        factors = self.factors
        costs = self.costs
        numbers = self.groups.count * self.size
        storing = self.size * (costs.cached if numbers < costs.cache else costs.stored)
        if not factors.has_ghost_norm or self.groups.count * storing < costs.call:
            return self.groups.count
        width = factors.fan_in + factors.fan_out
        # Gradients are held in fp32, even where the factors are in half precision.
        equal_memory = self.size * (2 if costs.has_tensor_cores else 1) / width

        def prefers_ghost(examples: int) -> bool:
            rows = examples * factors.positions
            would_raise_peak_memory = 1.5 * rows < equal_memory and numbers > HARMLESS_NUMBERS
            return rows**2 * (width + costs.overlap) < storing or would_raise_peak_memory

        return bisect_left(self.groups.sizes, True, key=prefers_ghost)

    def _blocks(self, groups: range) -> Iterator[tuple[range, Tensor, Tensor]]:
        """These groups, a few of like size at a time, with their inputs and their output gradients."""
        if not groups:
            return
        factors = self.factors
        row_cost = factors.positions * (self.size + self.costs.cached * (factors.fan_in + factors.fan_out))
        threads = torch.get_num_threads() if factors.inputs.is_cpu else 1
        first = self.ghosts.start
        for block in self.held.blocks(range(groups.start - first, groups.stop - first), self.costs.call // row_cost):
            is_heavy = block.size * row_cost > self.costs.call
            for part in block.split(factors.rows_at_once(block.size), threads if is_heavy else 1):
                some = range(first + part.groups.start, first + part.groups.stop)
                yield some, part.take(factors.inputs), part.take_without_padding(factors.grad_outputs)

    def _operands(self, inputs: Tensor, grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
        grad_outputs = self.costs.operand(grad_outputs)
        return inputs.to(grad_outputs.dtype), grad_outputs

    def _ghost_matrices(self) -> Iterator[tuple[Tensor, Tensor]]:
        for groups, inputs, grad_outputs in self._blocks(self.ghosts):
            yield self.factors.matrices(*self._operands(inputs, grad_outputs), len(groups))

    def _form(self, groups: range) -> Iterator[tuple[range, Tensor]]:
        for some, inputs, grad_outputs in self._blocks(groups):
            if len(some) == 1:
                yield some, self._form_one(inputs, grad_outputs)
            else:
                yield some, self._form_several(inputs, grad_outputs, len(some))

    def _form_several(self, inputs: Tensor, grad_outputs: Tensor, count: int) -> Tensor:
        return upcast(self.factors.form(*self._operands(inputs, grad_outputs), count))

    def _form_one(self, inputs: Tensor, grad_outputs: Tensor) -> Tensor:
        examples = inputs.shape[0]
        most = self.factors.rows_at_once(examples)
        if examples <= most:
            return self._form_several(inputs, grad_outputs, 1)
        chunks = zip(inputs.split(most), grad_outputs.split(most), strict=True)
        return reduce(Tensor.add_, (self._form_several(*chunk, 1) for chunk in chunks))

    def _weighted_ghosts(self, weights: Tensor) -> Tensor:
        """One ordinary weight gradient, with each row of the smaller factor scaled by its group's weight."""
        inputs, grad_outputs = self._operands(self.factors.inputs, self.factors.grad_outputs)
        scales = weights[self.ghosts.start :].to(torch.promote_types(inputs.dtype, torch.float32))
        scales = scales.index_select(0, self.held.ids).view(-1, *[1] * (inputs.ndim - 1))
        if inputs.dtype == torch.float16:
            peaks = torch.linalg.vector_norm(grad_outputs, torch.inf, tuple(range(1, inputs.ndim)), keepdim=True)
            unit = (peaks * scales).abs_().amax().clamp(min=1e-20) / FP16_PEAK
            return self._form_one(inputs, _scaled(grad_outputs, scales / unit)).mul_(unit)
        if inputs.numel() < grad_outputs.numel():
            return self._form_one(_scaled(inputs, scales), grad_outputs)
        return self._form_one(inputs, _scaled(grad_outputs, scales))

    def _are_overlaps_cheaper(self) -> bool:
        """For the Gram matrix, which needs the overlaps of every two rows of the batch."""
        factors = self.factors
        count = self.groups.count
        rows = len(self.groups.ids_on_host) * factors.positions
        pairs = rows * min(rows, (rows + self.costs.tile) // 2)
        by_overlaps = pairs * (factors.fan_in + factors.fan_out + self.costs.overlap)
        return by_overlaps < self.size * (rows + count * (self.costs.cached + count))

    def _gram_from_overlaps(self) -> Tensor:
        """The overlaps are symmetric, so each tile of examples meets only itself and the later examples."""
        factors = self.factors
        patches, grad_outputs = factors.matrices(*self._operands(factors.inputs, factors.grad_outputs), 1)
        examples = len(self.groups.ids_on_host)
        positions = factors.positions
        step = max(1, self.costs.tile // positions)
        pairs = upcast(patches.new_zeros(examples, examples))
        for first in range(0, examples, step):
            tile = slice(first * positions, (first + step) * positions)
            overlaps = matrix_products(patches[:, tile], patches[:, tile.start :].mT)
            overlaps *= matrix_products(grad_outputs[:, tile], grad_outputs[:, tile.start :].mT)
            by_example = overlaps.view(-1, positions, examples - first, positions)
            pairs[first : first + step, first:] = by_example.sum(1).sum(2)
        symmetric = pairs.triu() + pairs.triu(1).T
        return self.groups.add_up(self.groups.add_up(symmetric).T)

    def _gram_from_gradients(self) -> Tensor:
        """All groups' gradients are built for a few of the layer's outputs at a time, and each entry once."""
        ghosts = list(self._ghost_matrices())
        step = max(1, self.costs.workspace // (self.groups.count * self.factors.fan_in))

        def gram_of(outputs: slice) -> Tensor:
            parts = [gradients[:, outputs] for _, gradients in self.formed]
            parts += [matrix_products(grad_outputs[..., outputs].mT, patches) for patches, grad_outputs in ghosts]
            return inner_products(_cat(parts))

        grams = (gram_of(slice(first, first + step)) for first in range(0, self.factors.fan_out, step))
        return reduce(Tensor.add_, grams)


def _scaled(rows: Tensor, scales: Tensor) -> Tensor:
    """In the rows' own precision, rounded once."""
    return torch.mul(rows, scales, out=torch.empty_like(rows))


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
