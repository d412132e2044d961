"""From a source and the data options to the three splits that a run uses."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pcngd.data import white_of
from pcngd.data.classes import chosen_classes
from pcngd.data.copies import copies_of_training
from pcngd.data.domains import check_domains, has_domains, split_by_domain
from pcngd.data.imbalance import kept_counts
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source, blocks, read_source
from pcngd.data.splits import held_out, with_all_splits
from pcngd.data.wording import some_of
from pcngd.errors import notice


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
    cautions: list[str] = field(default_factory=list)  # sentences for the reader of the report
    # For `valid` and `test`, each class's number of copies of training examples. Empty if none were looked for.
    copies: dict[str, list[int]] = field(default_factory=dict)


def prepare(options: DataOptions, standardise: bool = True) -> Data:
    """`standardise` is off for a network that brings its own input statistics."""
    source = read_source(options)
    if has_domains(source, options):
        source = split_by_domain(source, options)
    else:
        source = with_all_splits(source, options.valid_from)
    classes = chosen_classes(source, options.classes, by_size=options.reader.is_published or not options.private)
    names = list(classes)
    splits = _splits_of(source, classes, options)
    preprocessing: dict[str, Any] = {}
    if source.fit:
        encoded, preprocessing = source.fit(np.sort(splits["train"].rows))
        splits = {name: replace(examples, inputs=encoded) for name, examples in splits.items()}
    train = splits["train"]
    holders = source.holders
    if standardise and train.inputs.dtype.kind != "f":
        if source.statistics:
            preprocessing |= source.statistics
        elif options.private:
            preprocessing |= _fixed_statistics(train, options)
        else:
            preprocessing |= holders.statistics(train) if holders else _statistics(train)
    return Data(
        names=names,
        counts=np.bincount(train.labels).tolist(),
        shape=train.inputs.shape[1:],
        splits=splits,
        preprocessing=preprocessing,
        fingerprint=holders.fingerprint(names, splits) if holders else _fingerprint(names, splits),
        group_names=source.group_names,
        domains=source.domains,
        holders=holders.ranks if holders else None,
        cautions=source.cautions,
        copies=copies_of_training(splits, names),
    )


def _splits_of(source: Source, classes: dict[str, list[int]], options: DataOptions) -> dict[str, Examples]:
    """With the chosen classes alone, and the training split cut."""
    members = list(classes.values())
    splits = {"train": _training_examples(source, members, options)}
    for name, examples in (("valid", source.valid), ("test", source.test)):
        assert examples is not None
        places = examples.by_class(len(source.names))
        chosen = [np.concatenate([places[member] for member in merged]) for merged in members]
        splits[name] = _relabelled(examples, chosen)
        absent = [label for label, found in zip(classes, chosen, strict=True) if not len(found)]
        if absent and (name == "test" or options.valid_from == "test"):
            listed = some_of(absent)
            notice(f"the {name} split has no example of {listed}: such a recall is null, and not in the macro recall.")
    if options.valid_from == "train":
        splits["train"], splits["valid"] = held_out(splits["train"], list(classes), options.data_seed)
    if source.domains:
        check_domains(source, splits, list(classes))
    return splits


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


def _fixed_statistics(train: Examples, options: DataOptions) -> dict[str, list[float]]:
    """For a run that reports an ε, since the training set's own would tell of every client."""
    channels = train.inputs.shape[1]
    if train.inputs.dtype in (np.uint8, np.uint16) and len(train.inputs.shape) == 4:
        white = white_of(options.Dataset, train.inputs.dtype.itemsize)
        return {"mean": [white / 2] * channels, "std": [white / 4] * channels}
    notice("a run that reports an ε uses these inputs as they are; scale them by public constants, and save floats.")
    return {"mean": [0.0] * channels, "std": [1.0] * channels}


def _statistics(train: Examples) -> dict[str, list[float]]:
    """Of each channel, or each feature of a row."""
    channels = train.inputs.shape[1]
    origin = train.inputs[train.rows[:1]].reshape(channels, -1).mean(1)  # keeps the squares small
    sums = np.zeros(channels)
    squares = np.zeros(channels)
    count = 0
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
