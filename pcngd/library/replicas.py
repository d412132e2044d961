"""Under DistributedDataParallel, a group's gradient is summed over all processes before it is normalised."""

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from pcngd.gradients.gradient import Gradient, trainable
from pcngd.gradients.matrix import GradientMatrix, zero_matrix
from pcngd.gradients.weighting import GroupGradients, Swept, Weigh
from pcngd.library.local import LocalBatch

# The groups' gradients are exchanged this many numbers at a time.
MAX_NUMBERS = 2**28


class Replicas:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in wrapper.modules()):
            raise ValueError("SyncBatchNorm couples the processes' examples; use GroupNorm, or evaluation mode")
        self.process_group, self.parameters = wrapper.process_group, trainable(wrapper)

    def count_groups(self, ids: Tensor) -> int:
        highest = ids.max().to(self.parameters[0].device)
        distributed.all_reduce(highest, distributed.ReduceOp.MAX, self.process_group)
        return int(highest) + 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor, group=self.process_group)
        return tensor


class JointBatch:
    """All processes' batches as one, with a place for every group number."""

    def __init__(self, replicas: Replicas, local: LocalBatch, numbers: np.ndarray, count: int) -> None:
        """`numbers` are those of the groups in `local`."""
        self.replicas, self.local, self.numbers, self.count = replicas, local, numbers, count
        self.parameters = replicas.parameters
        self.at_a_time = max(1, MAX_NUMBERS // sum(parameter.numel() for parameter in self.parameters))

    def sweep(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        total, norms = Gradient(), []
        for first in range(0, self.count, self.at_a_time):
            matrix = self._matrix(range(first, min(self.count, first + self.at_a_time)))
            total.add(matrix.weighted_sum(weigh(matrix.norms, slice(first, first + self.at_a_time))))
            norms.append(matrix.norms)
        return total, torch.cat(norms)

    def at_once(self) -> GroupGradients:
        if self.count <= self.at_a_time:
            return self._matrix(range(self.count))
        return Swept(self.sweep, lambda: self._matrix(range(self.count)), self.parameters[0].device)

    def sum_of_local_passes(self, weights: Tensor) -> Gradient:
        """For BatchNorm's approximation, whose group gradients serve only for their norms."""
        own = self.local.at_once().weighted_sum(weights[torch.from_numpy(self.numbers)])
        return Gradient.from_flat(self.replicas.all_reduce(own.flat(self.parameters)), self.parameters)

    def _matrix(self, groups: range) -> GradientMatrix:
        held = range(*np.searchsorted(self.numbers, [groups.start, groups.stop]))
        if len(held) == len(groups):
            rows = self.local.rows(held)
        else:
            rows = zero_matrix(len(groups), self.parameters)[0]
            if held:
                rows[torch.from_numpy(self.numbers[held] - groups.start)] = self.local.rows(held)
        return GradientMatrix(self.replicas.all_reduce(rows), self.parameters)
