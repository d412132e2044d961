"""Which examples make each batch. That depends on the seed and the step alone, so resuming needs no state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pcngd.data.on_device import Split
from pcngd.data.samplers import Sampler, arrange, class_queue
from pcngd.gradients.batch import Batch


@dataclass(frozen=True)
class _Epoch:
    number: int
    table: np.ndarray
    rows: Tensor
    order: np.ndarray
    order_on_device: Tensor


class Batches:
    """The training batches of a rule, gathered on the device."""

    def __init__(self, train: Split, sampler: Sampler, batch_size: int, seed: int) -> None:
        self.train = train
        self.sampler = sampler
        self.batch_size = batch_size
        self.seed = seed
        self._first_table = self._new_table(0)
        self.steps = len(self._first_table)
        self._first_row = np.cumsum([0, *train.counts])
        self._ends = self._first_table.sum(1).cumsum()
        self._epoch: _Epoch | None = None

    def table(self, epoch: int) -> np.ndarray:
        """How many examples each class gives at each step."""
        return self._new_table(epoch) if self.sampler.is_random else self._first_table

    def queue(self, number: int, epoch: int, table: np.ndarray) -> np.ndarray:
        """The rows that a class gives in an epoch."""
        count = self.train.counts[number]
        length = int(table[:, number].sum())
        whole = self.steps == 1 and length == count
        places = np.arange(count) if whole else class_queue(count, length, (self.seed, 0, epoch, number))
        rows: np.ndarray = self._first_row[number] + places
        return rows

    def at(self, step: int) -> Batch:
        """The batch that follows `step` completed steps."""
        number, within = divmod(step, self.steps)
        if self._epoch is None or self._epoch.number != number:
            table = self.table(number)
            rows, order = arrange(table, [self.queue(index, number, table) for index in range(table.shape[1])])
            self._epoch = _Epoch(number, table, self._to_device(rows), order, self._to_device(order))
        sizes = self._epoch.table[within, self._epoch.order[within]]
        present = int(np.count_nonzero(sizes))
        end = int(self._ends[within])
        chosen = self._epoch.rows[end - int(sizes.sum()) : end]
        numbers = self._epoch.order_on_device[within, :present]
        return Batch(fetcher(self.train, chosen), tuple(sizes[:present].tolist()), numbers, len(sizes))

    def examples_seen(self, step: int) -> int:
        epochs, within = divmod(step, self.steps)
        return epochs * int(self._ends[-1]) + (int(self._ends[within - 1]) if within else 0)

    def class_loaders(self) -> list[DataLoader[Any]]:
        rows = _Rows(self.train)
        samplers = (_OneClass(self, number) for number in range(len(self.train.counts)))
        return [DataLoader(rows, batch_sampler=sampler, collate_fn=tuple) for sampler in samplers]

    def _new_table(self, epoch: int) -> np.ndarray:
        return self.sampler(np.array(self.train.counts), self.batch_size, (self.seed, 0, epoch, len(self.train.counts)))

    def _to_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        device = self.train.targets.device
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class _OneClass:
    """A batch sampler for one class's part of each batch. The n-th pass over it is the n-th epoch's."""

    def __init__(self, batches: Batches, number: int) -> None:
        self.batches = batches
        self.number = number
        self.epoch = 0

    def __len__(self) -> int:
        return self.batches.steps

    def __iter__(self) -> Iterator[list[int]]:
        table = self.batches.table(self.epoch)
        rows = self.batches.queue(self.number, self.epoch, table)
        self.epoch += 1
        for part in np.split(rows, table[:-1, self.number].cumsum()):
            yield part.tolist()


class _Rows(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.__getitems__([range(len(self))[row]])
        return inputs[0], targets[0]

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """A loader takes a whole batch through this, in one gather."""
        return self.split.take(torch.tensor(rows, dtype=torch.long, device=self.split.targets.device))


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
