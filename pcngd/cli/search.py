"""The search behind LR=auto. Every method gets the same one, on one replica's validation data.

The rates lie on a ladder, about a factor of 3 apart. Three are tried for a quarter of the budget, and the ladder is
widened until the best lies inside. That one runs to the end. Then its neighbours go on for as long as they have hope,
and one that ends higher takes its place, with a new neighbour of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pcngd.store.measures import SELECTED_BY, Row

START = 0.03
MOST_TRIALS = 9
# At these shares of the budget, a trial is dropped if it trails by this share of what the leader has gained.
STAGES = {0.25: 0.25, 0.5: 0.08}
NOISE = 0.01  # a smaller gap in macro recall drops nobody
NO_SIGNAL = 0.03  # this near to chance, recall is luck, and the training loss says more

# Runs a rate for at least a share of the budget, and returns its measurements up to there; None if it diverged.
Trial = Callable[[float, float], Sequence[Row] | None]


class Score(NamedTuple):
    gain: float  # of the best validation macro recall so far, over chance
    fit: float  # for ties: how well the training set is learned


class Outcome(NamedTuple):
    rate: float | None  # None: all diverged
    is_inside: bool


def search(trial: Trial, start: float = START) -> Outcome:
    tried: set[int] = set()

    def score(rung: int, share: float) -> Score:
        tried.add(rung)
        rows = trial(rate_at(start, rung), share)
        return Score(-math.inf, -rung) if rows is None else score_of(rows)

    early = {rung: score(rung, min(STAGES)) for rung in (0, -1, 1)}
    while (leader := max(early, key=early.__getitem__)) in (min(early), max(early)) and len(tried) < MOST_TRIALS - 2:
        beyond = leader - 1 if leader == min(early) else leader + 1
        early[beyond] = score(beyond, min(STAGES))

    def has_hope(rung: int) -> bool:
        for share, allowed in STAGES.items() if final[leader].gain > -math.inf else ():
            ahead = score(leader, share).gain
            if score(rung, share).gain < ahead - max(NOISE, allowed * ahead):
                return False
        return True

    final, judged = {leader: score(leader, 1)}, {leader}
    while waiting := [rung for rung in (leader - 1, leader + 1) if rung not in judged]:
        if waiting[0] not in tried and len(tried) >= MOST_TRIALS:
            break
        judged.add(waiting[0])
        if has_hope(waiting[0]):
            final[waiting[0]] = score(waiting[0], 1)
            leader = max(final, key=final.__getitem__)
    return Outcome(rate_at(start, leader) if final[leader].gain > -math.inf else None, not waiting)


def rate_at(start: float, rung: int) -> float:
    """From 0.03 or 0.1: …, 0.01, 0.03, 0.1, 0.3, …"""
    decades, is_between = divmod(rung, 2)
    step = 10 / 3 if f"{start:e}".startswith("3") else 3
    return float(f"{start * 10.0**decades * (step if is_between else 1):.3g}")


def score_of(rows: Sequence[Row]) -> Score:
    last = rows[-1]
    chance = 1 / sum(recall is not None for recall in last["valid/recall"])
    gain = max(row[SELECTED_BY] for row in rows[1:] or rows) - chance
    return Score(gain if gain > NO_SIGNAL else 0, last["train/accuracy"] - min(last["train/loss"]))
