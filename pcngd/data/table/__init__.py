"""A user's own table: one CSV, TSV or LIBSVM file, or a folder with one for each split."""

from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Source
from pcngd.data.splits import named_splits
from pcngd.data.table import delimited, libsvm
from pcngd.data.table.text_file import TextFile
from pcngd.errors import BadInput

HOW = "for Table, DataFolder must be a CSV, TSV or LIBSVM file, or a folder with train.* and test.*"


def read(options: DataOptions) -> Source:
    files = {split: TextFile.at(path) for split, path in _paths(Path(options.DataFolder)).items()}
    is_libsvm = options.header_line is None and libsvm.is_libsvm(files["train"])
    return (libsvm.read if is_libsvm else delimited.read)(files, options)


def read_new(path: Path, table: dict[str, Any]) -> tuple[Encoded, np.ndarray]:
    """The rows of a new file, encoded as `table` in a run's preprocessing says, and their line numbers."""
    return (libsvm.read_new if table["format"] == "libsvm" else delimited.read_new)(TextFile.at(path), table)


def _paths(place: Path) -> dict[str, Path]:
    try:
        if place.is_file():
            return {"train": place}
        paths = named_splits([(path.stem, path) for path in sorted(place.iterdir()) if path.is_file()])
    except OSError as error:
        raise BadInput(f"cannot read {place} ({error.strerror}); {HOW}.") from None
    if "train" not in paths:
        raise BadInput(f"{place} holds no train.* file; {HOW}.")
    return paths
