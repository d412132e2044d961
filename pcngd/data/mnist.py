"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), from IDX files."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

from pcngd.data.download import RESTORE, download
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source
from pcngd.errors import BadInput

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
GARMENTS = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
# The two sets' files have the same names. The first training labels tell them apart.
FIRST_LABELS = {"MNIST": [5, 0, 4, 1, 9, 2, 1, 3], "FashionMNIST": [9, 0, 0, 3, 0, 2, 7, 2]}


def read_mnist(options: DataOptions) -> Source:
    return _read(Path(options.DataFolder), "MNIST", [str(digit) for digit in range(10)])


def read_fashion_mnist(options: DataOptions) -> Source:
    return _read(Path(options.DataFolder), "FashionMNIST", GARMENTS)


def _read(root: Path, name: str, names: list[str]) -> Source:
    paths = _locate(root, name)
    train, test = (_examples(images, labels, len(names)) for images, labels in (paths[:2], paths[2:]))
    for other, labels in FIRST_LABELS.items():
        if other != name and train.labels[: len(labels)].tolist() == labels:
            raise BadInput(f"the files in {paths[0].parent} are {other}, not {name}; choose another DataFolder.")
    return Source(names, train, test)


def _locate(root: Path, name: str) -> list[Path]:
    downloaded = root / name / "raw"
    for folder in (downloaded, root / name, root):
        found = {file: path for file in FILES for path in (folder / f"{file}.gz", folder / file) if path.is_file()}
        if len(found) == len(FILES):
            return list(found.values())
        # Only packed files, in the place that downloads go to: a download was cut off, and goes on.
        if found and (folder != downloaded or any(path.suffix != ".gz" for path in found.values())):
            missing = next(file for file in FILES if file not in found)
            raise BadInput(f"{folder / missing} is missing; {RESTORE}")
    import torchvision  # only now: it takes seconds

    published = getattr(torchvision.datasets, name)
    sums = dict(published.resources)
    return [download(f"{published.mirrors[0]}{file}.gz", sums[f"{file}.gz"], downloaded) for file in FILES]


def _examples(images_path: Path, labels_path: Path, classes: int) -> Examples:
    images = _read_idx(images_path, 3)
    labels = _read_idx(labels_path, 1)
    if len(images) != len(labels) or labels.max(initial=0) >= classes:
        raise BadInput(f"{labels_path} does not hold the labels of {images_path.name}; restore both files.")
    return Examples.of(images[:, None], labels)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
        if magic != 0x800 + dimensions:
            raise ValueError("it does not begin like one")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise BadInput(f"{path} is truncated or is no IDX file ({error}); {RESTORE}") from None
