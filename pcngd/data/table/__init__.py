"""A user's own table: one file, or a folder with one for each split."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Source
from pcngd.data.splits import SPLIT_NAMES, named_splits
from pcngd.data.table import libsvm, rows
from pcngd.data.table.formats import sheets_in
from pcngd.errors import BadInput, notice

HOW = "for Table, DataFolder must be a table's file, or a folder with train.* and test.*"
PACKED = (".gz", ".bz2", ".xz", ".zip")
ENDINGS = {"data": "train", "tra": "train", "trn": "train", "tst": "test", "tes": "test"}


def read(options: DataOptions) -> Source:
    found = read_table(_paths(Path(options.DataFolder)), options)
    for path in found.unlabelled:
        notice(f"{path} has no labels, so it is no test split. The run ends with the command that predicts it.")

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        inputs, preprocessing = found.fit(train)
        return inputs, preprocessing | {"unlabelled": [str(path.absolute()) for path in found.unlabelled]}

    return replace(Source.of_parts(found.names, found.examples, found.sizes, fit), group_names=found.clients)


def read_table(paths: Mapping[str, Path], options: DataOptions) -> rows.Rows:
    """Files with the same columns, under any keys. The first sets the columns, and `test` may lack labels."""
    first = next(iter(paths))
    files = {
        key: sheets_in(path, options, options.header_line if key == first else None) for key, path in paths.items()
    }
    if options.header_line is None and libsvm.is_libsvm(files[first][0]):
        return libsvm.read({key: sheets[0] for key, sheets in files.items()}, options)
    return rows.read(files, options)


def read_new(path: Path, table: dict[str, Any], options: DataOptions) -> tuple[Encoded, np.ndarray]:
    """The rows of a new file, encoded as `table` in a run's preprocessing says, and their line numbers."""
    sheets = sheets_in(path, options, None)
    return libsvm.read_new(sheets[0], table) if table["format"] == "libsvm" else rows.read_new(sheets, table, options)


def _paths(place: Path) -> dict[str, Path]:
    try:
        if place.is_file():
            return {"train": place}
        files = [path for path in sorted(place.iterdir()) if path.is_file() and not path.name.startswith((".", "~$"))]
    except OSError as error:
        raise BadInput(f"cannot read {place} ({error.strerror}); {HOW}.") from None
    # By the name that each has once it is unpacked. A file wins over its packed copy.
    by_name = {path.with_suffix("") if path.suffix.lower() in PACKED else path: path for path in reversed(files)}
    paths = named_splits([(name.stem, path) for name, path in by_name.items()])
    if "train" not in paths:
        paths = named_splits([(_split_in(name), path) for name, path in by_name.items()])
    if "train" not in paths:
        raise BadInput(f"{place} holds no train.* file; {HOW}.")
    return paths


def _split_in(path: Path) -> str:
    """As in adult.data and adult.test, or churn_train.csv and churn_test.csv."""
    named = [word for word in re.findall("[a-z]+", path.name.lower()) if word in SPLIT_NAMES]
    return named[-1] if named else ENDINGS.get(path.suffix[1:].lower(), "")
