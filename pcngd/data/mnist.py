"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), from IDX files."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

from pcngd.data.download import RESTORE, Published, download
from pcngd.data.source import Examples, Source
from pcngd.errors import BadInput
from pcngd.runs.settings import Settings

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def _published(site: str, *sums: str) -> list[Published]:
    return [Published(f"{site}/{name}.gz", md5) for name, md5 in zip(FILES, sums, strict=True)]


MNIST = _published(
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
FASHION_MNIST = _published(
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
GARMENTS = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
# The two sets' files have the same names. The first training labels tell them apart.
FIRST_LABELS = {"MNIST": [5, 0, 4, 1, 9, 2, 1, 3], "FashionMNIST": [9, 0, 0, 3, 0, 2, 7, 2]}


def read_mnist(settings: Settings) -> Source:
    return _read(Path(settings.DataFolder), "MNIST", MNIST, [str(digit) for digit in range(10)])


def read_fashion_mnist(settings: Settings) -> Source:
    return _read(Path(settings.DataFolder), "FashionMNIST", FASHION_MNIST, GARMENTS)


def _read(root: Path, name: str, published: list[Published], names: list[str]) -> Source:
    paths = _locate(root, name, published)
    train, test = (_examples(images, labels, len(names)) for images, labels in (paths[:2], paths[2:]))
    for other, labels in FIRST_LABELS.items():
        if other != name and train.labels[: len(labels)].tolist() == labels:
            raise BadInput(f"the files in {paths[0].parent} are {other}, not {name}; choose another DataFolder.")
    return Source(names, train, test)


def _locate(root: Path, name: str, published: list[Published]) -> list[Path]:
    own = root / name / "raw"
    for folder in (own, root / name, root):
        found = {file: path for file in FILES for path in (folder / f"{file}.gz", folder / file) if path.is_file()}
        if len(found) == len(FILES):
            return list(found.values())
        # Only packed files, in the place that downloads go to: a download was cut off, and goes on.
        if found and (folder != own or any(path.suffix != ".gz" for path in found.values())):
            missing = next(file for file in FILES if file not in found)
            raise BadInput(f"{folder / missing} is missing; {RESTORE}")
    return [download(file, own) for file in published]


def _examples(images_path: Path, labels_path: Path, classes: int) -> Examples:
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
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
