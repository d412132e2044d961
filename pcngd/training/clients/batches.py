"""Which examples make a client's batches. As in a central run, that depends on the seed and the step alone."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np

from pcngd.data.samplers import Sampler, arrange, class_queue

PADDING = -1


@dataclass(frozen=True)
class Layout:
    """An epoch before its shuffle. Each class's examples stand in line, as many times over as the epoch needs."""

    line: np.ndarray  # places among the client's examples
    passes: np.ndarray  # a number for each pass over a class: the shuffle keeps them apart
    grid: np.ndarray  # steps by batch: places in the line, or PADDING


@lru_cache(maxsize=1024)
def layout(sampler: Sampler, counts: tuple[int, ...], batch_size: int) -> Layout:
    sizes = np.array(counts)
    # An oversampled epoch is a pass over the first class, which on a client need not be the largest.
    table = sampler(np.sort(sizes)[::-1] if sampler.spans_first_class else sizes, batch_size)
    needed = table.sum(0)
    repeats = np.ceil(needed / sizes).astype(int)
    lengths = repeats * sizes
    owner, starts = np.repeat(np.arange(len(sizes)), lengths), lengths.cumsum() - lengths
    passes, places = np.divmod(np.arange(len(owner)) - starts[owner], sizes[owner])
    widths = table.sum(1)
    grid = np.full((len(table), widths.max()), PADDING)
    queues = [np.arange(start, start + length) for start, length in zip(starts, needed, strict=True)]
    grid[np.arange(grid.shape[1]) < widths[:, None]] = arrange(table, queues)[0]
    return Layout(places + (sizes.cumsum() - sizes)[owner], passes + (repeats.cumsum() - repeats)[owner], grid)


class ClientBatches:
    """A client draws from its examples as its local rule would from a whole data set."""

    def __init__(self, shares: list[np.ndarray], counts: np.ndarray, sampler: Sampler, size: int, seed: int) -> None:
        self.shares, self.counts, self.sampler, self.size, self.seed = shares, counts, sampler, size, seed
        self._latest: dict[int, tuple[int, np.ndarray]] = {}  # by client: an epoch's first step, and its rows

    def steps(self, client: int, steps: range) -> np.ndarray:
        """Rows of the training split, by step. Shorter batches end in PADDING."""
        first, rows = self._latest.get(client, (0, self.shares[client][:0]))
        if not first <= steps.start < steps.stop <= first + len(rows):
            length = len(self._layout(client).grid)
            epochs = range(steps.start // length, ceil(steps.stop / length))
            first, rows = epochs.start * length, self.epochs(client, epochs)
            self._latest[client] = (epochs[-1] * length, rows[-length:].copy())
        return rows[steps.start - first : steps.stop - first]

    def epochs(self, client: int, epochs: range) -> np.ndarray:
        plan = self._layout(client)
        if len(self.shares) == 1:
            order = np.stack([self._central_order(plan, epoch) for epoch in epochs])
        else:
            keys = _noise(self.seed, client, np.array(epochs)[:, None], np.arange(len(plan.line)))
            order = plan.line[np.argsort((keys >> 28) | (plan.passes.astype(np.uint64) << 36), kind="stable")]
        rows = np.where(plan.grid == PADDING, PADDING, self.shares[client][order][:, plan.grid])
        return rows.reshape(-1, plan.grid.shape[1])

    def epoch_size(self, client: int) -> tuple[int, int]:
        """Its examples, repeats included, and its steps."""
        grid = self._layout(client).grid
        return int((grid != PADDING).sum()), len(grid)

    def _layout(self, client: int) -> Layout:
        return layout(self.sampler, tuple(count for count in self.counts[client].tolist() if count), self.size)

    def _central_order(self, plan: Layout, epoch: int) -> np.ndarray:
        """A lone client shuffles as a run without clients does, so the two are equal step by step."""
        counts, ends = self.counts[0], self.counts[0].cumsum()
        lengths = np.bincount(np.searchsorted(ends, plan.line, side="right"))
        queues = [
            end - count + class_queue(count, length, (self.seed, 0, epoch, number))
            for number, (count, end, length) in enumerate(zip(counts, ends, lengths, strict=True))
        ]
        return np.concatenate(queues)


def _noise(*keys: int | np.ndarray) -> np.ndarray:
    """SplitMix64's hash. Seeding a generator for each epoch of a tiny client would cost more than its steps."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key, np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state
