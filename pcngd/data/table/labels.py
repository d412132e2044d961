"""From a table's label column to classes."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pcngd.data.classes import classes_option
from pcngd.data.limits import check_classes
from pcngd.data.table.amounts import decimal_marks, is_number, number, value_of
from pcngd.data.table.cells import TEXT_GAPS, fold, tidy
from pcngd.data.table.roles import Roles
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

OTHER_COLUMN = "if another column holds the class, name it with --label"
MOST_SINGLE_CLASSES = 20


@dataclass
class Labels:
    """Row i says `written[codes[i]]`, and `where(i)` locates it. The `training_rows` come first."""

    written: list[str]
    codes: np.ndarray
    training_rows: int
    where: Callable[[int], str]
    roles: Roles

    @property
    def as_text(self) -> str:
        """The option that takes the labels as they are written."""
        return self.roles.as_text([self.roles.label.name])

    def classes(self) -> tuple[list[str], np.ndarray]:
        """Their names, and the class of each label that is `written`."""
        is_as_written = self.roles.label.name in self.roles.texts
        are_chosen = self.roles.classes is not None  # which leaves the empty label out
        labels = list(map(tidy, self.written))
        different = len(set(labels))
        check_classes(different, f"{self.where(0)}: the column", OTHER_COLUMN)
        if different > max(MOST_SINGLE_CLASSES, len(self.codes) / 2):
            many = f"{len(self.codes):,} rows have {different:,} different labels, too many for classes"
            raise self._refusal(self.codes[0], f"{many}; {OTHER_COLUMN}")
        for code, label in enumerate(labels):
            if (not label and not are_chosen) if is_as_written else fold(label) in TEXT_GAPS:
                what = f"{label!r} stands for a gap" if label else "is empty"
                fix = f"fill it in, or leave such rows out with {self._merging()}; {OTHER_COLUMN}"
                raise self._refusal(code, f"the label {what}; {fix}")
        if not is_as_written and all(map(_is_quantity, labels)):
            labels = self._whole_numbers(labels)
            names = sorted(set(labels), key=int)
        else:
            labels = labels if is_as_written else self._spelled_alike(labels)
            names = sorted(set(labels))
        numbers = {name: index for index, name in enumerate(names)}
        return names, np.array([numbers[label] for label in labels])

    def _whole_numbers(self, labels: list[str]) -> list[str]:
        """1, +1 and 1.0 are one class."""
        mark = next((marks[0] for marks in map(decimal_marks, labels) if len(marks) == 1), "point")
        values = [number(label, mark) for label in labels]
        for code, value in enumerate(values):
            if not value.is_integer() or abs(value) > 2**53:
                fix = f"{OTHER_COLUMN}, or take the labels as they are written with {self.as_text}"
                raise self._refusal(code, f"{labels[code][:60]!r} looks like a measurement, not a class; {fix}")
        return [str(int(value)) for value in values]

    def _spelled_alike(self, labels: list[str]) -> list[str]:
        """A test file may have its own spelling, such as `yes.`. Within the training file that is a doubt."""
        counts = np.bincount(self.codes[: self.training_rows], minlength=len(labels))
        usual: dict[str, str] = {}
        for code in np.argsort(-counts, kind="stable").tolist():
            label = labels[code]
            if (other := usual.setdefault(_stem(label), label)) != label and counts[code]:
                fix = f"merge them with {self._merging()}, or keep them apart with {self.as_text}"
                raise self._refusal(code, f"the labels {label!r} and {other!r} may be one class; {fix}")
        if others := sorted({label for label in labels if usual[_stem(label)] != label}):
            notice(f"the labels {some_of(others)} are read as {some_of([usual[_stem(label)] for label in others])}.")
        return [usual[_stem(label)] for label in labels]

    def _merging(self) -> str:
        """The options that leave out the gaps, and make one class of the labels that look alike."""
        counts = Counter[str]()
        groups: dict[str | float, list[str]] = {}
        for label, count in zip(map(tidy, self.written), np.bincount(self.codes), strict=True):
            counts[label] += count
        for label, _ in counts.most_common():
            if fold(label) not in TEXT_GAPS:
                groups.setdefault(value_of(_stem(label)), []).append(label)
        return f"{self.as_text} {classes_option(list(groups.values()), sorted(counts))}"

    def _refusal(self, code: int, why: str) -> BadInput:
        return BadInput(f"{self.where(int(np.argmax(self.codes == code)))}: {why}.")


def _is_quantity(label: str) -> bool:
    return is_number(fold(label)) and fold(label).isascii() and not re.match(r"0\d", label)  # 007 is a code


def _stem(label: str) -> str:
    return fold(label).rstrip(".")
