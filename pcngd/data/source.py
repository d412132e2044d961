"""What a reader returns: a data set as it was published, before any class is chosen or cut."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Examples:
    """Some rows of an array. Choosing among them copies no input."""

    inputs: np.ndarray  # (n, features), or (n, channels, height, width)
    rows: np.ndarray
    labels: np.ndarray  # one class number for each of `rows`

    @classmethod
    def of(cls, inputs: np.ndarray, labels: np.ndarray) -> "Examples":
        return cls(inputs, np.arange(len(inputs)), np.asarray(labels, dtype=np.int64))

    def pick(self, places: np.ndarray) -> "Examples":
        return Examples(self.inputs, self.rows[places], self.labels[places])

    def by_class(self, classes: int) -> list[np.ndarray]:
        """The places of each class's examples."""
        ends = np.bincount(self.labels, minlength=classes).cumsum()
        return np.split(np.argsort(self.labels, kind="stable"), ends[:-1])


@dataclass(frozen=True)
class Source:
    """Integer inputs get standardised. Float inputs are used as they are."""

    names: list[str]
    train: Examples
    test: Examples
    valid: Examples | None = None  # None: half of `test` serves
    superclasses: dict[str, list[int]] = field(default_factory=dict)
