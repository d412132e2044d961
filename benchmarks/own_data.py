"""Time and peak memory until a user's table or image folder is ready to train: `python -m benchmarks.own_data`.

Each figure is a fresh process that imports CodeBlocks and builds `Bricks`, on random data in a temporary folder.
With --against, another checkout reads each table too.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.measuring import ROOT, hardware, run_command
from benchmarks.tables import markdown

NUMBER_COLUMNS = 26
TEXT_COLUMNS = 4
CATEGORIES = 10
ROWS_AT_ONCE = 10_000
CLASSES = 10
LISTED_CLASSES = 1000
STORED_SIZE = (160, 120)


def write_table(path: Path, rows: int) -> None:
    """30 columns and a label, with 1% of the numbers missing and 1% of the rows in the rare class."""
    random = np.random.default_rng(0)
    names = [f"x{number}" for number in range(NUMBER_COLUMNS + TEXT_COLUMNS)]
    line = ",".join(["%.6g"] * NUMBER_COLUMNS + ["kind %d"] * TEXT_COLUMNS + ["%d"]) + "\n"
    with path.open("w") as file:
        file.write(",".join([*names, "label"]) + "\n")
        for start in range(0, rows, ROWS_AT_ONCE):
            count = min(ROWS_AT_ONCE, rows - start)
            numbers = random.normal(size=(count, NUMBER_COLUMNS))
            numbers[random.random(numbers.shape) < 0.01] = np.nan
            kinds = random.integers(CATEGORIES, size=(count, TEXT_COLUMNS))
            labels = random.random((count, 1)) < 0.01
            block = np.hstack([numbers, kinds, labels]).tolist()
            file.write("".join(line % tuple(row) for row in block).replace("nan", ""))


def write_images(folder: Path, images: int) -> None:
    random = np.random.default_rng(0)
    for number in range(images):
        path = folder / f"class{number % CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(STORED_SIZE).save(path)


def write_list(folder: Path, images: int) -> Path:
    """Tiny images in 1,000 classes, listed as ImageNet-LT lists its own."""
    random = np.random.default_rng(0)
    lines = []
    for number in range(images):
        label = number % LISTED_CLASSES
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / f"{label}/{number}.ppm").write_bytes(b"P6 8 8 255\n" + random.bytes(3 * 8 * 8))
        lines.append(f"{label}/{number}.ppm {label}\n")
    (folder / "train.txt").write_text("".join(lines))
    return folder / "train.txt"


def ready(dataset: str, data: Path, scratch: Path, checkout: Path = ROOT) -> list[float]:
    """Seconds on the clock and on the CPU, and peak MiB."""
    params = {"Dataset": dataset, "DataFolder": str(data), "FolderName": str(scratch), "Architecture": "Linear"}
    program = f"import CodeBlocks; CodeBlocks.Bricks({params | {'device': 'cpu'}!r})"
    environment = {"XDG_CACHE_HOME": str(scratch), "PYTHONPATH": str(checkout.absolute())}
    before = os.times()
    seconds, mebibytes = run_command([sys.executable, "-P", "-c", program], environment)
    return [seconds, sum(os.times()[2:4]) - sum(before[2:4]), mebibytes]


def row(title: str, figures: list[float]) -> list[str]:
    return [title, *map(format, figures, (".1f", ".1f", ",.0f"))]


def measurements(given: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    yield row("Digits: the cost of starting", ready("Digits", scratch, scratch))
    for rows in given.rows:
        write_table(scratch / "table.csv", rows)
        yield row(f"{rows:,} rows", ours := ready("Table", scratch / "table.csv", scratch))
        if given.against:
            theirs = ready("Table", scratch / "table.csv", scratch, given.against)
            yield ["as a share of the other checkout's", *(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))]
    for images in given.images:
        write_images(scratch / str(images), images)
        for state in ("first run", "from the cache"):
            yield row(f"{images:,} images, {state}", ready("ImageFolder", scratch / str(images), scratch))
    for images in given.listed:
        listing = write_list(scratch / f"listed{images}", images)
        for state in ("first run", "from the cache"):
            yield row(f"{images:,} listed images, {state}", ready("ImageList", listing, scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000])
    parser.add_argument("--images", type=int, nargs="*", default=[20_000])
    parser.add_argument("--listed", type=int, nargs="*", default=[], help="numbers of images for ImageList")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    given = parser.parse_args()
    print(hardware(torch.device("cpu")))
    with tempfile.TemporaryDirectory() as scratch:
        print(markdown(["data", "seconds", "CPU seconds", "peak MiB"], measurements(given, Path(scratch))))


if __name__ == "__main__":
    main()
