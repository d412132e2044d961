"""`pcngd.ClassBatchSampler`: the runner's batches, for a `DataLoader`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from pcngd.data.samplers import arrange, class_queue, oversampled, proportional_with_every_class
from pcngd.library import misuse
from pcngd.library.membership import IGNORED


class ClassBatchSampler(Sampler[list[int]]):
    """Batches that hold every class, reshuffled at each epoch.

    Args:
        labels: each example's class, as numbers or text. An example whose label is missing or −100 is left out.
        batch_size: for one process.
        oversample: False keeps the data's proportions and uses each example once an epoch (a class
            with fewer examples than there are batches repeats). True gives each class an equal
            share, for one pass over the largest.
        num_replicas, rank: each step's batch is drawn for all processes together, and this one gets its part.
        seed: with the epoch, it fixes the order. Default: 0 with `num_replicas`, and otherwise torch's random state.

    >>> [len(batch) for batch in ClassBatchSampler([0] * 9 + [1] * 3, batch_size=4)]
    [4, 4, 4]
    """

    def __init__(
        self,
        labels: Any,
        batch_size: int,
        oversample: bool = False,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        _check_whole_number("batch_size", batch_size, 1)
        self._members = _members_by_class(labels)
        self._replicas, self._rank = _place(num_replicas, rank)
        self._knows_replicas = num_replicas is not None
        self._seed = 0 if seed is None and self._knows_replicas else seed
        if self._seed is not None:
            _check_whole_number("seed", self._seed, 0)
        self._epoch, self._is_epoch_set = 0, False
        deal = oversampled if oversample else proportional_with_every_class
        self._table = deal(np.array([len(rows) for rows in self._members]), batch_size * self._replicas)

    def set_epoch(self, epoch: int) -> None:
        """Fixes the order until the next call, so that a resumed run draws what it would have drawn."""
        _check_whole_number("epoch", epoch, 0)
        self._epoch, self._is_epoch_set = epoch, True

    @property
    def sampler(self) -> "ClassBatchSampler":
        """Where Lightning and Accelerate look for `set_epoch`."""
        return self

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[list[int]]:
        if not self._knows_replicas and misuse.has_several_processes():
            misuse.warn(
                "several processes are running, and this ClassBatchSampler gives each of them a whole epoch; pass "
                "num_replicas= and rank=, or num_replicas=1 if something else (such as Accelerate) shares it out"
            )
        key, lengths = self._next_key(), self._table.sum(0)
        queues = [rows[class_queue(len(rows), lengths[n], (*key, n))] for n, rows in enumerate(self._members)]
        for batch in np.split(arrange(self._table, queues)[0], self._table.sum(1).cumsum()[:-1]):
            yield one_for_each(batch, self._replicas)[self._rank :: self._replicas].tolist()

    def _next_key(self) -> tuple[int, ...]:
        if self._is_epoch_set:
            return torch.initial_seed() if self._seed is None else self._seed, self._epoch
        if self._seed is None:
            return (int(torch.randint(2**62, ())),)
        self._epoch += 1
        return self._seed, self._epoch - 1


def one_for_each(batch: np.ndarray, parts: int) -> np.ndarray:
    """Repeats a batch that would leave one of its parts empty."""
    return np.resize(batch, max(len(batch), parts))


def _members_by_class(labels: Any) -> list[np.ndarray]:
    """The largest class first."""
    values = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"labels must hold one class for each example, not an array of shape {values.shape}")
    if values.dtype.kind in "OU":  # among text, numpy turns NaN into "nan"
        is_missing = np.array([_is_missing(label) for label in np.asarray(labels, dtype=object)])
    else:
        is_missing = (values != values) | (values == IGNORED)
    if is_missing.all():
        raise ValueError("every label is missing or -100, so there is no class to draw from; pass the real labels")
    if is_missing.any():
        misuse.warn(f"{is_missing.sum()} of {len(values)} labels are missing or -100; their examples are left out")
    rows = np.flatnonzero(~is_missing)
    _, classes, counts = np.unique(values[rows], return_inverse=True, return_counts=True)
    members = np.split(rows[np.argsort(classes, kind="stable")], counts.cumsum()[:-1])
    return sorted(members, key=len, reverse=True)


def _is_missing(label: Any) -> bool:
    # By their spelling, since pandas' NA refuses to be compared.
    return not isinstance(label, str) and str(label) in ("None", "nan", "<NA>", "-100", "-100.0")


def _place(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if num_replicas in (None, 1) and rank is None:
        return 1, 0
    if num_replicas is None or rank is None:
        raise ValueError("num_replicas and rank go together; pass the number of processes, and this one's number")
    _check_whole_number("num_replicas", num_replicas, 1)
    _check_whole_number("rank", rank, 0)
    if rank >= num_replicas:
        raise ValueError(f"rank must be below num_replicas={num_replicas}, not {rank}")
    return num_replicas, rank


def _check_whole_number(name: str, value: Any, lowest: int) -> None:
    if not isinstance(value, int | np.integer) or value < lowest:
        raise ValueError(f"{name} must be a whole number from {lowest}, not {value!r}")
