"""Equal examples. A network that has learnt one by heart is right about its copy, so a split must not part them."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from pcngd.data.source import Examples
from pcngd.data.wording import some_of
from pcngd.errors import notice


def digests_of(inputs: Iterable[np.ndarray]) -> np.ndarray:
    """A 64-bit number for each input."""
    digests = (hashlib.sha256(np.ascontiguousarray(example).data).digest()[:8] for example in inputs)
    return np.frombuffer(b"".join(digests), "<u8")


class Equals:
    """Among equal examples one is the original, and the others are its copies. Split the originals, then add those."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.original = np.arange(len(examples.rows))  # the place of each example's
        if examples.digests is not None:
            # Where equal inputs have different labels, the rarest class decides, since it has the least to spare.
            order = np.argsort(np.bincount(examples.labels)[examples.labels], kind="stable")
            _, first, numbers = np.unique(examples.digests[order], return_index=True, return_inverse=True)
            self.original[order] = order[first][numbers]
        self.is_original = self.original == np.arange(len(self.original))

    def originals_by_class(self, classes: int) -> list[np.ndarray]:
        return [places[self.is_original[places]] for places in self.examples.by_class(classes)]

    def with_copies(self, originals: list[np.ndarray]) -> Examples:
        places = np.concatenate(originals)
        copies = np.flatnonzero(~self.is_original & np.isin(self.original, places))
        return self.examples.pick(np.concatenate([places, copies]))

    def cautions(self, names: list[str], examples: str = "examples") -> list[str]:
        """Tells of the copies, if there are any."""
        count = np.count_nonzero(~self.is_original)
        if not count:
            return []
        found = f"{count:,} of the {len(self.original):,} {examples} repeat another one, and were kept in its split."
        sizes = np.bincount(self.examples.labels)
        repeats = np.bincount(self.examples.labels[~self.is_original], minlength=len(sizes))
        worst = np.argmax(repeats / sizes.clip(min=1))
        found += f" In the class {names[worst]!r} these are {repeats[worst]:,} of {sizes[worst]:,}."
        notice(found)
        return [found]


def copies_of_training(splits: Mapping[str, Examples], names: list[str]) -> dict[str, list[int]]:
    """For each held-out split and class, how many examples are also trained on. Warns if any are."""
    trained = splits["train"].digests
    counts = {}
    for split in ("valid", "test"):
        examples = splits[split]
        if trained is None or examples.digests is None:
            continue
        copies = np.bincount(examples.labels[np.isin(examples.digests, trained)], minlength=len(names))
        counts[split] = copies.tolist()
        if copies.any():
            sizes = np.bincount(examples.labels, minlength=len(names))
            worst_first = np.argsort(-copies / sizes.clip(min=1), kind="stable")[: np.count_nonzero(copies)]
            shares = [f"{copies[number]:,} of {sizes[number]:,} in {names[number]!r}" for number in worst_first]
            notice(
                f"the {split} split holds copies of training examples, so its scores may be too high: "
                f"{some_of(shares, 12, str)}. Remove them from one of the splits.",
                "warning",
            )
    return counts
