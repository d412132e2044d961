"""Both shifts between two sides, with their intervals, the detection limit and the noise floor."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from pcngd.shift.integrals import Integrals, stray_mass
from pcngd.shift.sample import Sample, Side, check_limit, sample_of, shared_classes, thinned, with_shuffled_sides
from pcngd.shift.stacking import EVIDENCE, stacked

SHIFTS = ("diversity", "correlation")
RESAMPLES = 200
LEVEL = 0.95  # of the intervals
POWER = 0.8  # the chance that a correlation shift at the detection limit is found
FULL_EVIDENCE = 7.0  # from EVIDENCE up to this gain a reading is shrunk, so that a false alarm stays small
BINS = np.linspace(-15, 15, 61)  # of the log odds, for the picture

Interval = tuple[float, float]


@dataclass(frozen=True)
class Reading:
    """Both shifts, each between 0 and 1, with their 95% intervals."""

    diversity: float
    correlation: float
    diversity_interval: Interval
    correlation_interval: Interval
    correlation_detection_limit: float  # a smaller shift often reads 0


@dataclass(frozen=True)
class Shift(Reading):
    """What `pcngd.measure_shift` returns; its docstring explains each attribute."""

    noise_floor: Reading | None  # the same estimate, with the sides shuffled
    examples: tuple[int, int]  # that were used, of each side
    classes_left_out: list[str]
    # (side, in T or in S, bin): each side's mass by the log odds of the second side.
    histogram: np.ndarray = field(repr=False, compare=False)


def estimate(
    sides: tuple[Side, Side], names: list[str], seed: int, max_examples: int, noise_floor: bool = True
) -> Shift:
    shared = shared_classes(sides, names)
    check_limit(max_examples, int(shared.sum()))
    first, second = (_used(side, shared, max_examples, seed) for side in sides)
    # The estimator treats the sides alike. Ordering them by content gives a swap the same random numbers too.
    swapped = first.digest() > second.digest()
    random = np.random.default_rng([seed, 1])
    sample = sample_of((second, first) if swapped else (first, second), random)
    reading, histogram = _read(sample, random)
    floor = _read(with_shuffled_sides(sample, random), random)[0] if noise_floor else None
    present = np.union1d(sides[0].labels, sides[1].labels)
    return Shift(
        **vars(reading),
        noise_floor=floor,
        examples=(len(first.labels), len(second.labels)),
        classes_left_out=[names[label] for label in present if not shared[label]],
        histogram=histogram[::-1, :, ::-1] if swapped else histogram,
    )


def _used(side: Side, shared: np.ndarray, max_examples: int, seed: int) -> Side:
    places = np.flatnonzero(shared[side.labels])
    kept, weights = thinned(side.labels[places], side.weights[places], max_examples, seed)
    return replace(side.pick(places[kept]), weights=weights)


def _read(sample: Sample, random: np.random.Generator) -> tuple[Reading, np.ndarray]:
    stack = stacked(sample, random)
    integrals = Integrals(sample, stack)
    diversity, correlation = np.clip(integrals.shifts(sample.weights)[:2], 0, 1).tolist()
    diversity_interval, (low, high) = _intervals(sample, integrals, diversity, correlation, random)
    limit = _detection_limit(integrals)
    correlation *= float(np.interp(stack.gain, [EVIDENCE, FULL_EVIDENCE], [0, 1]))
    if stack.gain < FULL_EVIDENCE:
        low = 0.0
        high = max(high, limit)
    reading = Reading(diversity, correlation, diversity_interval, (low, high), limit)
    return reading, _histogram(integrals)


def _intervals(
    sample: Sample, integrals: Integrals, diversity: float, correlation: float, random: np.random.Generator
) -> list[Interval]:
    """A Bayesian bootstrap, which never empties a small class, widened by what the classifiers may misplace."""
    resampled = []
    for _ in range(RESAMPLES):
        weights = sample.weights * random.standard_exponential(len(sample.weights))
        resampled.append(integrals.shifts(sample.balanced(weights)))
    diversities, correlations, too_much, too_little = np.transpose(resampled)
    # Mass that is moved from T to S takes its share of the correlation shift with it.
    kept = 1 - np.minimum(1, too_little / np.maximum(1 - diversities, 1e-9))
    lowest = np.quantile([diversities - too_much, correlations * kept], (1 - LEVEL) / 2, axis=1)
    highest = np.quantile([diversities + too_little, correlations], (1 + LEVEL) / 2, axis=1)

    strays = sum(map(stray_mass, integrals.sizes))
    lowest = np.minimum(lowest, [diversity, correlation]) - strays
    highest = np.maximum(highest, [diversity, correlation]) + strays
    return list(zip(lowest.clip(0, 1).tolist(), highest.clip(0, 1).tolist(), strict=True))


def _detection_limit(integrals: Integrals) -> float:
    """A shift of z standard errors gains about z²/2 in log-likelihood, and z is measured to ±1."""
    z = np.sqrt(2 * EVIDENCE) + special.ndtri(POWER)
    # Where the labels follow the features exactly, the error is that of the shift's own few examples.
    error = max(integrals.label_error(), z / min(integrals.sizes))
    return min(1.0, float(z * error))


def _histogram(integrals: Integrals) -> np.ndarray:
    shared = integrals.shared_region(integrals.weights)[0]
    alone = np.ones(len(integrals.sides), dtype=np.int64)
    alone[shared] = 0
    nearest_bin = np.searchsorted((BINS[1:] + BINS[:-1]) / 2, integrals.log_odds)
    histogram = np.zeros((2, 2, len(BINS)))
    np.add.at(histogram, (integrals.sides, alone, nearest_bin), integrals.weights)
    return histogram
