"""Adds up a step's micro-batches and processes, and then weights each group. The runner and the library both use it.

A step consists of *pieces*, which are computed one at a time. A group that lies in one piece is weighted there. A
group that is *split* over several pieces or processes must have its gradient summed first, since its weight depends
on the norm of the sum. A group's *place* is its index among the groups that are present in the step.

`JointGradients` takes one of three routes:
- `sum_in_turn` serves weights that depend only on a group's own norm, as PCNSGD's do. It visits the pieces once.
- `at_once` serves weights that depend on several groups. It holds all their gradients in a `matrix`.
- Where that matrix would not fit, `at_once` gives a `TwoVisits`, which computes every piece twice.

The usual step is a single piece. Both methods then only compute that piece, and nothing else in this file runs.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.engine import Pass
from pcngd.gradients.gradient import Gradient
from pcngd.gradients.matrix import GradientMatrix, zero_matrix
from pcngd.gradients.pieces import OneGradient, Piece, RunningSum, as_index, index_tensor
from pcngd.gradients.replay import Snapshot
from pcngd.gradients.weighting import GroupGradients, Weigh

# Whole gradients are held up to this many numbers at a time (1 GiB in fp32), or two by two in a larger model.
MAX_NUMBERS = 2**28

AllReduce = Callable[[Tensor], Any]


class JointGradients:
    """The gradients g_l of a step's groups, summed over all its pieces and processes.

    Args:
        pieces: this process's parts of the step.
        count: the number of groups in the whole step.
        split: the places of the groups that lie in several pieces or on several processes, in rising order.
        parameters: the trainable ones.
        all_reduce: sums a tensor over the processes, in place. None means one process.
        approximate: the pieces estimate their norms under BatchNorm, and only their weighted sums are true gradients.
        buffers: gives the model's buffers, which a piece that runs twice must move only once.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        count: int,
        split: Sequence[int],
        parameters: list[Tensor],
        all_reduce: AllReduce | None = None,
        approximate: bool = False,
        buffers: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        self.pieces = pieces
        self.count = count
        self.split = split
        self.parameters = parameters
        self.all_reduce = all_reduce
        self.approximate = approximate
        self.buffers = buffers
        self.device = parameters[0].device
        self.is_one_piece = len(pieces) == 1 and all_reduce is None
        self.may_repeat = bool(split) and len(split) > self.rows_at_a_time()
        self._snapshots: dict[Piece, Snapshot] = {}
        self._held: dict[Piece, Pass | OneGradient] = {}  # at most one

    def sum_in_turn(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        """Σ_l w_l·g_l and the norms, where `weigh` gets a few groups at a time. Memory does not grow with them."""
        if self.is_one_piece or (self.approximate and self.split):
            groups = self.at_once()
            weights = weigh(groups.norms, slice(0, self.count))
            return groups.weighted_sum(weights), groups.norms
        return self.visit_pieces(weigh, self.split)

    def at_once(self) -> GroupGradients:
        """All groups together, for weights that depend on several of them."""
        if self.is_one_piece:
            return self.pieces[0].compute()
        if self.count <= self.rows_at_a_time() and not self.approximate:
            return self.matrix()
        self.may_repeat = True
        return TwoVisits(self)

    def matrix(self, numbers: Tensor | None = None, height: int | None = None) -> GradientMatrix:
        """The group at place l fills row `numbers[l]` of `height` rows. By default, it fills row l."""
        if numbers is None:
            numbers = torch.arange(self.count, device=self.device)
        rows, columns = zero_matrix(height or self.count, self.parameters)
        for piece in self.pieces:
            members = range(len(piece.places))
            self._add_to_rows(piece, members, rows, columns, numbers[as_index(piece.places, self.device)])
        return self._over_processes(rows)

    def rows_at_a_time(self) -> int:
        return max(2, MAX_NUMBERS // sum(parameter.numel() for parameter in self.parameters))

    def blocks_of_pieces(self, split: Sequence[int]) -> list[set[int]]:
        """The split groups are summed in blocks. These are the blocks for which each piece is computed."""
        block_size = self.rows_at_a_time()
        block_of = {place: index // block_size for index, place in enumerate(split)}
        return [{block_of[place] for place in piece.places if place in block_of} or {0} for piece in self.pieces]

    def visit_pieces(self, weigh: Weigh | None, split: Sequence[int]) -> tuple[Gradient, Tensor]:
        """Σ_l w_l·g_l and the norms. The groups of `split` are summed before they are weighted."""
        local_sum = RunningSum(weigh, self.count, self.device)
        if split:
            split_sum = self._sum_blocks(split, local_sum)
        else:
            for piece in self.pieces:
                self._finish(piece, range(len(piece.places)), local_sum)
        if self.all_reduce and len(split) < self.count:
            local_sum.total = summed_over_processes(local_sum.total, self.parameters, self.all_reduce)
            self.all_reduce(local_sum.norms)
        if split:
            local_sum.include(split_sum.total)
            local_sum.norms += split_sum.norms
        return local_sum.total, local_sum.norms

    def _sum_blocks(self, split: Sequence[int], local_sum: RunningSum) -> RunningSum:
        """Returns the split groups' sum. A piece's other groups join `local_sum` with its last block."""
        split_sum = RunningSum(local_sum.weigh, self.count, self.device)
        split_places = set(split)
        block_size = self.rows_at_a_time()
        blocks_of_pieces = self.blocks_of_pieces(split)
        for number, first in enumerate(range(0, len(split), block_size)):
            block = split[first : first + block_size]
            row_of = {place: row for row, place in enumerate(block)}
            rows, columns = zero_matrix(len(block), self.parameters)
            for piece, blocks in zip(self.pieces, blocks_of_pieces, strict=True):
                in_block = [member for member, place in enumerate(piece.places) if place in row_of]
                if in_block:
                    row_numbers = index_tensor([row_of[piece.places[member]] for member in in_block], self.device)
                    self._add_to_rows(piece, in_block, rows, columns, row_numbers)
                unsplit = [member for member, place in enumerate(piece.places) if place not in split_places]
                if unsplit and number == max(blocks):
                    self._finish(piece, unsplit, local_sum)
            split_sum.add(self._over_processes(rows), block, range(len(block)))
            del rows, columns  # before the next block's are made
        return split_sum

    def _finish(self, piece: Piece, members: Sequence[int], running_sum: RunningSum) -> None:
        """Weights the piece's groups with the indices `members`, which lie in no other piece."""
        running_sum.add(self._computed(piece), [piece.places[member] for member in members], members)
        if running_sum.weigh:
            self._held.clear()  # a weighted sum uses up the engine's pass

    def _add_to_rows(
        self, piece: Piece, members: Sequence[int], matrix: Tensor, columns: dict[Tensor, Tensor], rows: Tensor
    ) -> None:
        """Adds the gradients of the piece's groups `members` to these `rows` of a matrix. `columns` are its views."""
        gradients = self._computed(piece)
        are_few = 2 * len(members) <= len(piece.places)
        if isinstance(gradients, OneGradient) or are_few:
            for member, row in zip(members, rows.split(1), strict=True):
                for parameter, part in gradients.gradient(member).items():
                    column = columns[parameter]
                    column.index_add_(0, row, part.to_dense().reshape(1, -1).to(column.dtype))
        elif set(self.split).isdisjoint(piece.places):  # no other piece adds to these rows
            gradients.write_rows(columns, rows)
        else:
            piece_matrix, piece_columns = zero_matrix(len(piece.places), self.parameters)
            gradients.write_rows(piece_columns, torch.arange(len(piece.places), device=self.device))
            matrix.index_add_(0, rows, piece_matrix[as_index(members, self.device)])

    def _computed(self, piece: Piece) -> Pass | OneGradient:
        """A piece that is computed again gets the same random draws and buffers as the first time."""
        if piece in self._held:
            return self._held[piece]
        self._held.clear()  # before the next forward pass
        if piece in self._snapshots:
            with self._snapshots[piece].restored():
                self._held[piece] = piece.compute()
            return self._held[piece]
        if self.may_repeat:
            self._snapshots[piece] = Snapshot(self.parameters[0], self.buffers())
        self._held[piece] = piece.compute()
        return self._held[piece]

    def _over_processes(self, rows: Tensor) -> GradientMatrix:
        if self.all_reduce:
            self.all_reduce(rows)
        return GradientMatrix(rows, self.parameters)


class TwoVisits:
    """Groups that cannot all be held: one visit to the pieces gives their norms, and another their weighted sum."""

    def __init__(self, joint: JointGradients) -> None:
        self.joint = joint
        _, self.norms = joint.visit_pieces(None, joint.split)

    def gram(self) -> Tensor:
        return self.joint.matrix().gram()

    def weighted_sum(self, weights: Tensor) -> Gradient:
        # Approximate group gradients serve only for their norms. The sum takes each piece's true backward pass.
        split = () if self.joint.approximate else self.joint.split
        total, _ = self.joint.visit_pieces(lambda norms, places: weights[places], split)
        return total


def summed_over_processes(gradient: Gradient, parameters: list[Tensor], all_reduce: AllReduce) -> Gradient:
    vector = gradient.flat(parameters)
    all_reduce(vector)
    return Gradient.from_flat(vector, parameters)
