"""The two integrals, as weighted means over held-out examples. p is side 0's distribution, and q side 1's."""

from typing import NamedTuple

import numpy as np
from scipy import special

from pcngd.shift.sample import Sample
from pcngd.shift.stacking import ALONE, Stack

EDGE = 1 / 3  # the slope below which a tail counts as cut off; see `_boundary`
MAX_RATIO = 10.0  # of √(q/p), so that no single example decides the correlation shift


class Boundary(NamedTuple):
    """Where S ends and T begins, at one end of the ordered examples."""

    alone: int  # the number of examples in S
    too_much: float = 0.0  # the mass that may have been put in S wrongly
    too_little: float = 0.0  # and the mass that may have been left in T


class Integrals:
    """Takes any weights for the examples, so that the bootstrap repeats every choice made here."""

    def __init__(self, sample: Sample, stack: Stack) -> None:
        # In order of the odds: side 0's own region comes first, and side 1's last.
        self.order = np.argsort(stack.log_odds, kind="stable")
        self.log_odds = stack.log_odds[self.order]
        self.sides = sample.sides[self.order]
        self.weights = sample.weights[self.order]
        self.sizes = sample.size(0), sample.size(1)
        predicted, residuals = _correlation_terms(sample, stack)
        self.terms = (predicted + residuals)[self.order]
        self.residuals = residuals[self.order]
        # The derivatives of each example's log-likelihood by a common factor of the log odds.
        probabilities = special.expit(self.log_odds)
        self.score = self.log_odds * (self.sides - probabilities) * (np.abs(self.log_odds) < ALONE)
        self.information = self.log_odds**2 * probabilities * (1 - probabilities)

    def shifts(self, weights: np.ndarray) -> tuple[float, float, float, float]:
        """Diversity, correlation, and by how much the diversity may be too high and too low for a blurred edge."""
        weights = weights[self.order]
        shared, first, last = self.shared_region(weights)
        excess = weights * (2 * self.sides - 1)
        diversity = (excess[shared.stop :].sum() - excess[: shared.start].sum()) / 2
        correlation = weights[shared] @ self.terms[shared]
        too_much = (first.too_much + last.too_much) / 2
        too_little = (first.too_little + last.too_little) / 2
        return diversity, correlation, too_much, too_little

    def label_error(self) -> float:
        """The standard error that chance in the labels gives to the correlation shift."""
        shared = self.shared_region(self.weights)[0]
        return float(np.linalg.norm(self.weights[shared] * self.residuals[shared]))

    def shared_region(self, weights: np.ndarray) -> tuple[slice, Boundary, Boundary]:
        """The places of T among the ordered examples, and its two boundaries."""
        count = len(weights)
        if not self.log_odds.any():
            return slice(0, count), Boundary(0), Boundary(0)
        # One Newton step recalibrates the odds for these weights.
        step = (weights - self.weights) @ self.score / max(weights @ self.information, 1e-12)
        limit = ALONE / np.clip(1 + step, 0.5, 2)
        p = weights * (1 - self.sides)
        q = weights * self.sides
        first = _boundary(p, q, *self.sizes, by_odds=np.sum(self.log_odds < -limit))
        last = _boundary(q[::-1], p[::-1], *self.sizes[::-1], by_odds=np.sum(self.log_odds > limit))
        return slice(first.alone, max(first.alone, count - last.alone)), first, last


def stray_mass(size: float) -> float:
    """The share of a side of this size that a classifier may misplace."""
    return (2 + size**0.5 / 8) / size


def _boundary(near: np.ndarray, far: np.ndarray, near_size: float, far_size: float, by_odds: int) -> Boundary:
    """The one after the first examples, of which `by_odds` are known to be alone.

    `near` holds the weights of the side that has these examples to itself, and `far` those of the other side.

    Predicted odds level out once no error is left, so this goes by the ROC curve. On probit axes, that curve goes flat
    where the other side's support ends. For two Gaussians of one width it has slope 1, and lies above the diagonal by
    their distance.
    """
    near = near.cumsum()
    far = far.cumsum()
    levels = np.minimum(stray_mass(far_size) * np.array([1, 5, 10, 30]), [0.15, 0.6, 0.7, 0.9])
    places = np.searchsorted(far, levels)
    heights = near[places]
    slopes = np.diff(heights) / np.diff(levels)
    across = special.ndtri(levels[:2])
    up = special.ndtri(heights[:2].clip(0.5 / near_size, 1 - 0.5 / near_size))
    if np.ptp(up) > EDGE * np.ptp(across):
        # The tail thins out. Two Gaussians that are as hard to tell apart have this mass beyond the odds of ALONE.
        distance = max(np.mean(up - across), 1e-3)
        tail = np.searchsorted(near, special.ndtr(distance / 2 - ALONE / distance))
        return Boundary(max(by_odds, int(tail)))

    # The edge is where the odds rise well above those just inside it.
    surplus = near - max(1, 3 * slopes[0]) * far
    count = max(by_odds, int(np.append(0, surplus[: places[0]]).argmax()))
    found = near[count - 1] - far[count - 1] if count else 0.0
    # A classifier rounds the curve's corner off. The line through two points well inside T shows where it would be.
    corner = heights[2] - slopes[2] * levels[2]
    # Just inside T, this much of the near side can pass without one example of the far one.
    unopposed = slopes[0] * 3 / far_size
    return Boundary(count, too_much=unopposed, too_little=max(0.0, corner - found))


def _correlation_terms(sample: Sample, stack: Stack) -> tuple[np.ndarray, np.ndarray]:
    """The predicted terms and their residuals, whose weighted sum estimates ½ ∫ √(pq) Σ_y s_y (q(y|z) − p(y|z)).

    The classifiers choose the signs s_y and the held-out labels give the size, so noise averages to 0 where taking
    absolute values would add it up. An error in the odds or in the conditionals enters only at second order.
    """
    examples = np.arange(len(sample.labels))
    direction = np.sign(stack.conditionals[:, 1] - stack.conditionals[:, 0])
    expected = (stack.conditionals * direction[:, None]).sum(2)
    residuals = direction[examples, sample.labels] - expected[examples, sample.sides]
    ratio = np.exp(np.minimum(-sample.signs * stack.log_odds / 2, np.log(MAX_RATIO)))
    return ratio * (expected[:, 1] - expected[:, 0]) / 4, ratio * sample.signs * residuals / 2
