"""Making the splits that a data set lacks. They depend on the data alone, so all runs share them."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pcngd.data.source import Examples, Source
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice, say

HELD_OUT_PART = 5  # a fifth of each class for validation, and another for test
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def named_splits(entries: Sequence[tuple[str, Path]]) -> dict[str, Path]:
    """The files or folders whose names are those of splits, the training split first."""
    found: dict[str, Path] = {}
    for name, path in entries:
        split = SPLIT_NAMES.get(name.lower())
        if split in found:
            raise BadInput(f"both {found[split]} and {path} could be the {split} split; move one of them away.")
        if split:
            found[split] = path
    return {split: found[split] for split in ("train", "valid", "test") if split in found}


def with_all_splits(source: Source, valid_from: str) -> Source:
    """Unless validation is from `test`, that split comes back empty, and the whole test split is tested on."""
    if source.test is None and source.valid is None:
        return _stratified(source, validates=valid_from == "test")
    if valid_from != "test":
        if source.test is not None and source.valid is not None:
            notice(f"--valid-from {valid_from} leaves the data's own validation split unused.")
        test = source.test or source.valid
        assert test is not None
        return replace(source, test=test, valid=test.pick(np.zeros(0, int)))
    if source.test is None:
        say("There is no test split, so half of each class's validation examples serve as one.")
        source = replace(source, test=source.valid, valid=None)
    if source.valid is not None:
        return source
    assert source.test is not None
    places = source.test.by_class(len(source.names))
    shuffled = [np.random.default_rng(number).permutation(queue) for number, queue in enumerate(places)]
    return replace(
        source,
        valid=_joined(source.test, [queue[: len(queue) // 2] for queue in shuffled]),
        test=_joined(source.test, [queue[len(queue) // 2 :] for queue in shuffled]),
    )


def held_out(train: Examples, names: list[str], data_seed: int) -> tuple[Examples, Examples]:
    """What is left to train on, and a fifth of each class: at least one example, but never its only one."""
    is_held = np.zeros(len(train.rows), bool)
    for number, places in enumerate(train.by_class(len(names))):
        part = max(1, len(places) // HELD_OUT_PART) if len(places) > 1 else 0
        is_held[np.random.default_rng([data_seed, number, len(places)]).permutation(places)[:part]] = True
    if not is_held.any():
        raise BadInput("no class has a training example to spare for validation; use --valid-from test.")
    counts = np.bincount(train.labels[is_held], minlength=len(names))
    say(f"{is_held.sum():,} training examples are held out for validation, {counts.min():,} of the rarest class.")
    return train.pick(np.flatnonzero(~is_held)), train.pick(np.flatnonzero(is_held))


def _stratified(source: Source, validates: bool) -> Source:
    train, valid, test, small = [], [], [], []
    for name, places in zip(source.names, source.train.by_class(len(source.names)), strict=True):
        # Seeded by name, so that a new class leaves the others' splits as they were.
        shuffled = np.random.default_rng(zlib.crc32(name.encode(errors="replace"))).permutation(places)
        part = max(1, len(places) // HELD_OUT_PART)
        tested, validated = part * (len(places) > 1), part * (len(places) > 2 and validates)
        test.append(shuffled[:tested])
        valid.append(shuffled[tested : tested + validated])
        train.append(shuffled[tested + validated :])
        small += [name] if len(places) < 3 else []
    parts = {
        name: _joined(source.train, places) for name, places in (("train", train), ("valid", valid), ("test", test))
    }
    sizes = "{:,} for training, {:,} for validation and {:,} for test".format(*(len(p.rows) for p in parts.values()))
    say(f"There is no test split, so each class is split {'3:1:1' if validates else '4:0:1'}: {sizes}.")
    if small:
        notice(f"too small to split three ways: {some_of(small)}. A first example goes to training, a second to test.")
    return replace(source, train=parts["train"], valid=parts["valid"], test=parts["test"])


def _joined(examples: Examples, places: list[np.ndarray]) -> Examples:
    return examples.pick(np.concatenate(places))
