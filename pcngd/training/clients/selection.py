"""Which clients take part in a round. A client without examples never does."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pcngd.algorithms.federated.options import ClientOptions
from pcngd.errors import BadInput

Question = Callable[[np.ndarray], np.ndarray]  # from some clients to an answer for each


@dataclass(frozen=True)
class Selected:
    clients: np.ndarray  # in rising order
    polled: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # those that were asked for their loss


class Selection:
    def __init__(self, sizes: np.ndarray, options: ClientOptions) -> None:
        self.options = options
        self.eligible = np.flatnonzero(sizes)
        self.count = min(len(self.eligible), max(1, round(options.participation * len(sizes))))
        self.candidates = min(len(self.eligible), options.candidates or 2 * self.count)
        if self.candidates < self.count:
            raise BadInput(f"--candidates must be at least the {self.count} clients that a round selects; raise it.")
        self.by_size = inclusion_chances(sizes, self.count if options.selection == "size" else self.candidates)
        # Dividing by its chance keeps a client that is drawn more often from counting twice.
        self.correction = 1 / self.by_size.clip(min=1e-300) if options.selection == "size" else np.ones(len(sizes))

    def draw(self, rng: np.random.Generator, losses: Question, in_time: Question) -> Selected:
        if self.options.noise:  # the accountant assumes that each client is drawn on its own
            return Selected(self.eligible[rng.random(len(self.eligible)) < self.options.participation])
        if self.count == len(self.eligible):
            return Selected(self.eligible)
        if self.options.selection == "uniform":
            return Selected(np.sort(rng.choice(self.eligible, self.count, replace=False)))
        drawn = systematic_sample(self.by_size, rng)
        if self.options.selection == "size":
            return Selected(drawn)
        # Power of choice (Cho, Wang and Joshi, 2020).
        heard = drawn[in_time(drawn)]
        return Selected(np.sort(heard[np.argsort(-losses(heard), kind="stable")[: self.count]]), drawn)


def inclusion_chances(sizes: np.ndarray, count: int) -> np.ndarray:
    """In proportion to size, at most 1, and adding up to `count`."""
    falling = np.sort(sizes[sizes > 0])[::-1]
    scales = (count - np.arange(count)) / falling[::-1].cumsum()[::-1][:count]  # if the first i are certain
    chances: np.ndarray = (scales.max() * sizes).clip(max=1)
    return chances


def systematic_sample(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Different clients, each with exactly its chance: lay the chances end to end, and pick at unit spaces."""
    order = rng.permutation(np.flatnonzero(chances))
    ends = chances[order].cumsum()
    return np.unique(order[np.searchsorted(ends[:-1], rng.random() + np.arange(round(ends[-1])), side="right")])
