"""How many examples each class gives at each step of an epoch: a table of steps by classes."""

from collections.abc import Callable

import numpy as np

from pcngd.errors import notice

# From the classes' training counts, the batch size and whether to warn of a small one, to the table.
Dealer = Callable[[np.ndarray, int, bool], np.ndarray]


def whole_set(counts: np.ndarray, batch_size: int, warn: bool = True) -> np.ndarray:
    return counts[None]


def proportional(counts: np.ndarray, batch_size: int, warn: bool = True) -> np.ndarray:
    """Every example once. A class's sizes differ by at most one, and so do the batches'."""
    return _dealt(counts, batch_size, warn, "is absent from some steps")


def proportional_with_every_class(counts: np.ndarray, batch_size: int, warn: bool = True) -> np.ndarray:
    return _dealt(counts, batch_size, warn, "gives one example at each step, and repeats").clip(min=1)


def oversampled(counts: np.ndarray, batch_size: int, warn: bool = True) -> np.ndarray:
    """Equal shares, for one pass over class 0."""
    if warn and batch_size < len(counts):
        _warn(batch_size, len(counts), f"each class gives one example, so a batch holds {len(counts)}")
    share = max(1, batch_size // len(counts))
    return np.full((-(-counts[0] // share), len(counts)), share)


def _dealt(counts: np.ndarray, batch_size: int, warn: bool, fate: str) -> np.ndarray:
    total, rarest = int(counts.sum()), int(counts.min())
    steps = -(-total // batch_size)
    if warn and steps > rarest:
        _warn(batch_size, -(-total // rarest), f"a class with fewer than {steps} examples {fate}")
    sizes = np.tile(counts // steps, (steps, 1))
    extras = counts % steps
    left = extras.copy()
    for step in range(steps):
        remaining = steps - step
        # The leftovers go to the classes that lag most behind an even spread, or that can wait no longer.
        lag = np.where(left == remaining, np.inf, left - extras * (remaining - 1) / steps)
        lucky = np.argsort(-np.where(left > 0, lag, -np.inf), kind="stable")[: -(-left.sum() // remaining)]
        sizes[step, lucky] += 1
        left[lucky] -= 1
    return sizes


def _warn(batch_size: int, enough: int, consequence: str) -> None:
    notice(f"BS={batch_size} is too small to hold every class: {consequence}. BS={enough} holds them all.", "warning")
