"""A user's own images: `<class>/<image>`, or `train/`, `test/` and `val/` above that."""

from pathlib import Path

import numpy as np

from pcngd.data.images.cache import cached_pixels
from pcngd.data.images.listing import files_below, is_image, name_of, visible
from pcngd.data.limits import check_classes
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source
from pcngd.data.splits import named_splits
from pcngd.data.wording import class_sizes, some_of
from pcngd.errors import BadInput, notice, say

DEFAULT_SIDE = 64
HOW = "for ImageFolder, DataFolder must hold a folder of images for each class, or train/ and test/ with such folders"


def read(options: DataOptions) -> Source:
    root = Path(options.DataFolder)
    if not root.is_dir():
        raise BadInput(f"there is no folder {root}; {HOW}.")
    skipped: list[Path] = []
    folders, results = split_folders(root, skipped), Path(options.results)
    splits = {split: labelled_images(folder, results, skipped, HOW) for split, folder in folders.items()}
    return source_of(root, splits, skipped, options)


def source_of(
    root: Path, splits: dict[str, list[tuple[Path, str]]], skipped: list[Path], options: DataOptions
) -> Source:
    """`splits` holds each image with its class's name."""
    if skipped:
        notice(f"skipped, as no image in a class's folder: {some_of([str(p.relative_to(root)) for p in skipped])}.")
    paths, written = zip(*(pair for pairs in splits.values() for pair in pairs), strict=True)
    numbers = {name: number for number, name in enumerate(sorted(set(written)))}
    names, labels = list(numbers), np.array([numbers[name] for name in written])
    side = options.image_size or DEFAULT_SIDE
    pixels = cached_pixels(root, paths, side)
    say(f"Read {root}: {len(paths):,} images, as {side}×{side} in colour: {class_sizes(names, labels)}.")
    return Source.of_parts(names, Examples.of(pixels, labels), {split: len(pairs) for split, pairs in splits.items()})


def split_folders(root: Path, skipped: list[Path]) -> dict[str, Path]:
    entries = visible(root)
    folders = named_splits([(path.name, path) for path in entries if path.is_dir()])
    # Beside `car` and `plane`, a folder `train` that holds images is a class.
    if "train" not in folders or (len(folders) == 1 and any(map(is_image, visible(folders["train"])))):
        for folder in folders.values():
            if not any(map(is_image, visible(folder))) and any(path.is_dir() for path in visible(folder)):
                raise BadInput(f"{folder} looks like a split, but there is no train/ beside it; {HOW}.")
        return {"train": root}
    skipped += [path for path in entries if path not in folders.values()]
    return folders


def labelled_images(split: Path, results: Path, skipped: list[Path], how: str) -> list[tuple[Path, str]]:
    entries = [
        path for path in visible(split) if path.resolve() != results.resolve()
    ]  # a report's figures are no class
    check_classes(sum(path.is_dir() for path in entries), str(split), how)
    images = []
    for entry in entries:
        files, name = list(files_below(entry)) if entry.is_dir() else [], name_of(entry)
        images += [(path, name) for path in files if is_image(path)]
        skipped += [path for path in files if not is_image(path)] if files else [entry]
    if not images:
        raise BadInput(f"{split} has no folder with images in it; {how}.")
    return images
