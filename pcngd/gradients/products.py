"""The share of a weight whose gradient is a sum of outer products, Σ δ_i a_iᵀ."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor

from pcngd.gradients.groups import Block, Groups
from pcngd.gradients.shares import squared_norms

# What writing one number and reading it back twice costs, in multiply-adds: in the cache, and beyond it.
CACHED_COST, STORED_COST, CACHE = 16, 80, 2**22
# Temporary matrices are made this many numbers at a time: a CPU's cache, a GPU's appetite.
CPU_WORKSPACE, GPU_WORKSPACE = 2**21, 2**26


class Factors(ABC):
    """A layer's inputs a and output gradients δ, with one row for each example.

    An example gives `positions` outer products (a convolution's patches, a sequence's tokens) of
    `fan_out` by `fan_in` numbers.
    """

    inputs: Tensor
    deltas: Tensor
    positions: int
    fan_in: int
    fan_out: int
    has_gram_form = True

    @abstractmethod
    def patches(self, inputs: Tensor) -> Tensor:
        """Rows of `self.inputs` as a matrix of `fan_in` columns."""

    def to_weight(self, gradients: Tensor) -> Tensor:
        """(…, fan_out, fan_in) matrices in the shape of the weight."""
        return gradients

    def matrices(self, inputs: Tensor, deltas: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
        return self.patches(inputs).reshape(tiles, -1, self.fan_in), deltas.reshape(tiles, -1, self.fan_out)

    def form(self, inputs: Tensor, deltas: Tensor, tiles: int) -> Tensor:
        """The (fan_out, fan_in) gradient of each of `tiles` equal runs of these rows."""
        patches, deltas = self.matrices(inputs, deltas, tiles)
        return deltas.mT @ patches

    def rows_at_once(self, tile_size: int) -> int:
        workspace = CPU_WORKSPACE if self.inputs.is_cpu else GPU_WORKSPACE
        # A large weight is itself the larger temporary, and should be written only once.
        return max(1, max(workspace, 4 * self.fan_in * self.fan_out) // (self.positions * self.fan_in))


class Products:
    """Forms the gradients of large groups, and takes the norms of small ones from Gram matrices.

    The Gram form is ‖Σ_i δ_i a_iᵀ‖² = Σ_ij (δ_i·δ_j)(a_i·a_j). It never builds the gradient.
    """

    def __init__(self, factors: Factors, groups: Groups, must_form: bool) -> None:
        self.factors, self.groups = factors, groups
        self.squared_norms = groups.ids.new_zeros(groups.count, dtype=torch.float64)
        self.gram_mass: Tensor | None = None
        self.formed: list[tuple[Tensor, Tensor]] = []  # group numbers, and their gradients
        self.unformed: tuple[Tensor, Tensor, Tensor] | None = None  # inputs, deltas, group numbers
        may_skip = factors.has_gram_form and not must_form
        if factors.positions == 1 and len(groups.blocks) > 2 and self._is_tiny():
            self._take_single_examples()
        elif groups.filled is None:
            self._take_whole_groups(may_skip)
        elif may_skip and self._gram_is_cheaper(len(groups.ids), len(groups.blocks[0].groups)):
            self._take_masked_gram()
        else:
            self._take_padded_tiles()
        for numbers, gradients in self.formed:
            self.squared_norms.index_add_(0, numbers, squared_norms(gradients))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        factors = self.factors
        weights = weights.to(factors.deltas.dtype)
        if self.unformed is None:
            total = weights.new_zeros(factors.fan_out * factors.fan_in)
        else:
            inputs, deltas, ids = self.unformed
            total = self._form_one(inputs, deltas * weights[ids].view(-1, *[1] * (deltas.ndim - 1))).flatten()
        for numbers, gradients in self.formed:
            total[None].addmm_(weights[numbers][None], gradients.flatten(1))
        return factors.to_weight(total.view(factors.fan_out, factors.fan_in))

    def stacked(self) -> Tensor:
        assert self.unformed is None, "ask for must_form"
        stack = self.factors.deltas.new_zeros(self.groups.count, self.factors.fan_out, self.factors.fan_in)
        for numbers, gradients in self.formed:
            stack.index_copy_(0, numbers, gradients)
        return self.factors.to_weight(stack)

    def _gram_is_cheaper(self, rows: int, gradients: int) -> bool:
        factors = self.factors
        weights = factors.fan_in * factors.fan_out
        gram = (rows * factors.positions) ** 2 * (factors.fan_in + factors.fan_out + STORED_COST)
        return gram < gradients * weights * (CACHED_COST if self.groups.count * weights < CACHE else STORED_COST)

    def _take_whole_groups(self, may_skip: bool) -> None:
        small = [block for block in self.groups.blocks if may_skip and self._gram_is_cheaper(block.size, 1)]
        large = self.groups.blocks[: len(self.groups.blocks) - len(small)]
        self.formed = list(self._form_tiles(large))
        if not small:
            return
        self.gram_mass = torch.zeros_like(self.squared_norms)
        for block, inputs, deltas in self._tiles(small):
            terms = self._gram_terms(inputs, deltas, len(block.groups))
            self.squared_norms.index_add_(0, block.groups, terms.sum((1, 2)).double())
            self.gram_mass.index_add_(0, block.groups, terms.diagonal(0, 1, 2).sum(1).double())
        inputs, deltas, ids = (
            self.groups.take(rows, small[0].start, small[-1].stop)
            for rows in (self.factors.inputs, self.factors.deltas, self.groups.ids)
        )
        self.unformed = inputs, deltas, ids

    def _is_tiny(self) -> bool:
        return (
            self.factors.has_gram_form
            and len(self.groups.ids) * self.factors.fan_in * self.factors.fan_out < CPU_WORKSPACE
        )

    def _take_single_examples(self) -> None:
        """For a tiny weight, one product for each example costs less than a call for each block."""
        patches, deltas = self.factors.matrices(self.factors.inputs, self.factors.deltas, len(self.groups.ids))
        self._keep_all(self.groups.add_up(deltas.mT * patches))

    def _keep_all(self, stack: Tensor) -> None:
        self.formed = [(torch.arange(len(stack), device=stack.device), stack)]

    def _take_masked_gram(self) -> None:
        factors, ids = self.factors, self.groups.ids
        terms = self._gram_terms(factors.inputs, factors.deltas, 1)[0]
        pairs = terms.view(len(ids), factors.positions, len(ids), factors.positions).sum((1, 3))
        self.squared_norms = self.groups.add_up((pairs * (ids[:, None] == ids)).sum(1))
        self.gram_mass = self.groups.add_up(terms.diagonal().reshape(len(ids), -1).sum(1))
        self.unformed = factors.inputs, factors.deltas, ids

    def _take_padded_tiles(self) -> None:
        count = self.groups.count
        stack = self.factors.deltas.new_zeros(count, self.factors.fan_out, self.factors.fan_in)
        for numbers, gradients in self._form_tiles(self.groups.blocks):
            stack.index_add_(0, numbers, gradients)
        self._keep_all(stack)

    def _gram_terms(self, inputs: Tensor, deltas: Tensor, tiles: int) -> Tensor:
        patches, deltas = self.factors.matrices(inputs, deltas, tiles)
        if not self.groups.can_branch:
            patches, deltas = patches.double(), deltas.double()
        return (patches @ patches.mT).mul_(deltas @ deltas.mT)

    def _form_tiles(self, blocks: Iterable[Block]) -> Iterator[tuple[Tensor, Tensor]]:
        for block, inputs, deltas in self._tiles(blocks):
            tiles = len(block.groups)
            yield (
                block.groups,
                self.factors.form(inputs, deltas, tiles) if tiles > 1 else self._form_one(inputs, deltas),
            )

    def _form_one(self, inputs: Tensor, deltas: Tensor) -> Tensor:
        most = self.factors.rows_at_once(len(inputs))
        return _add(self.factors.form(*rows, 1) for rows in zip(inputs.split(most), deltas.split(most), strict=True))

    def _tiles(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, Tensor, Tensor]]:
        take, factors = self.groups.take, self.factors
        for block in blocks:
            for part in block.split(factors.rows_at_once(block.size)):
                yield part, take(factors.inputs, part.start, part.stop), take(factors.deltas, part.start, part.stop)


def _add(parts: Iterable[Tensor]) -> Tensor:
    return reduce(Tensor.add_, parts)
