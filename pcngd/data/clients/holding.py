"""One client's own examples, from its .npz file or its folder of images."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data import arrays
from pcngd.data.copies import Equals, digests_of
from pcngd.data.file_names import SPLITS
from pcngd.data.images.folders import Folders
from pcngd.data.images.pictures import Pictures
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples
from pcngd.data.splits import HELD_OUT_PART, generator_for


@dataclass(frozen=True)
class Holding:
    """`inputs` stay in the process that read them. The others are told the rest."""

    inputs: Any  # an array, `Pictures`, or a table's frame
    labels: np.ndarray  # as they are written
    splits: np.ndarray  # of each example, as a place among SPLITS
    digests: np.ndarray | None  # a table's have to wait until its columns are chosen
    form: str  # in words; all clients' must be the same
    remarks: list[str] = field(default_factory=list)
    details: Any = None  # of a table

    def split_alone(self, client: str) -> "Holding":
        """With a test split that no other client has a say in: its own, or a fifth of each of its classes."""
        test = SPLITS.index("test")
        if self.splits.any():
            return self if test in self.splits else replace(self, splits=test * self.splits.clip(max=1))
        names, labels = np.unique(self.labels, return_inverse=True)
        equals = Equals(Examples.of(labels, labels, digests=self.digests))
        splits = self.splits.copy()
        for name, places in zip(names, equals.originals_by_class(len(names)), strict=False):
            splits[generator_for(f"{client}/{name}").permutation(places)[: len(places) // HELD_OUT_PART]] = test
        return replace(self, splits=splits[equals.original])


def split_numbers(parts: Mapping[str, Sized]) -> np.ndarray:
    """For the examples of one split after the other."""
    return np.repeat(list(map(SPLITS.index, parts)), list(map(len, parts.values())))


def from_arrays(path: Path) -> Holding:
    splits, unlabelled = arrays.read_splits(path)
    inputs = np.concatenate([x for x, _ in splits.values()])
    labels = {split: y for split, (_, y) in splits.items()}
    kind = "text" if labels["train"].dtype.kind == "U" else "numbers"
    form = f"{inputs.dtype} of shape {inputs.shape[1:]}, labelled by {kind}"
    remarks = [f"{unlabelled:,} examples of {path} have no label, and are left out."] if unlabelled else []
    return Holding(
        inputs, np.concatenate(list(labels.values())), split_numbers(labels), digests_of(inputs), form, remarks
    )


def from_images(folder: Path, options: DataOptions) -> Holding:
    how = "a client's folder must hold a folder of images for each class, or train/ and test/ with such folders"
    folders = Folders(options, how)
    splits = folders.splits(folder)
    images = {path: label for labelled in splits.values() for path, label in labelled.items()}
    pictures = Pictures.joined([Pictures.read(folder, list(images), options)])  # a map would keep its file open
    side = pictures.pixels.shape[-1]
    form = f"images, as {side}×{side} in colour"
    labels = np.array(list(images.values()))
    return Holding(pictures, labels, split_numbers(splits), pictures.digests(), form, folders.remarks())
