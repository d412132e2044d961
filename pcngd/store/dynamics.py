"""Measures of a whole curve: the minority initial drop, and τ. They need no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

Curve = Sequence[float | None]


@dataclass(frozen=True)
class Setback:
    """How much worse than at its start a curve gets, and for how long."""

    depth: float
    steps: int  # around the worst point: from the last measurement that was no worse, to the next or the last
    recovered: bool


def rarest(counts: Sequence[int]) -> int:
    """The last of the smallest classes."""
    return min(reversed(range(len(counts))), key=counts.__getitem__)


def setback(steps: Sequence[int], curve: Curve, higher_is_better: bool) -> Setback | None:
    known = [(step, value) for step, value in zip(steps, curve, strict=True) if value is not None]
    if not known:
        return None
    start = known[0][1]
    worse_by = [start - value if higher_is_better else value - start for _, value in known]
    worst = max(range(len(known)), key=worse_by.__getitem__)
    if worse_by[worst] <= 0:
        return Setback(0.0, 0, True)
    before = max(index for index in range(worst) if worse_by[index] <= 0)
    after = next((index for index in range(worst, len(known)) if worse_by[index] <= 0), None)
    return Setback(worse_by[worst], known[-1 if after is None else after][0] - known[before][0], after is not None)


def tau(steps: Sequence[int], macro_recall: Curve, threshold: float) -> int | None:
    """The first measured step at which macro recall reaches the threshold."""
    return next((step for step, value in zip(steps, macro_recall, strict=True) if (value or 0) >= threshold), None)
