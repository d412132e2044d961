"""`pcngd.ClassBatchSampler`: the runner's batches, for a `DataLoader`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from pcngd.data import samplers as batches
from pcngd.data.samplers import arrange, class_queue


class ClassBatchSampler(Sampler[list[int]]):
    """Batches that hold every class, reshuffled at each epoch from torch's random state.

    Args:
        labels: each example's class, as numbers or text.
        oversample: False keeps the data's proportions and uses each example once an epoch (a class
            with fewer examples than there are batches repeats). True gives each class an equal
            share, for one pass over the largest.

    >>> [len(batch) for batch in ClassBatchSampler([0] * 9 + [1] * 3, batch_size=4)]
    [4, 4, 4]
    """

    def __init__(self, labels: Any, batch_size: int, oversample: bool = False) -> None:
        labels = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
        if labels.ndim != 1 or not len(labels):
            raise ValueError(f"labels must hold one class for each example, not an array of shape {labels.shape}")
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number from 1, not {batch_size!r}")
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        members = np.split(np.argsort(classes, kind="stable"), counts.cumsum()[:-1])
        self._members = sorted(members, key=len, reverse=True)
        deal = batches.oversampled if oversample else batches.proportional_with_every_class
        self._table = deal(np.array([len(rows) for rows in self._members]), batch_size)

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[list[int]]:
        seed, lengths = int(torch.randint(2**62, ())), self._table.sum(0)
        queues = [rows[class_queue(len(rows), lengths[n], (seed, n))] for n, rows in enumerate(self._members)]
        for batch in np.split(arrange(self._table, queues)[0], self._table.sum(1).cumsum()[:-1]):
            yield batch.tolist()
