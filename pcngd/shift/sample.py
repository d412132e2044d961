"""From two sides' examples to one sample: classes balanced by weight, columns scaled, folds assigned."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from pcngd.data.wording import some_of
from pcngd.errors import BadInput

FOLDS = 5
FEWEST_OF_A_CLASS = FOLDS
FEWEST_OF_A_SIDE = 20
MOST_EXAMPLES = 10_000  # of a side, by default: the sampling error is then near 0.005
FAR = 4.0  # deviations, beyond which a column is compressed


class TooFew(BadInput):
    """The examples cannot support an estimate."""


@dataclass(frozen=True)
class Side:
    name: str
    features: np.ndarray  # (examples, columns)
    labels: np.ndarray  # class numbers
    weights: np.ndarray  # before the classes are balanced

    def pick(self, places: np.ndarray) -> "Side":
        return Side(self.name, self.features[places], self.labels[places], self.weights[places])

    def digest(self) -> bytes:
        digest = hashlib.sha256(np.ascontiguousarray(self.features).data)
        digest.update(self.labels.tobytes() + self.weights.tobytes())
        return digest.digest()


@dataclass(frozen=True)
class Sample:
    """A cell is one class on one side. Every cell has the same weight, and each side's weights sum to 1."""

    features: np.ndarray
    labels: np.ndarray
    sides: np.ndarray  # 0 or 1
    weights: np.ndarray
    folds: np.ndarray
    classes: int

    @property
    def cells(self) -> np.ndarray:
        return self.sides * self.classes + self.labels

    @property
    def signs(self) -> np.ndarray:
        return 2 * self.sides - 1

    def balanced(self, weights: np.ndarray) -> np.ndarray:
        cells = self.cells
        return weights / (self.classes * np.bincount(cells, weights))[cells]

    def size(self, side: int) -> float:
        return effective_size(self.weights[self.sides == side])


def effective_size(weights: np.ndarray) -> float:
    """As many equal examples would give a mean of the same precision."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def shared_classes(sides: tuple[Side, Side], names: list[str]) -> np.ndarray:
    """Which classes both sides hold enough of. The others cannot be balanced."""
    counts = np.array([np.bincount(side.labels, minlength=len(names)) for side in sides])
    shared: np.ndarray = counts.min(0) >= FEWEST_OF_A_CLASS
    if shared.sum() < 2:
        found = f"only {some_of([names[shared.argmax()]])} has" if shared.any() else "none has"
        raise TooFew(
            f"too few examples: {sides[0].name} ({counts[0].sum():,}) and {sides[1].name} ({counts[1].sum():,}) must "
            f"share two classes with {FEWEST_OF_A_CLASS} examples on each side, and {found} that many; "
            "add examples, and name the classes alike on both sides."
        )
    for side, count in zip(sides, counts[:, shared].sum(1), strict=True):
        if count < FEWEST_OF_A_SIDE:
            raise TooFew(
                f"too few examples: {side.name} has {count} in the shared classes, and an estimate needs "
                f"{FEWEST_OF_A_SIDE} on each side; add examples."
            )
    return shared


def check_limit(limit: int, classes: int) -> None:
    needed = FEWEST_OF_A_CLASS * classes
    if limit < needed:
        raise BadInput(f"a limit of {limit} examples is too low for {classes} classes; allow {needed} or more.")


def thinned(labels: np.ndarray, weights: np.ndarray, limit: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The places and weights of at most `limit` examples. The classes take turns, so a rare one loses none."""
    places = _by_class(labels, seed)
    turns = np.arange(len(places)) - np.searchsorted(labels[places], labels[places])
    kept = np.sort(places[np.argsort(turns, kind="stable")[:limit]])
    # Those that stay carry the weight of their class.
    before = np.bincount(labels[places], weights[places])
    after = np.bincount(labels[kept], weights[kept])
    return kept, weights[kept] * before[labels[kept]] / after[labels[kept]]


def halves(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of two random halves of each class."""
    places = _by_class(labels, seed)
    return np.sort(places[::2]), np.sort(places[1::2])


def _by_class(labels: np.ndarray, seed: int) -> np.ndarray:
    places = np.random.default_rng(seed).permutation(len(labels))
    return places[np.argsort(labels[places], kind="stable")]


def sample_of(sides: tuple[Side, Side], random: np.random.Generator) -> Sample:
    classes, labels = np.unique(np.concatenate([side.labels for side in sides]), return_inverse=True)
    numbers = np.repeat([0, 1], [len(side.labels) for side in sides])
    weights = np.concatenate([side.weights for side in sides])
    order = random.permutation(len(labels))  # so that ties between examples fall at random
    features = _scaled(np.concatenate([side.features for side in sides]))[order]
    sample = Sample(features, labels[order], numbers[order], weights[order], np.empty(0), len(classes))
    folds = np.empty(len(labels), dtype=np.int64)
    folds[np.argsort(sample.cells, kind="stable")] = np.arange(len(folds)) % FOLDS  # stratified by cell
    return replace(sample, folds=folds, weights=sample.balanced(sample.weights))


def with_shuffled_sides(sample: Sample, random: np.random.Generator) -> Sample:
    """Within each class, so that the cells keep their sizes. A weight goes with its side, not with its features."""
    order = np.arange(len(sample.labels))
    for label in range(sample.classes):
        places = np.flatnonzero(sample.labels == label)
        order[places] = random.permutation(places)
    return replace(sample, features=sample.features[order])


def _scaled(features: np.ndarray) -> np.ndarray:
    """Each column keeps its order, so neither shift changes. Outliers do not set its scale."""
    scaled = np.empty(features.shape, dtype=np.float32)
    for start in range(0, features.shape[1], 64):
        block = np.ascontiguousarray(features[:, start : start + 64].T, dtype=np.float64)
        block /= np.abs(block).max(1, keepdims=True).clip(min=np.finfo(float).tiny)  # its squares cannot overflow
        trimmed = len(features) // 200
        ordered = np.sort(block)
        low = ordered[:, trimmed, None]
        high = ordered[:, -1 - trimmed, None]
        inner = np.where(high > low, block.clip(low, high), block)
        deviation = inner.std(1, keepdims=True)
        block = (block - inner.mean(1, keepdims=True)) / np.where(deviation > 0, deviation, 1)
        far = np.abs(block) > FAR
        block[far] = np.sign(block[far]) * (FAR + np.log1p(np.abs(block[far]) - FAR))
        scaled[:, start : start + 64] = block.T
    return scaled
