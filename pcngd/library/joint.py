"""Several batches as one: the micro-batches of a step, on one process or on several.

A group that lies in one of them is finished there, as in a lone batch. A group that is *split* over
several has its gradient summed before it is weighed, and only so many of those are held at a time.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pcngd.gradients.gradient import Gradient
from pcngd.gradients.matrix import GradientMatrix, zero_matrix
from pcngd.gradients.weighting import GroupGradients
from pcngd.library import misuse
from pcngd.library.local import LocalBatch
from pcngd.library.replay import Draws
from pcngd.library.replicas import Replicas

# Split groups are summed this many numbers at a time (1 GiB in fp32), or two by two in a larger model.
MAX_NUMBERS = 2**28

# From some groups' norms, and their places among the joint batch's groups, to their weights.
WeighAt = Callable[[Tensor, Tensor], Tensor]


class JointBatch:
    def __init__(
        self,
        batches: Sequence[tuple[LocalBatch, np.ndarray]],
        is_split: np.ndarray,
        parameters: list[Tensor],
        replicas: Replicas | None,
        approximate: bool,
    ) -> None:
        """Each batch comes with the places of its groups. Any group may be called split, at a price."""
        self.batches, self.is_split, self.count = batches, is_split, len(is_split)
        self.parameters, self.replicas, self.approximate = parameters, replicas, approximate
        self.at_a_time = max(2, MAX_NUMBERS // sum(parameter.numel() for parameter in parameters))
        self.draws = Draws(parameters[0])

    def sweep(self, weigh: WeighAt) -> tuple[Gradient, Tensor]:
        """The weighted sum, and the norms."""
        if self.approximate:
            return self.weighted_sum(weigh(self.norms, self._on_device(np.arange(self.count)))), self.norms
        return self._sweep(weigh, self.is_split)

    def at_once(self) -> GroupGradients:
        """Groups that are too many to hold take one sweep for their norms, and another for the sum."""
        return self._matrix(np.arange(self.count)) if self.count <= self.at_a_time and not self.approximate else self

    @cached_property
    def norms(self) -> Tensor:
        return self._sweep(lambda norms, places: torch.zeros_like(norms), self.is_split)[1]

    def gram(self) -> Tensor:
        with self.draws.again():
            return self._matrix(np.arange(self.count)).gram()

    def weighted_sum(self, weights: Tensor) -> Gradient:
        # The approximation's group gradients serve only for their norms. The sum takes each batch's one true pass.
        is_split = np.zeros_like(self.is_split) if self.approximate else self.is_split
        with self.draws.again():
            return self._sweep(lambda norms, places: weights[places], is_split)[0]

    def _sweep(self, weigh: WeighAt, is_split: np.ndarray) -> tuple[Gradient, Tensor]:
        split = np.flatnonzero(is_split)
        blocks = np.split(split, range(self.at_a_time, len(split), self.at_a_time))
        rounds = self._rounds(split)
        total, norms = Gradient(), self.parameters[0].new_zeros(self.count, dtype=torch.float64)
        own_total, own_norms = Gradient(), torch.zeros_like(norms)  # of the groups that are not split
        for index, block in enumerate(blocks):
            rows = zero_matrix(len(block), self.parameters)[0]
            for (batch, places), needed in zip(self.batches, rounds, strict=True):
                self._add_rows(rows, block, batch, places)
                if index == needed[-1] and not is_split[places].all():
                    own_total.add(self._finish(batch, places, is_split, weigh, own_norms))
                self._make_room(batch)
            if len(block):
                matrix, where = self._summed(rows), self._on_device(block)
                total.add(matrix.weighted_sum(weigh(matrix.norms, where)))
                norms.index_copy_(0, where, matrix.norms)
                del matrix
            del rows  # before the next ones are made
        if self.replicas and not is_split.all():
            own_total = Gradient.from_flat(self.replicas.all_reduce(own_total.flat(self.parameters)), self.parameters)
            self.replicas.all_reduce(own_norms)
        own_total.add(total)
        return own_total, norms + own_norms

    def _rounds(self, split: np.ndarray) -> list[np.ndarray]:
        """For each batch, the blocks of split groups in which it takes part: at least one."""
        rounds = [np.unique(np.flatnonzero(np.isin(split, places)) // self.at_a_time) for _, places in self.batches]
        if len(rounds) > 1 and max(map(len, rounds)) > 2:
            misuse.warn(
                "the gradients of the groups that these micro-batches share do not fit in memory together, so each "
                "micro-batch runs several times. The result is exact. For one run, take a larger batch in place of "
                "accumulating (with chunk_size=, if it does not fit)."
            )
        return [needed if len(needed) else np.zeros(1, int) for needed in rounds]

    def _finish(
        self, batch: LocalBatch, places: np.ndarray, is_split: np.ndarray, weigh: WeighAt, norms: Tensor
    ) -> Gradient:
        """The weighted sum of the groups that lie in this batch alone. Their norms are added to `norms`."""
        where, elsewhere = self._on_device(places), self._on_device(is_split[places])
        part, found = batch.sweep(lambda own, some: weigh(own, where[some]).masked_fill(elsewhere[some], 0))
        norms.index_add_(0, where, found.masked_fill(elsewhere, 0))
        return part.dense()

    def _matrix(self, groups: np.ndarray) -> GradientMatrix:
        rows = zero_matrix(len(groups), self.parameters)[0]
        for batch, places in self.batches:
            self._add_rows(rows, groups, batch, places)
            self._make_room(batch)
        return self._summed(rows)

    def _add_rows(self, rows: Tensor, groups: np.ndarray, batch: LocalBatch, places: np.ndarray) -> None:
        _, in_rows, in_batch = np.intersect1d(groups, places, assume_unique=True, return_indices=True)
        if len(in_rows):
            rows.index_add_(0, self._on_device(in_rows), batch.rows(in_batch))

    def _make_room(self, batch: LocalBatch) -> None:
        if len(self.batches) > 1:
            batch.release()

    def _summed(self, rows: Tensor) -> GradientMatrix:
        return GradientMatrix(self.replicas.all_reduce(rows) if self.replicas else rows, self.parameters)

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.parameters[0].device, non_blocking=True)
