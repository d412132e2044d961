"""The shift between two sets of domains, and between every pair of them."""

from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
from tqdm import tqdm

from pcngd.data.wording import some_of
from pcngd.errors import notice
from pcngd.shift.estimate import SHIFTS, Shift, estimate
from pcngd.shift.inputs import Domains
from pcngd.shift.library import tell_of_classes_left_out
from pcngd.shift.sample import Side, TooFew, halves

Pairs = dict[tuple[str, str], Shift | None]  # None: too few examples


@dataclass(frozen=True)
class Comparison:
    train: list[str]
    test: list[str]
    shift: Shift
    pairs: Pairs | None  # None: not asked for

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.train + self.test))

    def spread(self, side: list[str]) -> dict[str, dict[str, float]] | None:
        """The mean and the largest of each shift over the side's pairs; None if it has no measured pair."""
        within = [shift for pair, shift in (self.pairs or {}).items() if shift and set(pair) <= set(side)]
        if not within:
            return None
        values = {kind: [getattr(shift, kind) for shift in within] for kind in SHIFTS}
        return {kind: {"mean": fmean(values[kind]), "max": max(values[kind])} for kind in SHIFTS}


def compare(domains: Domains, seed: int, max_examples: int, with_pairs: bool) -> Comparison:
    train = domains.train
    test = domains.test
    if both := [name for name in train if name in test]:
        notice(f"{some_of(both)} is on both sides, so each side gets a random half of it.")
    shift = estimate((_pooled(domains, 0, seed), _pooled(domains, 1, seed)), domains.classes, seed, max_examples)
    tell_of_classes_left_out(shift)
    _tell_of_gaps(domains, shift)
    if not with_pairs:
        return Comparison(train, test, shift, None)
    pairs: Pairs = {}
    wanted = list(combinations(dict.fromkeys(train + test), 2))
    for a, b in tqdm(wanted, unit="pair", leave=False, disable=None):
        pairs[a, b] = shift if ([a], [b]) == (train, test) else _pair(domains, a, b, seed, max_examples)
    return Comparison(train, test, shift, pairs)


def _pooled(domains: Domains, side: int, seed: int) -> Side:
    """Each domain has the same weight, as it has in a training step."""
    sides = [domains.train, domains.test]
    names = sorted(sides[side])
    others = sorted(sides[1 - side])
    half = side if names == others else int(names > others)  # the same after a swap
    parts = []
    for name in names:
        part = domains.by_name[name]
        if name in others:
            part = part.pick(halves(part.labels, seed)[half])
        parts.append(part)
    return Side(
        some_of(sides[side]),
        np.concatenate([part.features for part in parts]),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.weights / part.weights.sum() for part in parts]),
    )


def _pair(domains: Domains, a: str, b: str, seed: int, max_examples: int) -> Shift | None:
    sides = domains.by_name[a], domains.by_name[b]
    try:
        return estimate(sides, domains.classes, seed, max_examples, noise_floor=False)
    except TooFew as error:
        notice(f"one pair is not measured, for {error}")
        return None


def _tell_of_gaps(domains: Domains, shift: Shift) -> None:
    used = np.unique(np.concatenate([domain.labels for domain in domains.by_name.values()]))
    for name, domain in domains.by_name.items():
        absent = [domains.classes[label] for label in np.setdiff1d(used, domain.labels)]
        if absent := [label for label in absent if label not in shift.classes_left_out]:
            notice(
                f"domain {name!r} has no example of {some_of(absent)}: the other domains of its side stand in, "
                "and its pairs are measured on the other classes."
            )
