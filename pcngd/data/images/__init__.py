"""A user's own images: `<class>/<image>`, or `train/`, `test/` and `val/` above that."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data.classes import common_spellings
from pcngd.data.images.folders import Folders, Labelled
from pcngd.data.images.pictures import Pictures
from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Examples, Source
from pcngd.data.wording import class_sizes
from pcngd.errors import BadInput, notice, say

HOW = "for ImageFolder, DataFolder must hold a folder of images for each class, or train/ and test/ with such folders"


def read(options: DataOptions) -> Source:
    root = Path(options.DataFolder)
    if not root.is_dir():
        raise BadInput(f"there is no folder {root}; {HOW}. For a file that lists images, use the Dataset ImageList.")
    folders = Folders(options, HOW)
    splits = folders.splits(root)
    for remark in folders.remarks():
        notice(remark)
    names, examples = numbered(list(splits.values()))
    return source_of(root, names, examples, {split: len(images) for split, images in splits.items()}, options)


def numbered(folders: Sequence[Labelled]) -> tuple[list[str], list[tuple[Path, int]]]:
    """The classes' names, and the images of one folder after the other, each with the number of its class."""
    spellings = common_spellings([list(images.values()) for images in folders])
    names = sorted(set(spellings.values()))
    numbers = {name: number for number, name in enumerate(names)}
    return names, [(path, numbers[spellings[label]]) for images in folders for path, label in images.items()]


def source_of(
    root: Path,
    names: list[str],
    images: Sequence[tuple[Path, int]],
    sizes: Mapping[str, int],
    options: DataOptions,
    groups: np.ndarray | None = None,
) -> Source:
    """`images` holds the splits one after the other, as many of each as `sizes` says."""
    pictures = Pictures.read(root, [path for path, _ in images], options)
    labels = np.array([label for _, label in images])
    side = pictures.pixels.shape[-1]
    say(f"Read {root}: {len(images):,} images, as {side}×{side} in colour: {class_sizes(names, labels)}.")

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        return pictures.scaled(pictures.extremes(train))

    # PACS is a published benchmark, and keeps the few copies that it has where they are.
    digests = None if options.Dataset == "PACS" else pictures.digests()
    examples = Examples.of(pictures.pixels, labels, groups, digests)
    return Source.of_parts(names, examples, dict(sizes), fit=fit if pictures.is_deep.any() else None)
