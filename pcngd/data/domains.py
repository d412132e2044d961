"""Data split over domains: which are on each side, and the three splits that follow."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from pcngd.data import WHERE_DOMAINS_ARE
from pcngd.data.classes import number_of
from pcngd.data.copies import Equals
from pcngd.data.options import DataOptions
from pcngd.data.source import UNKNOWN, Examples, Source, read_source
from pcngd.data.splits import generator_for
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

HELD_OUT_PART = 6  # of each training domain, for validation


def read_domains(options: DataOptions) -> tuple[list[str], dict[str, Examples]]:
    """The class names, and every example of every domain. No input is copied. `sides` picks among the keys."""
    source = read_source(options)
    if not has_domains(source, options):
        raise BadInput(f"{options.Dataset} has no domains here; {WHERE_DOMAINS_ARE}.")
    everything = _joined([part for part in (source.train, source.valid, source.test) if part is not None])
    if source.fit:
        everything = replace(everything, inputs=source.fit(everything.rows)[0])
    return source.names, {name: _of_domain(everything, number) for number, name in enumerate(source.group_names)}


def sides(options: DataOptions, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The training and the test domains, among all `names`. A list that is left out means all the others."""
    names = list(names)
    if options.Dataset == "ColoredMNIST":  # its domains are made to order
        count = len(options.flip_probabilities()[0])
        return names[:count], names[count:]
    train = _listed(options.train_domains, names, "--train-domains")
    test = _listed(options.test_domains, names, "--test-domains")
    if not train and not test:
        raise BadInput(f"give --test-domains, --train-domains or both; the domains are {some_of(names, 30)}.")
    others = [name for name in names if name not in train + test]
    if not (train and test) and not others:
        raise BadInput(f"no domain is left to {'test' if train else 'train'} on; list fewer of {some_of(names, 30)}.")
    return train or others, test or others


def has_domains(source: Source, options: DataOptions) -> bool:
    """A table's groups are clients."""
    found = bool(source.group_names) and options.reader.has_domains is not False
    if not found and (asking := options.needs_domains()):
        raise BadInput(f"{asking} needs domains, and these data have none; {WHERE_DOMAINS_ARE}.")
    return found


def split_by_domain(source: Source, options: DataOptions) -> Source:
    """Validation is on the training domains, so choosing by it never looks at a test domain."""
    if options.valid_from != "test":
        raise BadInput("data with domains are validated on a part of each training domain; leave out --valid-from.")
    names = source.group_names
    train, test = ([names.index(name) for name in side] for side in _sides_of_a_run(source, options))
    trained = _joined([_own_examples(number, source.train, source.test) for number in train])
    cautions = source.cautions
    valid = source.valid and source.valid.pick(np.flatnonzero(np.isin(groups_of(source.valid), [*train, UNKNOWN])))
    if valid is None or not len(valid.rows):
        equals = Equals(trained)
        cautions = cautions + equals.cautions(source.names, "examples of the training domains")
        is_held = np.zeros(len(trained.rows), bool)
        for number in train:
            places = np.flatnonzero(equals.is_original & (groups_of(trained) == number))
            is_held[places] = _held_out(trained.labels[places], names[number])
        valid = trained.pick(np.flatnonzero(is_held[equals.original]))
        trained = trained.pick(np.flatnonzero(~is_held[equals.original]))
    tested = _joined([_own_examples(number, source.test, source.train) for number in test])
    splits = [trained, tested, valid]
    used = np.unique(np.concatenate([split.labels for split in splits]))  # a class may be in unused domains only
    trained, tested, valid = (replace(split, labels=np.searchsorted(used, split.labels)) for split in splits)
    classes = [source.names[number] for number in used]
    domains = {"train": train, "valid": train, "test": test}
    return replace(source, names=classes, train=trained, valid=valid, test=tested, domains=domains, cautions=cautions)


def check_domains(source: Source, splits: dict[str, Examples], classes: list[str]) -> None:
    """Once classes are chosen and cut."""
    if not len(splits["valid"].rows):
        raise BadInput("the training domains have no example to spare for validation; give them more examples.")
    for split, fate in (("train", "its loss is over the other classes"), ("test", "its accuracy is over the others")):
        for number in source.domains[split]:
            name = source.group_names[number]
            labels = _of_domain(splits[split], number).labels
            if not len(labels):
                raise BadInput(f"domain {name!r} keeps no example; leave it out, or keep more classes or examples.")
            absent = [classes[label] for label in np.setdiff1d(np.arange(len(classes)), labels)]
            if absent:
                notice(f"domain {name!r} has no example of {some_of(absent)} to {split} on: {fate}.")


def size_before_holding_out(size: int) -> int:
    return size + ceil(size / (HELD_OUT_PART - 1))


def groups_of(examples: Examples) -> np.ndarray:
    assert examples.groups is not None
    return examples.groups


def _listed(wanted: str | None, names: list[str], option: str) -> list[str]:
    words = [] if wanted is None else [wanted] if wanted in names else wanted.split(",")
    listed = [names[number_of(word, names, "domain", option)] for word in words]
    for name in listed:
        if listed.count(name) > 1:
            raise BadInput(f"{option} names {name!r} twice; list each domain once.")
    return listed


def _sides_of_a_run(source: Source, options: DataOptions) -> tuple[list[str], list[str]]:
    names = source.group_names
    as_saved = source.test is not None and options.train_domains is None and options.test_domains is None
    if as_saved:
        assert source.test is not None
        train, test = ([names[n] for n in np.unique(groups_of(part))] for part in (source.train, source.test))
    else:
        train, test = sides(options, names)
    both = [name for name in train if name in test]
    if both and not as_saved:
        raise BadInput(
            f"{some_of(both)} is among both --train-domains and --test-domains, so the test would not be on a new "
            "domain; keep it on one side. valid/domain_accuracy scores held-out examples of each training domain."
        )
    if both:
        notice(f"the train and test splits both have examples of {some_of(both)}, so that is no new domain.")
    return train, test


def _own_examples(number: int, *splits: Examples | None) -> Examples:
    """From the first split that has any."""
    parts = [_of_domain(split, number) for split in splits if split is not None]
    return next((part for part in parts if len(part.rows)), parts[0])


def _held_out(labels: np.ndarray, name: str) -> np.ndarray:
    """Evenly over a domain's classes, but never a class's only example."""
    shuffled = generator_for(name).permutation(len(labels))
    held = np.zeros(len(shuffled), bool)
    held[shuffled[np.argsort(labels[shuffled], kind="stable")][::HELD_OUT_PART]] = True
    return held & (np.bincount(labels)[labels] > 1)


def _of_domain(examples: Examples, number: int) -> Examples:
    return examples.pick(np.flatnonzero(groups_of(examples) == number))


def _joined(parts: list[Examples]) -> Examples:
    return parts[0].followed_by(*parts[1:])
