"""Which examples make a client's batches. As in a central run, that depends on the seed and the step alone."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np

from pcngd.data.samplers import Sampler, arrange, class_queue

PADDING = -1  # fills up a batch that is shorter than the longest
RANDOM_BITS = 36  # of a sort key; the bits above them hold the number of a pass


@dataclass(frozen=True)
class EpochPlan:
    """A client's epoch before its shuffle. Clients with equal class counts share one.

    The examples stand in one queue, class after class. A class that the epoch needs more than once stands there
    several times, and each of those is a pass. A shuffle reorders the queue within each pass.
    """

    queue: np.ndarray  # places among the client's examples
    pass_numbers: np.ndarray  # of each place in the queue
    class_lengths: list[int]  # how much of the queue each class takes
    batches: np.ndarray  # a row for each step: places in the queue, and then PADDING


@lru_cache(maxsize=1024)
def epoch_plan(sampler: Sampler, class_counts: tuple[int, ...], batch_size: int) -> EpochPlan:
    counts = np.array(class_counts)
    # An oversampled epoch is a pass over the first class, which on a client need not be the largest.
    table = sampler(np.sort(counts)[::-1] if sampler.spans_first_class else counts, batch_size)

    passes: list[np.ndarray] = []
    class_lengths: list[int] = []
    used_places = []
    for examples, needed in zip(_by_class(counts), table.sum(0), strict=True):
        repeats = ceil(needed / len(examples))
        used_places.append(sum(class_lengths) + np.arange(needed))
        class_lengths.append(repeats * len(examples))
        passes += [examples] * repeats
    pass_numbers = np.repeat(np.arange(len(passes), dtype=np.uint64), [len(examples) for examples in passes])

    batch_sizes = table.sum(1)
    is_filled = np.arange(batch_sizes.max()) < batch_sizes[:, None]
    batches = np.full(is_filled.shape, PADDING)
    batches[is_filled] = arrange(table, used_places)[0]
    return EpochPlan(np.concatenate(passes), pass_numbers, class_lengths, batches)


class ClientBatches:
    """A client draws from its examples as its local rule would from a whole data set.

    The lists go by client: its rows of the training split, its class counts, and the key of its random numbers.
    """

    def __init__(
        self, rows: list[np.ndarray], counts: np.ndarray, keys: list[int], sampler: Sampler, batch_size: int, seed: int
    ) -> None:
        self.rows = rows
        self.counts = counts
        self.keys = keys
        self.sampler = sampler
        self.batch_size = batch_size
        self.seed = seed
        # By client: the first step of its latest epoch, and that epoch's batches. An epoch can last for many rounds.
        self._latest_epoch: dict[int, tuple[int, np.ndarray]] = {}

    def steps(self, client: int, steps: range) -> np.ndarray:
        """The batches of these steps: a row for each, which holds rows of the training split and then PADDING."""
        first_step, batches = self._latest_epoch.get(client, (0, np.empty(0)))
        if steps.start < first_step or steps.stop > first_step + len(batches):
            epoch_length = len(self._plan(client).batches)
            epochs = range(steps.start // epoch_length, ceil(steps.stop / epoch_length))
            first_step = epochs.start * epoch_length
            batches = self.epochs(client, epochs)
            self._latest_epoch[client] = (epochs[-1] * epoch_length, batches[-epoch_length:].copy())
        return batches[steps.start - first_step : steps.stop - first_step]

    def epochs(self, client: int, epochs: range) -> np.ndarray:
        """The batches of these epochs, in the form of `steps`."""
        plan = self._plan(client)
        if self.keys == [0]:
            queues = np.stack([self._shuffled_as_without_clients(plan, epoch) for epoch in epochs])
        else:
            queues = self._shuffled(plan, self.keys[client], epochs)
        rows = self.rows[client][queues]  # by epoch, and by place in the queue
        batches = np.where(plan.batches == PADDING, PADDING, rows[:, plan.batches])
        return batches.reshape(-1, plan.batches.shape[1])

    def epoch_size(self, client: int) -> tuple[int, int]:
        """Its examples, repeats included, and its steps."""
        batches = self._plan(client).batches
        return int((batches != PADDING).sum()), len(batches)

    def _plan(self, client: int) -> EpochPlan:
        counts = self.counts[client]
        return epoch_plan(self.sampler, tuple(counts[counts > 0].tolist()), self.batch_size)

    def _shuffled(self, plan: EpochPlan, key: int, epochs: range) -> np.ndarray:
        """The queue of each epoch. Sorting by the pass, and then by a random number, shuffles within each pass."""
        hashes = _hash(self.seed, key, np.array(epochs)[:, None], np.arange(len(plan.queue)))
        sort_keys = (plan.pass_numbers << RANDOM_BITS) | (hashes >> (64 - RANDOM_BITS))
        return plan.queue[np.argsort(sort_keys, kind="stable")]

    def _shuffled_as_without_clients(self, plan: EpochPlan, epoch: int) -> np.ndarray:
        """A lone client shuffles as a run without clients does, so the two are equal step by step."""
        parts = []
        for label, examples in enumerate(_by_class(self.counts[0])):
            places = class_queue(len(examples), plan.class_lengths[label], (self.seed, 0, epoch, label))
            parts.append(examples[places])
        return np.concatenate(parts)


def _by_class(counts: np.ndarray) -> list[np.ndarray]:
    """The places of each class's examples, among examples that are sorted by class."""
    return np.split(np.arange(counts.sum()), counts.cumsum()[:-1])


def _hash(*keys: int | np.ndarray) -> np.ndarray:
    """SplitMix64's hash. Seeding a generator for each epoch of a tiny client would cost more than its steps."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key, np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state
