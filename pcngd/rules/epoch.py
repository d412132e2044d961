"""From a table of batch sizes to the examples of an epoch."""

from collections.abc import Sequence

import numpy as np


def class_queue(count: int, length: int, key: Sequence[int]) -> np.ndarray:
    """`length` places in a class of `count`, reshuffled each time that it runs out."""
    passes = np.tile(np.arange(count), (-(-length // count), 1))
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
