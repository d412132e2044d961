"""Making the splits that a data set lacks. They depend on the data alone, so all runs share them."""

import zlib
from dataclasses import replace

import numpy as np

from pcngd.data.copies import Equals
from pcngd.data.source import Examples, Source
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice, say

HELD_OUT_PART = 5  # a fifth of each class for validation, and another for test
MOST_OF_A_CLASS = 0.05  # an example whose copies are a larger share of its class would swamp a held-out split


def generator_for(name: str) -> np.random.Generator:
    """Seeded by name, so that a new class, client or domain leaves the others' splits as they were."""
    return np.random.default_rng(zlib.crc32(name.encode(errors="replace")))


def with_all_splits(source: Source, valid_from: str) -> Source:
    """Unless validation is from `test`, that split comes back empty, and the whole test split is tested on."""
    held = source.test or source.valid
    if held is None:
        return _stratified(source, validates=valid_from == "test")
    has_both = source.test is not None and source.valid is not None
    if valid_from != "test":
        if has_both:
            notice(f"--valid-from {valid_from} leaves the data's own validation split unused.")
        return replace(source, test=held, valid=held.pick(np.zeros(0, int)))
    if has_both:
        return source
    if source.test is None:
        say("There is no test split, so half of each class's validation examples serve as one.")
    equals = Equals(held)
    by_class = equals.originals_by_class(len(source.names))
    shuffled = [np.random.default_rng(number).permutation(places) for number, places in enumerate(by_class)]
    return replace(
        source,
        valid=equals.with_copies([places[: len(places) // 2] for places in shuffled]),
        test=equals.with_copies([places[len(places) // 2 :] for places in shuffled]),
        cautions=source.cautions + equals.cautions(source.names, "held-out examples"),
    )


def held_out(train: Examples, names: list[str], data_seed: int) -> tuple[Examples, Examples]:
    """What is left to train on, and a fifth of each class: at least one example, but never its only one."""
    equals = Equals(train)
    is_held = np.zeros(len(train.rows), bool)
    for number, places in enumerate(equals.originals_by_class(len(names))):
        if len(places) > 1:
            shuffled = np.random.default_rng([data_seed, number, len(places)]).permutation(places)
            is_held[shuffled[: max(1, len(places) // HELD_OUT_PART)]] = True
    is_held = is_held[equals.original]
    counts = np.bincount(train.labels[is_held], minlength=len(names))
    if not counts.any() or (counts == np.bincount(train.labels)).any():
        raise BadInput("the classes have no training example to spare for validation; use --valid-from test.")
    say(f"{is_held.sum():,} training examples are held out for validation, {counts.min():,} of the rarest class.")
    return train.pick(np.flatnonzero(~is_held)), train.pick(np.flatnonzero(is_held))


def _stratified(source: Source, validates: bool) -> Source:
    equals = Equals(source.train)
    repeats = np.bincount(equals.original)
    pieces: dict[str, list[np.ndarray]] = {"train": [], "valid": [], "test": []}
    small = []
    for name, places in zip(source.names, equals.originals_by_class(len(source.names)), strict=True):
        shuffled = generator_for(name).permutation(places)
        would_swamp = repeats[shuffled] > MOST_OF_A_CLASS * repeats[places].sum()
        shuffled = shuffled[np.argsort(would_swamp, kind="stable")]
        fifth = max(1, len(places) // HELD_OUT_PART)
        tested = fifth * (len(places) > 1)
        validated = fifth * (len(places) > 2 and validates)
        pieces["test"].append(shuffled[:tested])
        pieces["valid"].append(shuffled[tested : tested + validated])
        pieces["train"].append(shuffled[tested + validated :])
        if len(places) < 3:
            small.append(name)
    train, valid, test = map(equals.with_copies, pieces.values())
    sizes = f"{len(train.rows):,} for training, {len(valid.rows):,} for validation and {len(test.rows):,} for test"
    say(f"There is no test split, so each class is split {'3:1:1' if validates else '4:0:1'}: {sizes}.")
    if small:
        notice(f"too small to split three ways: {some_of(small)}. A first example goes to training, a second to test.")
    return replace(
        source, train=train, valid=valid, test=test, cautions=source.cautions + equals.cautions(source.names)
    )
