"""What a reader returns: a data set as it was published, before any class is chosen or cut."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np

from pcngd.data.options import DataOptions

UNKNOWN = -1  # among `Examples.groups`
ELSEWHERE = 2**62  # among `Examples.rows`: another process holds the input, and taking it is an error
NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Encoded:
    """Stands for an array whose rows are computed when asked for, since all at once they can be huge."""

    shape: tuple[int, ...]
    encode: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))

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
    digests: np.ndarray | None = None  # equal for rows with equal inputs. None: copies are not looked for

    @classmethod
    def of(
        cls, inputs: Inputs, labels: np.ndarray, groups: np.ndarray | None = None, digests: np.ndarray | None = None
    ) -> "Examples":
        """All rows of `inputs`."""
        return cls(inputs, np.arange(len(inputs)), np.asarray(labels, dtype=np.int64), groups, digests=digests)

    def pick(self, places: np.ndarray) -> "Examples":
        return replace(self, **{name: values[places] for name, values in self._for_each_row().items()})

    def followed_by(self, *others: "Examples") -> "Examples":
        """The others are rows of the same array."""
        joined = self._for_each_row()
        for name in joined:
            joined[name] = np.concatenate([vars(part)[name] for part in (self, *others)])
        return replace(self, **joined)

    def _for_each_row(self) -> dict[str, Any]:
        names = ("rows", "labels", "groups", "digests")
        return {name: vars(self)[name] for name in names if vars(self)[name] is not None}

    def here(self) -> np.ndarray:
        """The places of those whose inputs this process holds."""
        return np.flatnonzero(self.rows != ELSEWHERE)

    def by_class(self, classes: int) -> list[np.ndarray]:
        """The places of each class's examples."""
        return places_by_number(self.labels, classes)


def places_by_number(numbers: np.ndarray, count: int) -> list[np.ndarray]:
    """For each number below `count`, the places where it stands."""
    ends = np.bincount(numbers, minlength=count).cumsum()
    return np.split(np.argsort(numbers, kind="stable"), ends[:-1])


def blocks(examples: Examples) -> Iterator[np.ndarray]:
    """The inputs, a few at a time."""
    at_once = max(1, NUMBERS_AT_ONCE // prod(examples.inputs.shape[1:]))
    for start in range(0, len(examples.rows), at_once):
        yield examples.inputs[examples.rows[start : start + at_once]]


class Processes(Protocol):
    """Those that hold the clients' files, and work out together what needs all examples."""

    @property
    def ranks(self) -> np.ndarray: ...

    def statistics(self, train: Examples) -> dict[str, list[float]]: ...

    def fingerprint(self, names: list[str], splits: Mapping[str, Examples]) -> str: ...


@dataclass(frozen=True)
class Source:
    """Integer inputs get standardised. Float inputs are used as they are."""

    names: list[str]
    train: Examples
    test: Examples | None  # None: see `splits.with_all_splits`
    valid: Examples | None = None  # None: half of `test` serves
    superclasses: dict[str, list[int]] = field(default_factory=dict)
    fit: Fit | None = None  # for tables and 16-bit images, whose inputs depend on the training examples
    group_names: list[str] = field(default_factory=list)  # of the numbers in `Examples.groups`
    domains: dict[str, list[int]] = field(default_factory=dict)  # once split by domain: each split's, as listed
    statistics: dict[str, list[float]] | None = None  # a mean and a std to use in place of the training set's
    holders: Processes | None = None  # where the groups are clients with files of their own
    cautions: list[str] = field(default_factory=list)  # sentences for the reader of the report

    @classmethod
    def of_parts(cls, names: list[str], examples: Examples, sizes: dict[str, int], **more: Any) -> "Source":
        """`examples` holds the splits one after the other, as many of each as `sizes` says."""
        places = np.split(np.arange(len(examples.rows)), np.cumsum(list(sizes.values()))[:-1])
        parts = dict(zip(sizes, map(examples.pick, places), strict=True))
        return cls(names, parts["train"], parts.get("test"), parts.get("valid"), **more)


def read_source(options: DataOptions) -> Source:
    source: Source = resolve_name(options.reader.function)(options)
    return source
