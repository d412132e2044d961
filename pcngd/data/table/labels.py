"""From a table's label column to classes."""

import re
from collections.abc import Callable

import numpy as np

from pcngd.data.limits import check_classes
from pcngd.data.table.cells import TEXT_GAPS, decimal_mark, fold, is_number, number, tidy
from pcngd.errors import BadInput

OTHER_COLUMN = "if another column holds the class, name it with --label"
AS_WRITTEN = "name the column in --text-columns to take its labels as they are written"
MOST_SINGLE_CLASSES = 20


def classes_of(
    written: list[str], codes: np.ndarray, as_written: bool, where: Callable[[int], str]
) -> tuple[list[str], np.ndarray]:
    """The classes' names, and each row's class. Row i says `written[codes[i]]`, and `where(i)` locates it."""
    used, first_rows, rows, counts = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
    check_classes(len(used), f"{where(0)}: the column", OTHER_COLUMN)
    labels = [tidy(written[code]) for code in used]

    def refusal(index: int, why: str) -> BadInput:
        return BadInput(f"{where(int(first_rows[index]))}: {why}.")

    for index, label in enumerate(labels):
        if not label:
            raise refusal(index, f"the label is empty; fill it in, or delete the row; {OTHER_COLUMN}")
        if not as_written and fold(label) in TEXT_GAPS:
            raise refusal(index, f"the label {label!r} stands for a gap; delete the row, or {AS_WRITTEN}")
    if as_written:
        names = sorted(set(labels))
    elif all(is_number(fold(label)) and not re.match(r"0\d", label) for label in labels):  # 007 is a code
        labels = _whole_numbers(labels, refusal)
        names = sorted(set(labels), key=int)
    else:
        _refuse_lookalikes(labels, counts, refusal)
        names = sorted(set(labels))
    if len(names) > max(MOST_SINGLE_CLASSES, len(codes) / 2):
        raise refusal(
            0, f"{len(codes):,} rows have {len(names):,} different labels, too many for classes; {OTHER_COLUMN}"
        )
    numbers = {name: index for index, name in enumerate(names)}
    return names, np.array([numbers[label] for label in labels])[rows]


def _whole_numbers(labels: list[str], refusal: Callable[[int, str], BadInput]) -> list[str]:
    """1, +1 and 1.0 are one class."""
    mark, names = decimal_mark(labels) or "point", []
    for index, label in enumerate(labels):
        value = number(label, mark)
        if value is None or not value.is_integer() or abs(value) > 2**53:
            raise refusal(
                index, f"{label[:60]!r} looks like a measurement, not a class; {OTHER_COLUMN}, or {AS_WRITTEN}"
            )
        names.append(str(int(value)))
    return names


def _refuse_lookalikes(labels: list[str], counts: np.ndarray, refusal: Callable[[int, str], BadInput]) -> None:
    usual: dict[str, str] = {}
    for index in np.argsort(-counts, kind="stable").tolist():
        label = labels[index]
        other = usual.setdefault(fold(label).rstrip("."), label)
        if other != label:
            raise refusal(
                index, f"the labels {label!r} and {other!r} may be one class; spell them alike, or {AS_WRITTEN}"
            )
