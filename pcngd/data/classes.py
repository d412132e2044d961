"""Choosing, merging and ordering classes."""

import numpy as np

from pcngd.data.source import Source
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, choose


def chosen_classes(source: Source, wanted: str | None) -> dict[str, list[int]]:
    """Each class's name and its members among the source's classes, class 0 first."""
    counts = np.bincount(source.train.labels, minlength=len(source.names))
    if wanted is None or _means_superclasses(wanted, source):
        found = source.superclasses if wanted else {name: [number] for number, name in enumerate(source.names)}
        classes = dict(sorted(found.items(), key=lambda entry: -counts[entry[1]].sum()))
    else:
        classes = _listed(wanted, source.names)
    if len(classes) < 2:
        fix = "list at least two in --classes" if wanted else "the training data need at least two different labels"
        raise BadInput(f"there is only one class, {next(iter(classes))!r}; {fix}.")
    for name, members in classes.items():
        if not counts[members].sum():
            raise BadInput(f"class {name!r} has no training example; add some, or leave it out with --classes.")
    return classes


def _means_superclasses(wanted: str, source: Source) -> bool:
    if wanted.strip().lower() != "superclasses":
        return False
    if not source.superclasses:
        raise BadInput("only CIFAR100 has superclasses; merge classes with +, as in --classes 0+1,2+3.")
    return True


def _listed(wanted: str, names: list[str]) -> dict[str, list[int]]:
    classes, seen = {}, set()
    for entry in wanted.split(","):
        # A class may have a + in its own name.
        words = [entry] if entry.strip() in names else entry.split("+")
        members = [number_of(word, names, "class", "--classes") for word in words]
        for member in members:
            if member in seen:
                raise BadInput(f"--classes names {names[member]!r} twice; an example can belong to one class only.")
            seen.add(member)
        classes["+".join(names[member] for member in members)] = members
    return classes


def number_of(word: str, names: list[str], what: str, option: str) -> int:
    """A name wins over a position. Where the names are numbers themselves, only they count."""
    word = word.strip()
    by_position = word.isdecimal() and word not in names and not all(name.lstrip("-").isdecimal() for name in names)
    if by_position and int(word) >= len(names):
        raise BadInput(
            f"{option} asks for {what} {word}, but they are numbered from 0 to {len(names) - 1}: {some_of(names, 30)}."
        )
    return int(word) if by_position else names.index(choose(word, names, what))
