"""Which examples make each batch. That depends on the seed and the step alone, so resuming needs no state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcngd.data.on_device import Split
from pcngd.gradients.batch import Batch
from pcngd.rules.epoch import arrange, class_queue


@dataclass(frozen=True)
class _Epoch:
    number: int
    rows: Tensor
    order: np.ndarray
    order_on_device: Tensor


class Batches:
    """The training batches of a rule. `table` says how many examples each class gives at each step."""

    def __init__(self, train: Split, table: np.ndarray, seed: int) -> None:
        self.train, self.table, self.seed = train, table, seed
        self.steps = len(table)
        self._first_row = np.cumsum([0, *train.counts])
        self._ends = table.sum(1).cumsum()
        self._epoch: _Epoch | None = None

    def queue(self, number: int, epoch: int) -> np.ndarray:
        """The rows that a class gives in an epoch."""
        count, length = self.train.counts[number], int(self.table[:, number].sum())
        whole = self.steps == 1 and length == count
        places = np.arange(count) if whole else class_queue(count, length, (self.seed, 0, epoch, number))
        rows: np.ndarray = self._first_row[number] + places
        return rows

    def at(self, step: int) -> Batch:
        """The batch that follows `step` completed steps."""
        number, within = divmod(step, self.steps)
        if self._epoch is None or self._epoch.number != number:
            rows, order = arrange(self.table, [self.queue(index, number) for index in range(self.table.shape[1])])
            self._epoch = _Epoch(number, self._to_device(rows), order, self._to_device(order))
        sizes = self.table[within, self._epoch.order[within]]
        present, end = int(np.count_nonzero(sizes)), int(self._ends[within])
        chosen = self._epoch.rows[end - int(sizes.sum()) : end]
        numbers = self._epoch.order_on_device[within, :present]
        return Batch(fetcher(self.train, chosen), tuple(sizes[:present].tolist()), numbers, len(sizes))

    def examples_seen(self, step: int) -> int:
        epochs, within = divmod(step, self.steps)
        return epochs * int(self._ends[-1]) + (int(self._ends[within - 1]) if within else 0)

    def _to_device(self, values: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(values), self.train.targets.device
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def fetcher(split: Split, chosen: Tensor) -> Callable[[range], tuple[Tensor, Tensor]]:
    return lambda rows: split.take(chosen[rows.start : rows.stop])


def whole_batch(split: Split) -> Batch:
    groups = len(split.counts)
    return Batch(split.take, tuple(split.counts), torch.arange(groups, device=split.targets.device), groups)


def batch_of(split: Split, rows: np.ndarray) -> Batch:
    """Any rows of a split, grouped by class. A class may be absent."""
    rows = np.sort(rows)
    numbers, sizes = np.unique(split.examples.labels[rows], return_counts=True)
    chosen, present = (torch.from_numpy(values).to(split.targets.device) for values in (rows, numbers))
    return Batch(fetcher(split, chosen), tuple(sizes.tolist()), present, len(split.counts))


class ClassLoader:
    """One class's part of each batch. The n-th pass over it yields what the n-th epoch trains on."""

    def __init__(self, batches: Batches, number: int) -> None:
        self.batches, self.number = batches, number
        self.epoch = 0

    def __len__(self) -> int:
        return self.batches.steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        train = self.batches.train
        rows = torch.from_numpy(self.batches.queue(self.number, self.epoch)).to(train.targets.device)
        self.epoch += 1
        return map(train.take, rows.split(self.batches.table[:, self.number].tolist()))
