"""Batch samplers: how many examples each class gives at each step of an epoch, and which ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from pcngd.errors import notice


@dataclass(frozen=True)
class Sampler:
    """`table(counts, batch_size, rng)` has a row for each step of an epoch, and a column for each class."""

    name: str
    table: Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
    # From the counts and a batch size, to the smallest that holds every class and what happens below it.
    shortfall: Callable[[np.ndarray, int], tuple[int, str]] = lambda counts, batch_size: (0, "")
    is_random: bool = False  # each epoch has a table of its own, with the same batch sizes
    spans_first_class: bool = False  # an epoch is one pass over class 0

    def __call__(self, counts: np.ndarray, batch_size: int, key: Sequence[int] = (0,)) -> np.ndarray:
        return self.table(counts, batch_size, np.random.default_rng(list(key)))

    def __deepcopy__(self, memo: object) -> "Sampler":
        return self  # so that a copied rule's sampler is still `whole_set`

    def warn_if_small(self, counts: np.ndarray, batch_size: int) -> None:
        enough, consequence = self.shortfall(counts, batch_size)
        if batch_size < enough:
            too_small = f"BS={batch_size} is too small to hold every class"
            notice(f"{too_small}: {consequence}. BS={enough} holds them all.", "warning")


def _proportional(counts: np.ndarray, batch_size: int, rng: object) -> np.ndarray:
    """Every example once. A class's sizes differ by at most one, and so do the batches'."""
    steps = ceil(counts.sum() / batch_size)
    sizes = np.tile(counts // steps, (steps, 1))
    extras = counts % steps
    left = extras.copy()
    for step in range(steps):
        remaining = steps - step
        # The leftovers go to the classes that lag most behind an even spread, or that can wait no longer.
        lag = np.where(left == remaining, np.inf, left - extras * (remaining - 1) / steps)
        lucky = np.argsort(-np.where(left > 0, lag, -np.inf), kind="stable")[: ceil(left.sum() / remaining)]
        sizes[step, lucky] += 1
        left[lucky] -= 1
    return sizes


def _short_classes(fate: str) -> Callable[[np.ndarray, int], tuple[int, str]]:
    def shortfall(counts: np.ndarray, batch_size: int) -> tuple[int, str]:
        steps = ceil(counts.sum() / batch_size)
        return ceil(counts.sum() / counts.min()), f"a class with fewer than {steps} examples {fate}"

    return shortfall


def _oversampled(counts: np.ndarray, batch_size: int, rng: object) -> np.ndarray:
    share = max(1, batch_size // len(counts))
    return np.full((ceil(counts[0] / share), len(counts)), share)


def _shuffled(counts: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """What a plain shuffle of all examples gives: the last batch is the short one."""
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    table = np.zeros((ceil(len(labels) / batch_size), len(counts)), int)
    np.add.at(table, (np.arange(len(labels)) // batch_size, labels), 1)
    return table


whole_set = Sampler("whole_set", lambda counts, batch_size, rng: counts[None])
proportional = Sampler("proportional", _proportional, _short_classes("is absent from some steps"))
proportional_with_every_class = Sampler(
    "proportional_with_every_class",
    lambda counts, batch_size, rng: _proportional(counts, batch_size, rng).clip(min=1),
    _short_classes("gives one example at each step, and repeats"),
)
oversampled = Sampler(
    "oversampled",
    _oversampled,
    lambda counts, batch_size: (len(counts), f"each class gives one example, so a batch holds {len(counts)}"),
    spans_first_class=True,
)
shuffled = Sampler("shuffled", _shuffled, is_random=True)


def class_queue(count: int, length: int, key: Sequence[int]) -> np.ndarray:
    """`length` places in a class of `count`, reshuffled each time that it runs out."""
    passes = np.tile(np.arange(count), (ceil(length / count), 1))
    return np.random.default_rng(list(key)).permuted(passes, axis=1).ravel()[:length]


def arrange(table: np.ndarray, queues: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """An epoch's rows, batch after batch, and each batch's classes in the order of their rows.

    The largest classes come first, so that the engine finds those of equal size side by side.
    """
    order = np.argsort(-table, axis=1, kind="stable")
    sizes = np.take_along_axis(table, order, axis=1)
    starts = np.empty_like(table)
    np.put_along_axis(starts, order, sizes.cumsum().reshape(table.shape) - sizes, axis=1)
    lengths = table.T.ravel()
    places = np.repeat(starts.T.ravel() - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
    rows = np.empty_like(places)
    rows[places] = np.concatenate(queues)
    return rows, order
