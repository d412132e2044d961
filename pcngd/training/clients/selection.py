"""Which clients take part in a round. A client without examples never does."""

import numpy as np

from pcngd.algorithms.federated.options import ClientOptions
from pcngd.errors import BadInput


class Selector:
    def __init__(self, sizes: np.ndarray, options: ClientOptions) -> None:
        self.options = options
        self.eligible = np.flatnonzero(sizes)
        wanted = max(1, round(options.participation * len(sizes)))
        self.count = min(len(self.eligible), wanted)
        drawn = min(len(self.eligible), options.candidates or 2 * self.count)
        if drawn < self.count:
            raise BadInput(f"--candidates must be at least the {self.count} clients that a round selects; raise it.")
        self.polls = options.selection == "loss" and self.count < len(self.eligible)
        self.chances = inclusion_chances(sizes, drawn if self.polls else self.count)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """The selected clients in rising order or, where it `polls`, the candidates."""
        if self.options.noise:  # the accountant assumes that each client is drawn on its own
            return self.eligible[rng.random(len(self.eligible)) < self.options.participation]
        if self.count == len(self.eligible):
            return self.eligible
        if self.options.selection == "uniform":
            return np.sort(rng.choice(self.eligible, self.count, replace=False))
        return systematic_sample(self.chances, rng)

    def with_highest_losses(self, candidates: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """Power of choice (Cho, Wang and Joshi, 2020)."""
        highest_first = np.argsort(-losses, kind="stable")
        return np.sort(candidates[highest_first[: self.count]])


def inclusion_chances(sizes: np.ndarray, count: int) -> np.ndarray:
    """In proportion to size, at most 1, and adding up to `count`."""
    falling = np.sort(sizes[sizes > 0])[::-1]
    # If the i largest clients are certain, the others share count − i draws by their sizes.
    size_of_others = falling[::-1].cumsum()[::-1][:count]
    chance_per_example = ((count - np.arange(count)) / size_of_others).max()
    chances: np.ndarray = (chance_per_example * sizes).clip(max=1)
    return chances


def systematic_sample(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Different clients, each with exactly its chance: lay the chances end to end, and pick at unit spaces."""
    order = rng.permutation(np.flatnonzero(chances))
    ends = chances[order].cumsum()
    picks = rng.random() + np.arange(round(ends[-1]))
    return np.unique(order[np.searchsorted(ends[:-1], picks, side="right")])
