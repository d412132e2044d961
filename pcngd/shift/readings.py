"""The two integrals, as weighted means over held-out examples. p is side 0's distribution, and q side 1's."""

import numpy as np
from scipy import special

from pcngd.shift.blend import ALONE, Blend
from pcngd.shift.sample import Sample

EDGE = 1 / 3  # the slope below which a tail counts as cut off; see `_alone_by_rank`
LARGEST_RATIO = 10.0  # of √(q/p), so that no single example decides the correlation shift


class Readings:
    """Takes any weights for the examples, so that the bootstrap repeats every choice made here."""

    def __init__(self, sample: Sample, blend: Blend) -> None:
        # In order of the odds: side 0's own region comes first, and side 1's last.
        self.order = np.argsort(blend.log_odds, kind="stable")
        self.log_odds, self.sides = blend.log_odds[self.order], sample.sides[self.order]
        self.sizes = sample.size(0), sample.size(1)
        self.terms = _correlation_terms(sample, blend)[self.order]
        chances = special.expit(self.log_odds)
        self.pull = self.log_odds * (self.sides - chances) * (np.abs(self.log_odds) < ALONE)
        self.curvature = self.log_odds**2 * chances * (1 - chances)
        self.weights = sample.weights[self.order]

    def shifts(self, weights: np.ndarray) -> tuple[float, float]:
        weights = weights[self.order]
        start, stop = self.shared_places(weights)
        excess = weights * (2 * self.sides - 1)
        diversity = (excess[stop:].sum() - excess[:start].sum()) / 2
        return float(diversity), float(weights[start:stop] @ self.terms[start:stop])

    def shared_places(self, weights: np.ndarray) -> tuple[int, int]:
        """Where T starts and stops among the ordered examples."""
        if not self.log_odds.any():
            return 0, len(weights)
        # One Newton step recalibrates the odds for these weights.
        step = (weights - self.weights) @ self.pull / max(weights @ self.curvature, 1e-12)
        limit = ALONE / np.clip(1 + step, 0.5, 2)
        p, q = weights * (1 - self.sides), weights * self.sides
        first = max(int((self.log_odds < -limit).sum()), _alone_by_rank(p, q, *self.sizes))
        last = max(int((self.log_odds > limit).sum()), _alone_by_rank(q[::-1], p[::-1], *self.sizes[::-1]))
        return first, max(first, len(weights) - last)


def _alone_by_rank(own: np.ndarray, other: np.ndarray, own_size: float, other_size: float) -> int:
    """How many of the first examples are alone, by the ROC curve. Predicted odds level out once no error is left.

    On probit axes, that curve goes flat where the other side's support ends. For two Gaussians of one width it has
    slope 1, and lies above the diagonal by their distance.
    """
    strays = (2 + np.sqrt(other_size) / 8) / other_size  # the other side's mass that a classifier may misplace
    levels = np.minimum([strays, 5 * strays], [0.15, 0.6])
    own, other = own.cumsum(), other.cumsum()
    places = np.searchsorted(other, levels)
    across, up = special.ndtri(levels), special.ndtri(own[places].clip(0.5 / own_size, 1 - 0.5 / own_size))
    if np.ptp(up) <= EDGE * np.ptp(across):
        # The edge is where the odds rise well above those just inside it.
        odds = max(1, 3 * np.ptp(own[places]) / np.ptp(levels))
        return int(np.append(0, (own - odds * other)[: places[0]]).argmax())
    # The tail thins out. Two Gaussians that are as hard to tell apart have this mass beyond the odds of ALONE.
    distance = max(np.mean(up - across), 1e-3)
    return int(np.searchsorted(own, special.ndtr(distance / 2 - ALONE / distance)))


def _correlation_terms(sample: Sample, blend: Blend) -> np.ndarray:
    """Terms whose weighted sum estimates ½ ∫ √(pq) Σ_y s_y (q(y|z) − p(y|z)), with s_y the predicted sign.

    The classifiers choose the signs and the held-out labels give the size, so noise averages to 0 where taking
    absolute values would add it up. An error in the odds or in the conditionals enters only at second order.
    """
    examples, signs = np.arange(len(sample.labels)), sample.signs
    direction = np.sign(blend.conditionals[:, 1] - blend.conditionals[:, 0])
    expected = (blend.conditionals * direction[:, None]).sum(2)
    surprise = direction[examples, sample.labels] - expected[examples, sample.sides]
    ratio = np.exp(np.minimum(-signs * blend.log_odds / 2, np.log(LARGEST_RATIO)))
    return ratio * ((expected[:, 1] - expected[:, 0]) / 2 + signs * surprise) / 2
