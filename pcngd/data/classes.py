"""Choosing, merging and ordering classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from difflib import get_close_matches

import numpy as np

from pcngd.data.source import Source
from pcngd.data.wording import listing, some_of
from pcngd.errors import BadInput, choose, notice

MOST_LISTED = 30
# A stray has at most so many examples, and the second largest class at least so many times more.
STRAYS = ((2, 5), (10, 50))


def chosen_classes(source: Source, wanted: str | None, by_size: bool = True) -> dict[str, list[int]]:
    """Each class's name and its members among the source's classes, class 0 first: the largest, if `by_size`."""
    counts = np.bincount(source.train.labels, minlength=len(source.names))
    if wanted is None or _means_superclasses(wanted, source):
        found = source.superclasses if wanted else {name: [number] for number, name in enumerate(source.names)}
        classes = dict(sorted(found.items(), key=lambda entry: -counts[entry[1]].sum())) if by_size else found
    else:
        classes = _listed(wanted, source.names)
    if len(classes) < 2:
        fix = "list at least two in --classes" if wanted else "the training data need at least two different labels"
        raise BadInput(f"there is only one class, {next(iter(classes))!r}; {fix}.")
    for name, members in classes.items():
        if not counts[members].sum():
            others = [[source.names[m] for m in merged] for merged in classes.values() if counts[merged].sum()]
            fix = f", or leave it out with {classes_option(others, source.names)}" if len(others) > 1 else ""
            raise BadInput(f"class {name!r} has no training example; add some{fix}.")
    return classes


def common_spellings(folders: Sequence[Sequence[str]]) -> dict[str, str]:
    """For each label, its commonest spelling over all `folders`. If one has both `a` and `A`, they differ."""
    counts = Counter(label for labels in folders for label in labels)
    alike = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        alike[re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", unicodedata.normalize("NFKC", label).casefold().strip())].append(
            label
        )
    spellings = {label: label for label in counts}
    distinct = list(map(set, folders))
    for usual, *others in alike.values():
        if others and all(len(labels & {usual, *others}) <= 1 for labels in distinct):
            notice(f"the class {some_of(others)} is read as {usual!r}.")
            spellings |= dict.fromkeys(others, usual)
    return spellings


def chosen_labels(names: list[str], wanted: str | None) -> tuple[list[str], np.ndarray]:
    """The classes that --classes makes of `names`, and the new number of each of those; -1 if it is left out."""
    if wanted is None or wanted.strip().lower() == "superclasses":
        return names, np.arange(len(names))
    classes = _listed(wanted, names)
    numbers = np.full(len(names), -1)
    for number, members in enumerate(classes.values()):
        numbers[members] = number
    return list(classes), numbers


def classes_option(groups: Sequence[Sequence[str]], names: Sequence[str]) -> str:
    """The option that makes each group one class."""
    return listing("--classes", groups, names, 0) if len(groups) <= MOST_LISTED else "--classes and a list to keep"


def warn_of_strays(names: list[str], labels: np.ndarray, where: Callable[[int], str], wanted: str | None) -> None:
    """A mistyped label weighs as much as any class. `where` locates one of the training `labels`."""
    counts = np.bincount(labels, minlength=len(names))
    classes = [[int(number)] for number in np.argsort(-counts, kind="stable") if counts[number]]
    if wanted and wanted.lower() != "superclasses":
        classes = list(_listed(wanted, names).values())
    sizes = [counts[members].sum() for members in classes]
    second = sorted(sizes)[-2:][0]
    is_stray = [any(0 < size <= most and size * times <= second for most, times in STRAYS) for size in sizes]
    strays = [members[0] for members, stray in zip(classes, is_stray, strict=True) if stray and len(members) == 1]
    if not strays:
        return
    kept = [[names[member] for member in members] for members in classes if members[0] not in strays]
    merged = [list(group) for group in kept]
    homes = {group[0].casefold(): place for place, group in enumerate(kept)}
    lines = ["these labels are so rare that they may be mistakes:"]
    for stray in strays[:MOST_LISTED]:
        first = where(int(np.argmax(labels == stray)))
        lines.append(f"{names[stray]!r}: {counts[stray]} of {len(labels):,} examples, first in {first}")
        for nearest in get_close_matches(names[stray].casefold(), homes, 1, cutoff=0.4):
            merged[homes[nearest]].append(names[stray])
    lines.append(
        f"Each is a class all the same, so they get {len(strays)}/{len(classes)} of every step of a rule that balances "
        "the classes, which can ruin the others' recall."
    )
    lines.append(f"To drop them, give {classes_option(kept, names)}")
    if merged != kept:
        lines.append(f"To merge them, give {classes_option(merged, names)}")
    notice("\n!!!   ".join(lines), "\n!!! warning")


def _means_superclasses(wanted: str, source: Source) -> bool:
    if wanted.strip().lower() != "superclasses":
        return False
    if not source.superclasses:
        raise BadInput("only CIFAR100 has superclasses; merge classes with +, as in --classes 0+1,2+3.")
    return True


def _listed(wanted: str, names: list[str]) -> dict[str, list[int]]:
    classes = {}
    seen = set()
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
