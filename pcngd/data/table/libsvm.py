"""LIBSVM files: on each line a label, then `index:value` for the features that are not zero."""

import io
import re
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.config.options import spelling
from pcngd.data.classes import warn_of_strays
from pcngd.data.copies import digests_of
from pcngd.data.limits import MOST_COLUMNS, check_classes
from pcngd.data.options import TABLE_OPTIONS, DataOptions
from pcngd.data.source import Encoded, Examples, Source
from pcngd.data.table.cells import LARGEST_NUMBER
from pcngd.data.table.features import FARTHEST
from pcngd.data.table.sheet import ROWS_IN_HEAD, Sheet, lines_of
from pcngd.data.wording import class_sizes
from pcngd.errors import BadInput, notice, say

_LINE = re.compile(r"[^\s:;]+(\s+(qid|\d+):[^\s:;]+)*")
LINES_AT_ONCE = 10_000


def is_libsvm(sheet: Sheet) -> bool:
    lines = [line for _, line in islice(_rows(sheet), ROWS_IN_HEAD)]
    matches = [line for line in lines if _LINE.fullmatch(line)]
    has_pairs = [line for line in matches if ":" in line and "," not in line.split()[0]]
    return bool(has_pairs) and 2 * len(matches) >= len(lines)


def read(sheets: Mapping[str, Sheet], options: DataOptions) -> tuple[Source, list[Path]]:
    """With the test file, if it was left out for want of labels."""
    from scipy.sparse import vstack

    path = next(iter(sheets.values())).path
    if given := [spelling(name) for name in TABLE_OPTIONS if getattr(options, name) is not None]:
        raise BadInput(f"{path} is a LIBSVM file, which has no use for {' and '.join(given)}; leave that out.")
    if options.client_column:
        raise BadInput(f"{path} is a LIBSVM file, which names no clients; choose another, such as --partition iid.")
    unlabelled = [sheet.path for part, sheet in sheets.items() if part == "test" and _lacks_labels(sheet)]
    parts = {part: _load(sheet, labelled=True) for part, sheet in sheets.items() if sheet.path not in unlabelled}
    for part, (matrix, _, lines) in parts.items():
        indices = f"indices up to {matrix.indices.max(initial=0):,}"
        say(f"Read {sheets[part].path}: {len(lines):,} rows; LIBSVM, with {indices}.")
    matrices, written, all_lines = zip(*parts.values(), strict=True)
    matrix = vstack(matrices, format="csr")
    classes, labels = np.unique(np.concatenate(written), return_inverse=True)
    check_classes(len(classes), str(path), "begin each line with its class, not a measurement")
    names = [str(int(value)) for value in classes]
    say(f"  labels: {class_sizes(names, labels)}")
    warn_of_strays(names, labels[: len(all_lines[0])], lambda row: f"{path}, line {all_lines[0][row]}", options.classes)

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        # Scaled, not centred: a feature that is nearly always zero would get huge values.
        seen = matrix[train]
        largest = np.zeros(matrix.shape[1])
        np.maximum.at(largest, seen.indices, np.abs(seen.data))
        if not largest.any():
            raise BadInput(f"every training row of {path} is all zeros; give the rows some features.")
        first = 0 if largest[0] else 1
        table = {"format": "libsvm", "first_index": first, "largest": np.trim_zeros(largest[first:], "b").tolist()}
        return _encoded(matrix, table), {"table": table}

    sizes = dict(zip(parts, map(len, all_lines), strict=True))
    matrix.eliminate_zeros()
    rows = (
        np.concatenate([matrix.indices[start:end], matrix.data[start:end]]) for start, end in pairwise(matrix.indptr)
    )
    examples = Examples.of(np.empty((len(labels), 0)), labels, digests=digests_of(rows))
    return Source.of_parts(names, examples, sizes, fit=fit), unlabelled


def read_new(sheet: Sheet, table: dict[str, Any]) -> tuple[Encoded, np.ndarray]:
    matrix, _, lines = _load(sheet, labelled=False)
    unseen = np.setdiff1d(matrix.indices, table["first_index"] + np.flatnonzero(table["largest"]))
    if count := np.count_nonzero(abs(matrix[:, unseen]).sum(1)):
        notice(f"in {sheet.path}, {count:,} of {len(lines):,} rows have features that training never saw.")
    return _encoded(matrix, table), lines


def _encoded(matrix: Any, table: dict[str, Any]) -> Encoded:
    """A feature that training never saw is ignored."""
    largest = np.array(table["largest"])
    first = table["first_index"]
    divisors = np.where(largest > 1e-100, largest, np.inf)
    known = matrix[:, first : first + len(largest)]
    return Encoded(
        known.shape, lambda rows: (known[rows].toarray() / divisors).clip(-FARTHEST, FARTHEST).astype(np.float32)
    )


def _rows(sheet: Sheet) -> Iterator[tuple[int, str]]:
    """By line number, and without comments."""
    lines = (line.partition("#")[0].strip() for line in lines_of(sheet.utf8))
    return ((number, line) for number, line in enumerate(lines, start=1) if line)


def _lacks_labels(sheet: Sheet) -> bool:
    return all(":" in line.split(None, 1)[0] for _, line in _rows(sheet))


def _load(sheet: Sheet, labelled: bool) -> tuple[Any, np.ndarray, np.ndarray]:
    """A sparse matrix, the labels, and the line numbers."""
    from scipy.sparse import vstack

    rows = list(_rows(sheet))
    if not rows:
        raise BadInput(f"{sheet.path} has no LIBSVM rows; write it as the training file is written.")
    if not labelled:
        rows = [(number, f"0 {line}" if ":" in line.split(None, 1)[0] else line) for number, line in rows]
    parts = [_parsed(sheet.path, rows[start : start + LINES_AT_ONCE]) for start in range(0, len(rows), LINES_AT_ONCE)]
    matrices, labels = zip(*parts, strict=True)
    return vstack(matrices, format="csr"), np.concatenate(labels), np.array([number for number, _ in rows])


def _parsed(path: Path, rows: list[tuple[int, str]]) -> tuple[Any, np.ndarray]:
    from sklearn.datasets import load_svmlight_file

    try:
        content = io.BytesIO("\n".join(line for _, line in rows).encode())
        matrix, labels = load_svmlight_file(content, zero_based=True)
        if matrix.shape[1] > MOST_COLUMNS + 1:
            raise OverflowError
        if not (np.abs(matrix.data) <= LARGEST_NUMBER).all():
            raise ValueError(f"a value is NaN, or beyond ±{LARGEST_NUMBER:g}")
        if not ((labels == np.round(labels)) & (np.abs(labels) <= 2**53)).all():
            raise ValueError("the label is no whole number")
        matrix.resize(len(rows), MOST_COLUMNS + 1)
        return matrix, labels
    except (ValueError, OverflowError) as error:
        if len(rows) > 1:  # scikit-learn does not say where, so halve until one line is left
            _parsed(path, rows[: len(rows) // 2])
            _parsed(path, rows[len(rows) // 2 :])
        cause = (
            f"an index is above the limit of {MOST_COLUMNS:,} columns" if isinstance(error, OverflowError) else error
        )
        raise BadInput(
            f"{path}, line {rows[0][0]}: cannot read {rows[0][1][:60]!r} as LIBSVM ({cause}); "
            "write a label, then index:value with rising indices, as in `-1 3:0.5 7:1`."
        ) from None
