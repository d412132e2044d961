"""Measures of a whole curve: the minority initial drop, and τ. They need no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from pcngd.store.measures import Row, best_row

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


def initial_part(rows: Sequence[Row]) -> Sequence[Row]:
    """The measurements up to the best on validation data, since what follows is overfitting and no initial drop.

    A run that never improved on its start has not left the drop, so all of it counts.
    """
    best = best_row(rows)
    if best is None or best["step"] == 0:
        return rows
    return [row for row in rows if row["step"] <= best["step"]]


def setback(steps: Sequence[int], curve: Curve, higher_is_better: bool) -> Setback | None:
    known = [(step, value) for step, value in zip(steps, curve, strict=True) if value is not None]
    if not known:
        return None
    start = known[0][1]
    sign = -1 if higher_is_better else 1
    worse_by = {step: sign * (value - start) for step, value in known}
    worst_step = max(worse_by, key=worse_by.__getitem__)
    if worse_by[worst_step] <= 0:
        return Setback(0.0, 0, True)
    no_worse = [step for step, amount in worse_by.items() if amount <= 0]
    began = max(step for step in no_worse if step < worst_step)
    recoveries = [step for step in no_worse if step > worst_step]
    ended = min(recoveries, default=max(worse_by))
    return Setback(worse_by[worst_step], ended - began, bool(recoveries))


def tau(steps: Sequence[int], macro_recall: Curve, threshold: float) -> int | None:
    """The first measured step at which macro recall reaches the threshold."""
    return next((step for step, value in zip(steps, macro_recall, strict=True) if (value or 0) >= threshold), None)
