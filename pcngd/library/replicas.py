"""Under DistributedDataParallel, a group's gradient is summed over all processes before it is normalised."""

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from pcngd.gradients.engine import trainable
from pcngd.gradients.loop import Gradient, Weigh
from pcngd.gradients.matrix import GradientMatrix
from pcngd.library.local import LocalBatch

# The groups' gradients are exchanged this many numbers at a time.
MOST_NUMBERS = 2**28


class Replicas:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in wrapper.modules()):
            raise ValueError("SyncBatchNorm couples the processes' examples; use GroupNorm, or evaluation mode")
        self.process_group, self.parameters = wrapper.process_group, trainable(wrapper)

    def count_groups(self, ids: Tensor) -> int:
        highest = ids.max().to(self.parameters[0].device)
        distributed.all_reduce(highest, distributed.ReduceOp.MAX, self.process_group)
        return int(highest) + 1

    def add(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor, group=self.process_group)
        return tensor

    def weighted_sum(self, batch: LocalBatch, count: int, weigh: Weigh) -> tuple[Gradient, Tensor]:
        at_once = max(1, MOST_NUMBERS // sum(parameter.numel() for parameter in self.parameters))
        total, norms = Gradient(), []
        for first in range(0, count, at_once):
            matrix = GradientMatrix(self.add(batch.rows(range(first, min(count, first + at_once)))), self.parameters)
            total.add(matrix.weighted_sum(weigh(matrix.norms)))
            norms.append(matrix.norms)
        return total, torch.cat(norms)
