"""Both shifts between two sides, with their intervals and the noise floor."""

from dataclasses import dataclass, field, replace

import numpy as np

from pcngd.shift.blend import blended
from pcngd.shift.readings import Readings
from pcngd.shift.sample import Sample, Side, check_limit, sample_of, shared_classes, thinned, with_shuffled_sides

SHIFTS = ("diversity", "correlation")
RESAMPLES, LEVEL = 200, 0.95
BINS = np.linspace(-15, 15, 61)  # of the log odds, for the picture


@dataclass(frozen=True)
class Reading:
    diversity: float
    correlation: float
    diversity_interval: tuple[float, float]
    correlation_interval: tuple[float, float]


@dataclass(frozen=True)
class Shift(Reading):
    noise_floor: Reading | None  # the same estimate, with the examples dealt to the sides at random
    examples: tuple[int, int]  # that were used, of each side
    classes_left_out: list[str]
    # (side, in T or in S, bin): each side's mass by the log odds of the second side.
    histogram: np.ndarray = field(repr=False, compare=False)


def estimate(sides: tuple[Side, Side], names: list[str], seed: int, most: int, noise_floor: bool = True) -> Shift:
    shared = shared_classes(sides, names)
    check_limit(most, int(shared.sum()))
    first, second = (_used(side, shared, most, seed) for side in sides)
    # The estimator treats the sides alike. Ordering them by content gives a swap the same random numbers too.
    swapped = first.digest() > second.digest()
    random = np.random.default_rng([seed, 1])
    sample = sample_of((second, first) if swapped else (first, second), random)
    reading, histogram = _read(sample, random)
    return Shift(
        **vars(reading),
        noise_floor=_read(with_shuffled_sides(sample, random), random)[0] if noise_floor else None,
        examples=(len(first.labels), len(second.labels)),
        classes_left_out=[names[label] for label in np.union1d(*(side.labels for side in sides)) if not shared[label]],
        histogram=histogram[::-1, :, ::-1] if swapped else histogram,
    )


def _used(side: Side, shared: np.ndarray, most: int, seed: int) -> Side:
    places = np.flatnonzero(shared[side.labels])
    kept, weights = thinned(side.labels[places], side.weights[places], most, seed)
    return replace(side.pick(places[kept]), weights=weights)


def _read(sample: Sample, random: np.random.Generator) -> tuple[Reading, np.ndarray]:
    blend = blended(sample, random)
    readings = Readings(sample, blend)
    diversity, measured = np.clip(readings.shifts(sample.weights), 0, 1).tolist()
    correlation = measured if blend.labels_differ else 0.0
    # A Bayesian bootstrap: unlike drawing with replacement, it never empties a small class.
    redrawn = (sample.weights * random.standard_exponential(len(sample.weights)) for _ in range(RESAMPLES))
    resampled = np.array([readings.shifts(sample.balanced(weights)) for weights in redrawn])
    low, high = np.quantile(resampled[:, 0], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    unseen = 3 / min(readings.sizes)  # a region of this mass can go without a single example
    # Every label serves twice, to learn the signs and to test them, which doubles the variance when there is no shift.
    reach = 1.96 * resampled[:, 1].std() * (1 if blend.labels_differ else np.sqrt(2))
    reading = Reading(
        diversity,
        correlation,
        _interval(min(low, diversity - unseen), max(high, diversity + unseen)),
        _interval(correlation - max(reach, unseen), measured + max(reach, unseen)),
    )
    return reading, _histogram(readings)


def _interval(low: float, high: float) -> tuple[float, float]:
    return max(0.0, float(low)), min(1.0, float(high))


def _histogram(readings: Readings) -> np.ndarray:
    start, stop = readings.shared_places(readings.weights)
    alone = np.ones(len(readings.sides), dtype=np.int64)
    alone[start:stop] = 0
    histogram = np.zeros((2, 2, len(BINS)))
    nearest = np.searchsorted((BINS[1:] + BINS[:-1]) / 2, readings.log_odds)
    np.add.at(histogram, (readings.sides, alone, nearest), readings.weights)
    return histogram
