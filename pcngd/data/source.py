"""What a reader returns: a data set as it was published, before any class is chosen or cut."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from pcngd.data.options import DataOptions

if TYPE_CHECKING:
    from pcngd.data.clients.holders import Holders

UNKNOWN = -1  # among `Examples.groups`
ELSEWHERE = 2**62  # among `Examples.rows`: another process holds the input, and taking it is an error


@dataclass(frozen=True)
class Encoded:
    """Stands for a float array whose rows are computed when asked for, since all at once they can be huge."""

    shape: tuple[int, int]
    encode: Callable[[np.ndarray], np.ndarray]
    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.encode(rows)


Inputs = np.ndarray | Encoded
# From the rows that a run trains on to the encoding of all rows, and its description as JSON.
Fit = Callable[[np.ndarray], tuple[Encoded, dict[str, Any]]]


@dataclass(frozen=True)
class Examples:
    """Some rows of an array. Choosing among them copies no input."""

    inputs: Inputs  # (n, features), or (n, channels, height, width)
    rows: np.ndarray
    labels: np.ndarray  # one class number for each of `rows`
    groups: np.ndarray | None = None  # where the data say so: each row's domain or client, by number
    are_features: bool = False  # a frozen backbone's outputs, in place of its inputs

    @classmethod
    def of(cls, inputs: Inputs, labels: np.ndarray, groups: np.ndarray | None = None) -> "Examples":
        return cls(inputs, np.arange(len(inputs)), np.asarray(labels, dtype=np.int64), groups)

    def pick(self, places: np.ndarray) -> "Examples":
        groups = None if self.groups is None else self.groups[places]
        return replace(self, rows=self.rows[places], labels=self.labels[places], groups=groups)

    def here(self) -> np.ndarray:
        """The places of those whose inputs this process holds."""
        return np.flatnonzero(self.rows != ELSEWHERE)

    def by_class(self, classes: int) -> list[np.ndarray]:
        """The places of each class's examples."""
        ends = np.bincount(self.labels, minlength=classes).cumsum()
        return np.split(np.argsort(self.labels, kind="stable"), ends[:-1])


@dataclass(frozen=True)
class Source:
    """Integer inputs get standardised. Float inputs are used as they are."""

    names: list[str]
    train: Examples
    test: Examples | None  # None: see `splits.with_all_splits`
    valid: Examples | None = None  # None: half of `test` serves
    superclasses: dict[str, list[int]] = field(default_factory=dict)
    fit: Fit | None = None  # for tables, which have no inputs until the training examples are known
    group_names: list[str] = field(default_factory=list)  # of the numbers in `Examples.groups`
    domains: dict[str, list[int]] = field(default_factory=dict)  # once split by domain: each split's, as listed
    statistics: dict[str, list[float]] | None = None  # a mean and a std to use in place of the training set's
    holders: "Holders | None" = None  # where the groups are clients with files of their own

    @classmethod
    def of_parts(cls, names: list[str], examples: Examples, sizes: dict[str, int], fit: Fit | None = None) -> "Source":
        """`examples` holds the splits one after the other, as many of each as `sizes` says."""
        places = np.split(np.arange(len(examples.rows)), np.cumsum(list(sizes.values()))[:-1])
        parts = dict(zip(sizes, map(examples.pick, places), strict=True))
        return cls(names, parts["train"], parts.get("test"), parts.get("valid"), fit=fit)


def read_source(options: DataOptions) -> Source:
    source: Source = resolve_name(options.reader.function)(options)
    return source
