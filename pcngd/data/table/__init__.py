"""A user's own table: one file, or a folder with one for each split."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data.file_names import split_files
from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Source
from pcngd.data.table import libsvm, rows
from pcngd.data.table.formats import sheets_in, sheets_of_splits
from pcngd.errors import notice

HOW = "for Table, DataFolder must be a table's file, or a folder with train.* and test.*"


def read(options: DataOptions) -> Source:
    files = sheets_of_splits(split_files(Path(options.DataFolder), HOW), options)
    if options.header_line is None and libsvm.is_libsvm(files["train"][0]):
        source, unlabelled = libsvm.read({split: sheets[0] for split, sheets in files.items()}, options)
    else:
        source, unlabelled = rows.read(files, options)
    for path in unlabelled:
        notice(f"{path} has no labels, so it is no test split. The run ends with the command that predicts it.")

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        assert source.fit is not None
        inputs, preprocessing = source.fit(train)
        return inputs, preprocessing | {"unlabelled": [str(path.absolute()) for path in unlabelled]}

    return replace(source, fit=fit)


def read_new(path: Path, table: dict[str, Any], options: DataOptions) -> tuple[Encoded, np.ndarray]:
    """The rows of a new file, encoded as `table` in a run's preprocessing says, and their line numbers."""
    sheets = sheets_in(path, options, None)
    if table["format"] == "libsvm":
        return libsvm.read_new(sheets[0], table)
    return rows.read_new(sheets, table, options)
