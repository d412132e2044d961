"""One client's own examples, from its .npz file or its folder of images."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data import arrays, images
from pcngd.data.images.cache import cached_pixels
from pcngd.data.options import DataOptions
from pcngd.data.wording import some_of


@dataclass(frozen=True)
class Holding:
    """`inputs` stay in the process that read them. The others are told the rest, with the labels as counts."""

    inputs: dict[str, Any]  # by split: an array, or a table's frame
    labels: dict[str, np.ndarray]  # by split, as they are written
    form: str  # in words; all clients' must be the same
    remarks: list[str] = field(default_factory=list)
    details: Any = None  # of a table


def from_arrays(path: Path) -> Holding:
    splits, unlabelled = arrays.read_splits(path)
    inputs, labels = ({split: pair[place] for split, pair in splits.items()} for place in (0, 1))
    x, y = splits["train"]
    form = f"{x.dtype} of shape {x.shape[1:]}, labelled by {'text' if y.dtype.kind == 'U' else 'numbers'}"
    remarks = [f"{unlabelled:,} examples of {path} have no label, and are left out."] if unlabelled else []
    return Holding(inputs, labels, form, remarks)


def from_images(folder: Path, options: DataOptions) -> Holding:
    how = "a client's folder must hold a folder of images for each class, or train/ and test/ with such folders"
    skipped: list[Path] = []
    splits = {
        split: images.labelled_images(place, Path(options.results), skipped, how)
        for split, place in images.split_folders(folder, skipped).items()
    }
    side = options.image_size or images.DEFAULT_SIDE
    pixels = cached_pixels(folder, [path for pairs in splits.values() for path, _ in pairs], side)
    ends = np.cumsum([len(pairs) for pairs in splits.values()])
    inputs = dict(zip(splits, np.split(np.array(pixels), ends[:-1]), strict=True))  # a map would keep its file open
    labels = {split: np.array([name for _, name in pairs]) for split, pairs in splits.items()}
    remarks = [f"skipped, as no image in a class's folder: {some_of(list(map(str, skipped)))}."] if skipped else []
    return Holding(inputs, labels, f"images, as {side}×{side} in colour", remarks)
