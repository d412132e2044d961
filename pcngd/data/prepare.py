"""From a source and the data options to the three splits that a run uses."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pcngd.data.classes import chosen_classes
from pcngd.data.domains import check_domains, has_domains, split_by_domain
from pcngd.data.imbalance import kept_counts
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source, read_source
from pcngd.data.splits import held_out, with_all_splits
from pcngd.data.wording import some_of
from pcngd.errors import notice

NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Data:
    """Each split is sorted by class."""

    names: list[str]
    counts: list[int]  # of training examples
    shape: tuple[int, ...]  # of one input
    splits: dict[str, Examples]
    preprocessing: dict[str, Any]  # all that is needed to treat a new input alike, as JSON
    fingerprint: str
    group_names: list[str] = field(default_factory=list)
    domains: dict[str, list[int]] = field(default_factory=dict)  # each split's, as listed; empty without domains
    holders: np.ndarray | None = None  # where the groups are clients with files of their own: the process of each


def prepare(options: DataOptions, standardise: bool = True) -> Data:
    """`standardise` is off for a network that brings its own input statistics."""
    source = read_source(options)
    source = (
        split_by_domain(source, options)
        if has_domains(source, options)
        else with_all_splits(source, options.valid_from)
    )
    classes = chosen_classes(source, options.classes)
    members = list(classes.values())
    splits = {"train": _training_examples(source, members, options)}
    for name, examples in (("valid", source.valid), ("test", source.test)):
        assert examples is not None
        places = examples.by_class(len(source.names))
        splits[name] = _relabelled(examples, [np.concatenate([places[m] for m in merged]) for merged in members])
        absent = [label for label, merged in classes.items() if not any(len(places[m]) for m in merged)]
        if absent and (name == "test" or options.valid_from == "test"):
            listed = some_of(absent)
            notice(f"the {name} split has no example of {listed}: such a recall is null, and not in the macro recall.")
    if options.valid_from == "train":
        splits["train"], splits["valid"] = held_out(splits["train"], list(classes), options.data_seed)
    if source.domains:
        check_domains(source, splits, list(classes))
    preprocessing: dict[str, Any] = {}
    if source.fit:
        encoded, preprocessing = source.fit(np.sort(splits["train"].rows))
        splits = {name: replace(examples, inputs=encoded) for name, examples in splits.items()}
    train = splits["train"]
    if standardise and train.inputs.dtype.kind != "f":
        preprocessing = source.statistics or (source.holders.statistics if source.holders else _statistics)(train)
    names, counts = list(classes), np.bincount(train.labels).tolist()
    fingerprint = (source.holders.fingerprint if source.holders else _fingerprint)(names, splits)
    shape = train.inputs.shape[1:]
    ranks = source.holders.ranks if source.holders else None
    return Data(names, counts, shape, splits, preprocessing, fingerprint, source.group_names, source.domains, ranks)


def _training_examples(source: Source, members: list[list[int]], options: DataOptions) -> Examples:
    """Depends on the data options alone. A harder cut keeps a subset of what a milder one keeps."""
    places = source.train.by_class(len(source.names))
    queues = []
    for merged in members:
        shuffled = [np.random.default_rng([options.data_seed, member]).permutation(places[member]) for member in merged]
        # The members take turns, so any cut draws evenly from them.
        turns = np.concatenate([np.arange(len(queue)) for queue in shuffled])
        queues.append(np.concatenate(shuffled)[np.argsort(turns, kind="stable")])
    available = np.array([len(queue) for queue in queues])
    counts = kept_counts(available, options.imbalance, options.profile, options.majority)
    return _relabelled(source.train, [np.sort(queue[:count]) for queue, count in zip(queues, counts, strict=True)])


def _relabelled(examples: Examples, places: list[np.ndarray]) -> Examples:
    labels = np.repeat(np.arange(len(places)), [len(queue) for queue in places])
    return replace(examples.pick(np.concatenate(places)), labels=labels)


def blocks(examples: Examples) -> Iterator[np.ndarray]:
    """The inputs, a few at a time."""
    at_once = max(1, NUMBERS_AT_ONCE // int(np.prod(examples.inputs.shape[1:])))
    for start in range(0, len(examples.rows), at_once):
        yield examples.inputs[examples.rows[start : start + at_once]]


def _statistics(train: Examples) -> dict[str, list[float]]:
    """Of each channel, or each feature of a row."""
    channels = train.inputs.shape[1]
    origin = train.inputs[train.rows[:1]].reshape(channels, -1).mean(1)  # keeps the squares small
    sums, squares, count = np.zeros(channels), np.zeros(channels), 0
    for block in blocks(train):
        centred = block.reshape(len(block), channels, -1) - origin[:, None]
        sums += np.einsum("ncp->c", centred)
        squares += np.einsum("ncp,ncp->c", centred, centred)
        count += centred.size // channels
    deviation = np.sqrt((squares / count - (sums / count) ** 2).clip(min=0))
    return {"mean": (origin + sums / count).tolist(), "std": np.where(deviation > 1e-9, deviation, 1).tolist()}


def _fingerprint(names: list[str], splits: dict[str, Examples]) -> str:
    digest = hashlib.sha256(json.dumps(names).encode())
    for examples in splits.values():
        digest.update(f"{examples.inputs.dtype}{examples.inputs.shape[1:]}".encode())
        digest.update(examples.labels.astype("<i8").tobytes())
        if examples.groups is not None:
            digest.update(examples.groups.astype("<i8").tobytes())
        for block in blocks(examples):
            digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()
