"""The search behind LR=auto. Every method gets the same one, on validation data.

The rates lie on a ladder whose rungs are a factor of about 1.8 apart. The first replica scans every second rung for a
quarter of the budget, and then climbs from the best of them to a rung that beats both its neighbours. The climb is
repeated with all replicas. The scores after logit adjustment then get the same search, which reuses these trials.
"""

import math
import operator
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from pcngd.store.measures import SELECTED_BY, Row

START = 0.03
KEYS = (SELECTED_BY, "shifted/valid_macro_recall")  # the plain score, and that after logit adjustment
FURTHEST_RUNG = 12  # a factor of 1,000 from the start
FURTHEST_LEVEL_RUNG = 8  # while the scores neither rise nor fall: a factor of 100
MOST_PEAKS = 2
MOST_MOVES = 6  # of one climb
# At these shares of the budget, a trial is dropped if it trails by this share of what the leader has gained.
STAGES = {0.25: 0.25, 0.5: 0.08}
NOISE = 0.01  # a smaller gap in macro recall drops nobody
WEAK = 0.1  # while no rate has gained this much over chance, none clearly trails
NO_SIGNAL = 0.03  # this near to chance, recall is luck, and the training loss says more

# Runs a rate on these replicas for at least a share of the budget.
# Returns each replica's measurements up to there, or None for one that has diverged.
Trial = Callable[[float, float, Sequence[int]], Sequence[Sequence[Row] | None]]


class TrialScore(NamedTuple):
    gain: float  # of the best validation macro recall so far, over chance
    fit: float  # for ties: how well the training set is learned


class Outcome(NamedTuple):
    rate: float | None  # None: every rate diverged on some replica
    shifted_rate: float | None  # the best after logit adjustment
    is_inside: bool  # whether the rates on both sides of these were tried


def search(trial: Trial, replicas: Sequence[int], start: float = START) -> Outcome:
    """Finds the best rates for the plain and for the logit-adjusted scores. The first of `replicas` explores."""
    ladder = Ladder(trial, replicas, start)
    for key in (*KEYS, SELECTED_BY):  # the second one's trials may have brought up a rival for the first
        ladder.explore(key)
    plain, shifted = (ladder.leader(key, replicas) for key in KEYS)
    if ladder.score(plain, SELECTED_BY, replicas).gain == -math.inf:
        return Outcome(None, None, False)
    is_inside = {plain - 1, plain + 1, shifted - 1, shifted + 1} <= ladder.tried
    return Outcome(rate_at(start, plain), rate_at(start, shifted), is_inside)


class Ladder:
    """The trials of one search, by rung. Each decision goes by a `key`, the name of a validation score."""

    def __init__(self, trial: Trial, replicas: Sequence[int], start: float) -> None:
        self.trial = trial
        self.replicas = replicas
        self.first = replicas[:1]
        self.start = start
        self.tried: set[int] = set()
        self.ended: dict[int, set[int]] = {}  # the replicas that have had the whole budget

    def explore(self, key: str) -> None:
        for rung in self.peaks(key, min(STAGES))[:MOST_PEAKS]:
            if not self.ended or self.has_hope(rung, key, self.first):
                self.score(rung, key, self.first)
        if self.score(self.leader(key, self.first), key, self.first).gain <= 0:  # some rate may learn late
            self.peaks(key, 1)
        self.climb(key, self.first)
        self.score(self.leader(key, self.first), key, self.replicas)
        self.climb(key, self.replicas)

    def peaks(self, key: str, share: float) -> list[int]:
        """Scans every second rung, and returns those that beat their neighbours, the best first."""
        rungs = [0, -2, 2]
        while open_ends := [rung for rung in (min(rungs), max(rungs)) if self.is_open(rung, rungs, share)]:
            rungs += [rung + 2 if rung > 0 else rung - 2 for rung in open_ends]
        scores = {rung: self.score(rung, key, self.first, share) for rung in rungs}
        ranked = sorted(rungs, key=scores.__getitem__, reverse=True)
        return [rung for place, rung in enumerate(ranked) if not {rung - 2, rung + 2} & set(ranked[:place])]

    def is_open(self, end: int, rungs: Sequence[int], share: float) -> bool:
        """Whether a scan goes on past this end. It does until the end clearly trails, as a second peak may follow."""
        at_end = [self.score(end, key, self.first, share) for key in KEYS]
        best = [max(self.score(rung, key, self.first, share) for rung in rungs) for key in KEYS]
        if any(map(operator.eq, at_end, best)):
            return abs(end) < FURTHEST_RUNG
        if at_end[0].gain == -math.inf or abs(end) >= FURTHEST_LEVEL_RUNG:
            return False
        learned = [place for place, score in enumerate(best) if score.gain >= WEAK]
        # A rule may leave the rare classes at chance over a wide range below the rates that work.
        if not learned or (end > 0 and len(learned) < len(KEYS)):
            return True
        return any(_keeps_up(at_end[place], best[place], min(STAGES)) for place in learned)

    def climb(self, key: str, replicas: Sequence[int]) -> None:
        """Gives the leader's rivals the whole budget on `replicas`, until it has none left."""
        for _ in range(MOST_MOVES):
            leader = self.leader(key, replicas)
            for rung in self.rivals(key, replicas):
                self.score(rung, key, replicas)
            if self.leader(key, replicas) == leader:
                return

    def rivals(self, key: str, replicas: Sequence[int]) -> list[int]:
        """The rungs that might beat the leader on `replicas`, judged by how they do on the first replica."""
        leader = self.leader(key, replicas)
        gains = [score.gain for score in self.scores(leader, key, replicas)]
        if min(gains) == -math.inf:
            return [leader - 1, leader - 2]
        if min(gains) <= max(gains) / 2:  # a replica has stalled, so the first says little about the others
            return [leader - 1, leader - 2, leader + 1]
        for rung in (leader - 1, leader + 1):
            if abs(rung) <= FURTHEST_RUNG and self.has_hope(rung, key, replicas):
                self.score(rung, key, self.first)
        if len(replicas) == 1:
            return []
        others = {rung: self.score(rung, key, self.first).gain for rung in self.ended if rung != leader}
        runner_up = max(others, key=others.__getitem__, default=None)
        noise = max(NOISE, stdev(gains))
        to_beat = min(gains[0], fmean(gains))
        is_close = runner_up is not None and others[runner_up] >= to_beat - noise
        return [rung for rung in others if others[rung] > fmean(gains) + noise or (rung == runner_up and is_close)]

    def has_hope(self, rung: int, key: str, replicas: Sequence[int]) -> bool:
        """Whether the first replica keeps up, stage by stage, with the leader's mean over `replicas`."""
        leader = self.leader(key, replicas)
        return all(
            _keeps_up(self.score(rung, key, self.first, share), self.score(leader, key, replicas, share), share)
            for share in STAGES
        )

    def leader(self, key: str, replicas: Sequence[int]) -> int:
        """The best of the rungs that have had the whole budget on `replicas`."""
        complete = [rung for rung, ended in self.ended.items() if ended.issuperset(replicas)]
        return max(complete, key=lambda rung: self.score(rung, key, replicas))

    def score(self, rung: int, key: str, replicas: Sequence[int], share: float = 1) -> TrialScore:
        """The mean over `replicas`. Of two rungs that diverge, the lower one is better."""
        scores = self.scores(rung, key, replicas, share)
        gain = fmean(score.gain for score in scores)
        if gain == -math.inf:
            return TrialScore(gain, -rung)
        return TrialScore(gain, fmean(score.fit for score in scores))

    def scores(self, rung: int, key: str, replicas: Sequence[int], share: float = 1) -> list[TrialScore]:
        self.tried.add(rung)
        if share == 1:
            self.ended.setdefault(rung, set()).update(replicas)
        return [score_of(rows, key) for rows in self.trial(rate_at(self.start, rung), share, replicas)]


def _keeps_up(score: TrialScore, ahead: TrialScore, share: float) -> bool:
    return score.gain >= ahead.gain - max(NOISE, STAGES[share] * ahead.gain)


def rate_at(start: float, rung: int) -> float:
    """The rate that lies so many rungs above `start`. Four rungs make a factor of 10.

    >>> [rate_at(0.03, rung) for rung in range(-2, 3)]
    [0.01, 0.018, 0.03, 0.055, 0.1]
    >>> [rate_at(1, rung) for rung in range(-2, 3)]
    [0.3, 0.55, 1.0, 1.8, 3.0]
    """
    decades, place = divmod(rung, 4)
    factors = (1, 5.5 / 3, 10 / 3, 6) if f"{start:e}".startswith("3") else (1, 1.8, 3, 5.5)
    return float(f"{start * 10.0**decades * factors[place]:.3g}")


def score_of(rows: Sequence[Row] | None, key: str) -> TrialScore:
    if rows is None:
        return TrialScore(-math.inf, 0)
    last = rows[-1]
    if last.get(key) is None:  # the logits were too many to adjust
        key = SELECTED_BY
    chance = 1 / sum(recall is not None for recall in last["valid/recall"])
    fit = last["train/accuracy"] - min(last["train/loss"])
    # The first steps still have the luck of the initial weights, which is no sign of learning.
    if max(row[key] for row in rows if row["step"] >= last["step"] / 10) <= chance + NO_SIGNAL:
        return TrialScore(0, fit)
    return TrialScore(max(row[key] for row in rows[1:] or rows) - chance, fit)
