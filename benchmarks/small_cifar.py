"""Saves CIFAR with smaller images, for Dataset=Arrays: python -m benchmarks.small_cifar DataFolder NAME SIDE FILE.npz

NAME is CIFAR10, CIFAR100 or superclasses. SIDE is 16, 8 or 4.
"""

import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data.cifar import read_cifar10, read_cifar100
from pcngd.data.options import DataOptions
from pcngd.store.files import write_atomically

READERS = {"CIFAR10": read_cifar10, "CIFAR100": read_cifar100, "superclasses": read_cifar100}
FULL_SIDE = 32


def save(data_folder: Path, name: str, side: int, path: Path, test_images: int | None = None) -> None:
    """Each new pixel is the mean of a square of old ones. `test_images` keeps only the first of the test split."""
    source = READERS[name](DataOptions(DataFolder=str(data_folder)))
    names = list(source.names)
    if name == "superclasses":
        superclass_of = {member: group for group, members in source.superclasses.items() for member in members}
        names = [superclass_of[number] for number in range(len(names))]
    square = FULL_SIDE // side
    arrays: dict[str, Any] = {}
    for split, examples, count in (("train", source.train, None), ("test", source.test, test_images)):
        assert examples is not None
        squares = np.asarray(examples.inputs)[:count].reshape(-1, 3, side, square, side, square)
        arrays[f"x_{split}"] = squares.mean(axis=(3, 5), dtype=np.float32).astype(np.uint8)
        arrays[f"y_{split}"] = np.array(names)[examples.labels[:count]]
    save_arrays(path, arrays)


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Atomically, since a study takes a file that exists to be whole."""
    content = io.BytesIO()
    np.savez(content, **arrays)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())


if __name__ == "__main__":
    folder, set_name, new_side, file = sys.argv[1:]
    save(Path(folder), set_name, int(new_side), Path(file))
