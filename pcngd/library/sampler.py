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
    """Draws batches that hold every class, in a new order at each epoch. Give it to a `DataLoader` as `batch_sampler`.

    With n examples in K classes, of which class l has n_l, a batch of size b holds

        b·n_l / n examples of class l, and at least one,   or with `oversample`,   ⌊b / K⌋, and at least one.

    With `pcngd.backward`, these are the rules PCNSGD and PCNSGD+O of Francazi, Baity-Jesi and Lucchi, "A Theoretical
    Analysis of the Learning Dynamics under Class Imbalance", ICML 2023 (arXiv 2207.00391). A batch that is too small to
    hold every class grows, with a warning.

    Args:
        labels: each example's class, as numbers or text, in the data set's order. An example whose label is missing
            or −100 is never drawn.
        batch_size: the number of examples in a batch of one process.
        oversample: False keeps the data's proportions, and uses each example once in an epoch. Only a class with
            fewer examples than there are batches repeats. True gives all classes equal shares, and an epoch is then
            one pass over the largest class.
        num_replicas: the number of processes that share each step. It must be given whenever several are running.
            Pass 1 if something else, such as Accelerate, shares the batches out.
        rank: this process's number among them.
        seed: together with the epoch, it fixes the order. The default is 0 if `num_replicas` is given, and otherwise
            the order comes from torch's random state.

    Example:
        >>> import pcngd
        >>> labels = ["common"] * 6 + ["rare"] * 2
        >>> for batch in pcngd.ClassBatchSampler(labels, batch_size=4):
        ...     print([labels[row] for row in batch])
        ['common', 'common', 'common', 'rare']
        ['common', 'common', 'common', 'rare']
        >>> for batch in pcngd.ClassBatchSampler(labels, batch_size=6, oversample=True):
        ...     print([labels[row] for row in batch])
        ['common', 'common', 'common', 'rare', 'rare', 'rare']
        ['common', 'common', 'common', 'rare', 'rare', 'rare']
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
        _check_rank(num_replicas, rank)
        if seed is not None:
            _check_whole_number("seed", seed, 0)
        elif num_replicas is not None:
            seed = 0
        self._members = _members_by_class(labels)
        self._num_replicas = num_replicas
        self._rank = rank or 0
        self._seed = seed
        self._epoch = 0
        self._is_epoch_set = False
        deal = oversampled if oversample else proportional_with_every_class
        counts = np.array([len(rows) for rows in self._members])
        step_size = batch_size * (num_replicas or 1)
        self._table = deal(counts, step_size)  # a row for each step, and a column for each class
        self.largest_step = int(self._table.sum(1).max())
        if self.largest_step > step_size:
            misuse.warn(
                f"a step of {step_size} examples cannot hold every class, so steps hold up to {self.largest_step}, and "
                f"an epoch of {len(self)} steps draws {self._table.sum():,} examples from the {counts.sum():,}. "
                f"Steps of {deal.shortfall(counts, step_size)[0]} or more do not grow."
            )

    def set_epoch(self, epoch: int) -> None:
        """Fixes the order until the next call, so that a resumed run draws what it would have drawn."""
        _check_whole_number("epoch", epoch, 0)
        self._epoch = epoch
        self._is_epoch_set = True

    @property
    def sampler(self) -> "ClassBatchSampler":
        """Where Lightning and Accelerate look for `set_epoch`."""
        return self

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[list[int]]:
        if self._num_replicas is None and misuse.has_several_processes():
            raise ValueError(
                "several processes are running, and this ClassBatchSampler would give each of them a whole epoch; "
                "pass num_replicas= and rank=. If something else (such as Accelerate) shares the batches out, or "
                "each process has data of its own, pass num_replicas=1"
            )
        processes = self._num_replicas or 1
        key = self._next_key()
        draws = self._table.sum(0)
        queues = [rows[class_queue(len(rows), draws[label], (*key, label))] for label, rows in enumerate(self._members)]
        epoch_rows, _ = arrange(self._table, queues)
        for step_rows in np.split(epoch_rows, self._table.sum(1).cumsum()[:-1]):
            yield one_for_each(step_rows, processes)[self._rank :: processes].tolist()

    def _next_key(self) -> tuple[int, ...]:
        """The seed of the coming epoch's order."""
        if self._is_epoch_set:
            seed = torch.initial_seed() if self._seed is None else self._seed
            return seed, self._epoch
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


def _check_rank(num_replicas: int | None, rank: int | None) -> None:
    if num_replicas in (None, 1) and rank is None:
        return
    if num_replicas is None or rank is None:
        raise ValueError("num_replicas and rank go together; pass the number of processes, and this one's number")
    _check_whole_number("num_replicas", num_replicas, 1)
    _check_whole_number("rank", rank, 0)
    if rank >= num_replicas:
        raise ValueError(f"rank must be below num_replicas={num_replicas}, not {rank}")


def _check_whole_number(name: str, value: Any, lowest: int) -> None:
    if not isinstance(value, int | np.integer) or value < lowest:
        raise ValueError(f"{name} must be a whole number from {lowest}, not {value!r}")
