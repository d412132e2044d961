"""Columns that give the class away, judged from counts that can be added up over clients."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

# The keys of gaps, and of the values that are too rare to count singly. No hash has them.
GAP = 0
OTHERS = 1
COMMON = 0.05  # a value with this share of the rows always counts singly
FEWEST_IN_CLASS = 3  # with fewer examples, a match may be chance
FEWEST_ROWS = 20
# How many rows may disagree, as a share of the class or of the rest, whichever is smaller.
EXACT = 0.01
NEAR = 0.1
UNLIKELY = 1e-4
STRONG = 0.94  # the macro recall from which one column alone is suspect
STRONG_ORDER = 0.8  # the same for numbers in order, as a share of the way from chance to no mistake


@dataclass(frozen=True)
class ClassCounts:
    """How a column's values fall into the classes."""

    keys: np.ndarray  # a hash of each value
    counts: np.ndarray  # (keys, classes)
    # With the numbers sorted: how many have a neighbour of their class beyond chance, and how many could have.
    neighbours: np.ndarray
    most_values: int  # that are counted singly

    @classmethod
    def of(
        cls, values: np.ndarray, labels: np.ndarray, classes: int, most_values: int, in_order: np.ndarray
    ) -> "ClassCounts":
        """`in_order` says which rows count for `neighbours`."""
        keys = np.where(np.isnan(values), np.uint64(GAP), pd.util.hash_array(values) | np.uint64(2))
        keys, numbers, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        keys, merged = _merge_rare(keys, sizes, most_values)
        counts = np.bincount(merged[numbers] * classes + labels, minlength=len(keys) * classes)
        neighbours = _neighbours(values[in_order], labels[in_order])
        return cls(keys, counts.reshape(-1, classes), neighbours, most_values)

    @classmethod
    def total(cls, parts: Sequence["ClassCounts"]) -> "ClassCounts":
        keys, numbers = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
        stacked = np.concatenate([part.counts for part in parts])
        keys, merged = _merge_rare(keys, np.bincount(numbers, stacked.sum(1)), parts[0].most_values)
        counts = np.zeros((len(keys), stacked.shape[1]), int)
        np.add.at(counts, merged[numbers], stacked)
        return cls(keys, counts, np.sum([part.neighbours for part in parts], 0), parts[0].most_values)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Of the classes."""
        return np.asarray(self.counts.sum(0))

    def classes_marked_by(self, counts: np.ndarray, tolerance: float) -> set[int]:
        """The classes whose rows are just those that some line of `counts` tallies."""
        smaller_side = np.minimum(self.sizes, self.sizes.sum() - self.sizes)
        disagreeing = (self.sizes - counts) + (counts.sum(1, keepdims=True) - counts)
        is_marked = (disagreeing <= tolerance * smaller_side).any(0) & (smaller_side >= FEWEST_IN_CLASS)
        return set(np.flatnonzero(is_marked).tolist())

    @cached_property
    def marked(self) -> set[int]:
        """The classes that have a value to themselves, in all their rows."""
        return self.classes_marked_by(self.counts[self.keys != OTHERS], EXACT)

    def renames_label(self) -> bool:
        """Every value belongs to one class, and some class has just one value."""
        strays = self.sizes.sum() - self.counts.max(1).sum()
        return bool(self.marked) and strays <= EXACT * (self.sizes.sum() - self.sizes.max())

    def class_of_gaps(self) -> int | None:
        """The class that gaps, or filled cells, single out."""
        gaps = self.counts[self.keys == GAP].sum(0)
        for counts in sorted([gaps, self.sizes - gaps], key=np.sum):
            number = int(counts.argmax())
            elsewhere = self.sizes.sum() - self.sizes[number]
            is_exclusive = counts[number] == counts.sum() >= max(self.sizes[number], FEWEST_ROWS) / 2
            if (is_exclusive and elsewhere >= FEWEST_ROWS) or number in self.classes_marked_by(counts[None], NEAR):
                return number
        return None

    def class_of_flag(self) -> tuple[int, float]:
        """For a flag that is raised in one class only: that class, and the share of it that is flagged."""
        raised = min(self.counts, key=np.sum)
        number = int(raised.argmax())
        chance = (self.sizes[number] / self.sizes.sum()) ** raised[number]
        if len(self.keys) != 2 or raised[number] < (1 - EXACT) * raised.sum() or chance > UNLIKELY:
            return number, 0.0
        return number, raised[number] / self.sizes[number]

    def is_strong(self) -> bool:
        """Whether this column alone nearly always tells the class of a row, when judged by the other rows."""
        beyond_chance, possible = self.neighbours
        if self.marked or (possible >= FEWEST_ROWS / 2 and beyond_chance >= STRONG_ORDER * possible):
            return True
        counts = self.counts[:, self.sizes >= FEWEST_IN_CLASS]
        if counts.shape[1] < 2:
            return False
        sizes = counts.sum(0)
        runner_up = np.sort(counts / sizes, 1)[:, -2:-1]
        is_right = (counts - 1) / (sizes - 1) > runner_up
        return bool(((counts * is_right).sum(0) / sizes).mean() >= STRONG)


def one_hot_label(tallies: Mapping[str, ClassCounts]) -> list[str]:
    """The columns that each mark a class, if between them they tell all classes apart."""
    marking = {name: tally for name, tally in tallies.items() if tally.marked}
    marked = {number for tally in marking.values() for number in tally.marked}
    is_complete = all(len(marked) >= np.count_nonzero(tally.sizes >= FEWEST_IN_CLASS) - 1 for tally in marking.values())
    return list(marking) if is_complete else []


def suspects(tallies: Mapping[str, ClassCounts]) -> list[str]:
    """Strong columns, and flags that between them cover a class, such as one for each cause of a failure."""
    flags = {name: tally.class_of_flag() for name, tally in tallies.items()}
    covered = defaultdict[int, float](float)
    for number, share in flags.values():
        covered[number] += share
    telling = {name for name, (number, share) in flags.items() if share and covered[number] >= 1 - NEAR}
    return [name for name, tally in tallies.items() if name in telling or tally.is_strong()]


def _merge_rare(keys: np.ndarray, sizes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The keys that are left, and the place among them of each old one."""
    counts_singly = (len(keys) <= most) | (sizes >= COMMON * sizes.sum()) | (keys == GAP)
    return np.unique(np.where(counts_singly, keys, np.uint64(OTHERS)), return_inverse=True)


def _neighbours(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Needs about equally many rows of each class."""
    shuffled = np.random.default_rng(0).permutation(len(labels))  # or equal values would keep the file's order
    labels = labels[shuffled[np.argsort(values[shuffled], kind="stable")]]
    if not len(labels):
        return np.zeros(2)
    shares = np.bincount(labels) / len(labels)
    by_chance = (len(labels) - 1) * (shares @ shares)
    return np.array([np.count_nonzero(labels[1:] == labels[:-1]), len(labels) - 1]) - by_chance
