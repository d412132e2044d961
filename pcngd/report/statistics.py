"""Means over replicas, and how sure they are. NaN stands for an undefined value, and is left out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error; NaN below two values
    count: int

    @property
    def interval(self) -> tuple[float, float]:
        """Student's t interval for the mean."""
        from scipy.special import stdtrit  # only now: the table that ends a sweep has no intervals

        margin = self.error * float(stdtrit(self.count - 1, (1 + CONFIDENCE) / 2))
        return self.mean - margin, self.mean + margin

    @property
    def excludes_zero(self) -> bool:
        low, high = self.interval
        return low > 0 or high < 0


def mean_of_known(values: Array, axis: int) -> Array:
    known = ~np.isnan(values)
    with np.errstate(all="ignore"):
        return np.where(known, values, 0).sum(axis) / known.sum(axis)


def peak(curve: Array) -> int:
    """The place of the highest value: the first in a tie, and the last place if no value is known."""
    return len(curve) - 1 if np.isnan(curve).all() else int(np.nanargmax(curve))


def band(values: Array) -> tuple[Array, Array]:
    """The mean over the first axis, the replicas, and its standard error."""
    mean = mean_of_known(values, 0)
    count = (~np.isnan(values)).sum(0)
    with np.errstate(all="ignore"):
        return mean, np.sqrt(mean_of_known((values - mean) ** 2, 0) / (count - 1))


def estimate(values: Iterable[float]) -> Estimate:
    array = np.fromiter(values, float)
    mean, error = band(array)
    return Estimate(float(mean), float(error), int((~np.isnan(array)).sum()))


def paired(first: Mapping[int, float], second: Mapping[int, float]) -> Estimate:
    """`first` minus `second`, seed by seed, on the seeds that both have."""
    return estimate(first[seed] - second[seed] for seed in first if seed in second)
