"""LIBSVM files: on each line a label, then `index:value` for the features that are not zero."""

import io
import re
from typing import Any

import numpy as np

from pcngd.config.options import spelling
from pcngd.data.limits import MOST_COLUMNS, check_classes
from pcngd.data.options import TABLE_OPTIONS, DataOptions
from pcngd.data.source import Encoded, Examples, Source
from pcngd.data.table.cells import LARGEST_NUMBER
from pcngd.data.table.features import FARTHEST
from pcngd.data.table.text_file import TextFile
from pcngd.data.wording import class_sizes
from pcngd.errors import BadInput, say

_LINE = re.compile(r"[^\s:;]+(\s+(qid|\d+):[^\s:;]+)*")
LINES_AT_ONCE = 10_000


def is_libsvm(file: TextFile) -> bool:
    lines = [content for content in map(_content, file.first_lines()) if content]
    matches = [line for line in lines if _LINE.fullmatch(line)]
    has_pairs = [line for line in matches if ":" in line and "," not in line.split()[0]]
    return bool(has_pairs) and 2 * len(matches) >= len(lines)


def read(files: dict[str, TextFile], options: DataOptions) -> Source:
    from scipy.sparse import vstack

    for name in TABLE_OPTIONS:
        if getattr(options, name) is not None:
            raise BadInput(
                f"{files['train'].path} is a LIBSVM file, which has no use for {spelling(name)}; leave it out."
            )
    if options.client_column:
        raise BadInput(f"{files['train'].path} is a LIBSVM file, which names no clients; choose another --partition.")
    matrices, written, sizes = [], [], {}
    for split, file in files.items():
        matrix, values, lines = _load(file, labelled=True)
        say(f"Read {file.path}: {len(lines):,} rows; LIBSVM, with indices up to {matrix.indices.max(initial=0):,}.")
        matrices.append(matrix)
        written.append(values)
        sizes[split] = len(lines)
    matrix = vstack(matrices, format="csr")
    classes, labels = np.unique(np.concatenate(written), return_inverse=True)
    check_classes(len(classes), str(files["train"].path), "begin each line with its class, not a measurement")
    names = [str(int(value)) for value in classes]
    say(f"  labels: {class_sizes(names, labels)}")

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        # Scaled, not centred: a feature that is nearly always zero would get huge values.
        seen, largest = matrix[train], np.zeros(matrix.shape[1])
        np.maximum.at(largest, seen.indices, np.abs(seen.data))
        if not largest.any():
            raise BadInput(f"every training row of {files['train'].path} is all zeros; give the rows some features.")
        first = 0 if largest[0] else 1
        table = {"format": "libsvm", "first_index": first, "largest": np.trim_zeros(largest[first:], "b").tolist()}
        return _encoded(matrix, table), {"table": table}

    return Source.of_parts(names, Examples.of(np.empty((len(labels), 0)), labels), sizes, fit)


def read_new(file: TextFile, table: dict[str, Any]) -> tuple[Encoded, np.ndarray]:
    matrix, _, lines = _load(file, labelled=False)
    return _encoded(matrix, table), lines


def _encoded(matrix: Any, table: dict[str, Any]) -> Encoded:
    """A feature that training never saw is ignored."""
    largest, first = np.array(table["largest"]), table["first_index"]
    divisors = np.where(largest > 1e-100, largest, np.inf)
    known = matrix[:, first : first + len(largest)]
    return Encoded(
        known.shape, lambda rows: (known[rows].toarray() / divisors).clip(-FARTHEST, FARTHEST).astype(np.float32)
    )


def _content(line: str) -> str:
    return line.partition("#")[0].strip()


def _load(file: TextFile, labelled: bool) -> tuple[Any, np.ndarray, np.ndarray]:
    """A sparse matrix, the labels, and the line numbers."""
    from scipy.sparse import vstack

    rows = [(number, line) for number, line in enumerate(map(_content, file.lines()), start=1) if line]
    if not rows:
        raise BadInput(f"{file.path} has no rows; export the table again.")
    if not labelled:
        rows = [(number, f"0 {line}" if ":" in line.split(None, 1)[0] else line) for number, line in rows]
    parts = [_parsed(file, rows[start : start + LINES_AT_ONCE]) for start in range(0, len(rows), LINES_AT_ONCE)]
    matrices, labels = zip(*parts, strict=True)
    return vstack(matrices, format="csr"), np.concatenate(labels), np.array([number for number, _ in rows])


def _parsed(file: TextFile, rows: list[tuple[int, str]]) -> tuple[Any, np.ndarray]:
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
            _parsed(file, rows[: len(rows) // 2])
            _parsed(file, rows[len(rows) // 2 :])
        cause = (
            f"an index is above the limit of {MOST_COLUMNS:,} columns" if isinstance(error, OverflowError) else error
        )
        raise BadInput(
            f"{file.path}, line {rows[0][0]}: cannot read {rows[0][1][:60]!r} as LIBSVM ({cause}); "
            "write a label, then index:value with rising indices, as in `-1 3:0.5 7:1`."
        ) from None
