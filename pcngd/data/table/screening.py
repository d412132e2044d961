"""Which of a table's columns may be learnt from. Identifiers and copies of the label would give a false score."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from pcngd.data.classes import chosen_labels
from pcngd.data.limits import MOST_CATEGORIES
from pcngd.data.table import identifiers, leaks
from pcngd.data.table.cells import category_of, each
from pcngd.data.table.columns import Column, Parts
from pcngd.data.table.kinds import TEXT
from pcngd.data.table.leaks import FEWEST_IN_CLASS, FEWEST_ROWS, ClassCounts
from pcngd.data.table.roles import Roles
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

FIRST_ROWS = 20_000  # show an identifier
ROWS_OF_A_CLASS = 2_000  # show a leak
MOST_CLASSES = 1_000  # the rest count as one
MOST_LEVELS = 20  # numbers with more values are a measurement
ROWS_FOR_EACH_COMBINATION = 10  # with so many, equal rows are bound to occur, and are no copies


class Screening:
    """Its `columns` are those to learn from, and its `cautions` say what was left out or is suspect."""

    def __init__(self, training: Parts, roles: Roles, names: list[str], classes: Mapping[str, int]) -> None:
        """`classes` gives the number among `names` of each label as it is written."""
        self.training = training
        self.roles = roles
        self.columns = list(roles.inputs)
        self.cautions: list[str] = []
        self._leave_out_identifiers()
        self._leave_out_leaks(names, classes)
        if roles.inputs and not self.columns:
            left_out = [column.name for column in roles.inputs]
            raise BadInput(f"every column would give a false score, so none is left. {roles.keeping(left_out)}")
        spare = training(lambda rows: len(rows) - ROWS_FOR_EACH_COMBINATION * _combinations(rows, self.columns))
        self.has_few_combinations = sum(spare) >= 0
        if self.has_few_combinations:
            self._caution("The inputs have so few combinations that rows are bound to be equal; none counts as a copy.")

    def digests(self, rows: pd.DataFrame) -> np.ndarray | None:
        """Equal for rows that agree in the columns in use."""
        if self.has_few_combinations or not self.columns:
            return None
        return _digests([_numbers(rows, column) for column in self.columns])

    def _leave_out_identifiers(self) -> None:
        votes = Counter[tuple[str, str]]()
        voters = 0
        for rows, verdicts in self.training(lambda rows: (len(rows), _verdicts(rows, self.columns))):
            votes.update(dict.fromkeys(verdicts, rows))
            voters += rows * (rows >= identifiers.FEWEST_VALUES)
        found = {vote for vote, rows in votes.items() if 2 * rows > voters >= FEWEST_ROWS}
        for column in self.columns:
            # However small the table, a sentence is no category.
            column.has_words = 2 * votes[column.name, identifiers.WORDS] > voters
        shared = [column.name for column in self.columns if (column.name, identifiers.SHARED) in found]
        identifying = [column.name for column in self.columns if (column.name, identifiers.IDENTIFIER) in found]
        self._leave_out(identifying, "looks like an identifier or a row number")
        if shared:
            self._caution(
                f"Several rows share a value of {some_of(shared)}. If those belong together, as one patient's do, and "
                "lie in different splits, scores may be too high.",
                "To prevent that, split the table yourself.",
            )

    def _leave_out_leaks(self, names: list[str], classes: Mapping[str, int]) -> None:
        if not self.columns:
            return
        label = self.roles.label.name
        names, numbers = chosen_labels(names, self.roles.classes)
        chosen = {cell: min(int(numbers[number]), MOST_CLASSES) for cell, number in classes.items()}
        parts = self.training(lambda rows: _tallies(rows, self.columns, each(rows[label], chosen.get, int), len(names)))
        tallies = {}
        for name in [column.name for column in self.columns]:
            tally = ClassCounts.total([part[name] for part in parts])
            if tally.sizes.sum() < FEWEST_ROWS:
                continue
            if (number := tally.class_of_gaps()) is not None:
                self._leave_out([name], f"gives the class {names[number]!r} away by where it has gaps")
            elif tally.renames_label():
                self._leave_out([name], f"is the label {label!r} under another name")
            else:
                tallies[name] = tally
        one_hot = leaks.one_hot_label(tallies)
        self._leave_out(one_hot, f"spells out the label {label!r}, with a column for each class")
        if suspects := leaks.suspects({name: tally for name, tally in tallies.items() if name not in one_hot}):
            self._caution(
                f"The column {some_of(suspects, 12)} nearly gives the class away. It is kept, since it may be an "
                "honest input; but if it is known only once the class is, scores are too high.",
                f"To leave it out, give {self.roles.dropping(suspects)}",
            )

    def _leave_out(self, names: Sequence[str], why: str) -> None:
        if dropped := [name for name in names if name not in self.roles.kept]:
            self.columns = [column for column in self.columns if column.name not in dropped]
            self._caution(f"The column {some_of(dropped, 12)} is left out, as it {why}.", self.roles.keeping(dropped))
        if kept := [name for name in names if name in self.roles.kept]:
            self._caution(f"The column {some_of(kept, 12)} is kept as asked, though it {why}: scores may be too high.")

    def _caution(self, sentence: str, advice: str = "") -> None:
        notice(f"{sentence[0].lower()}{sentence[1:]} {advice}".strip())
        self.cautions.append(sentence)


def _numbers(rows: pd.DataFrame, column: Column) -> np.ndarray:
    """Text becomes a hash, which is the same in every process. Equal values get equal bits, and gaps are NaN."""
    cells = rows[column.name].to_numpy()
    if column.kind != TEXT:
        return np.where(np.isnan(cells), np.nan, cells + 0.0)
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    categories = np.array([category_of(cell).encode(errors="replace") for cell in distinct], object)
    return np.where(categories == b"", np.nan, pd.util.hash_array(categories) >> np.uint64(12))[codes]


def _digests(columns: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns)), copy=False), index=False))


def _combinations(rows: pd.DataFrame, columns: Sequence[Column]) -> int:
    """How many different rows the columns' values allow; once that is more than there are, any larger number."""
    count = 1
    for column in columns:
        if count > len(rows):
            break
        count *= rows[column.name].nunique(dropna=False)
    return count


def _without_copies(rows: pd.DataFrame, columns: Sequence[Column]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The places of the rows that repeat no earlier one, and the columns' numbers there. Copies would mislead."""
    numbers = [_numbers(rows, column) for column in columns]
    places = np.arange(len(rows))
    if columns and _combinations(rows, columns) > len(rows):
        places = np.sort(np.unique(_digests(numbers), return_index=True)[1])
    return places, [values[places] for values in numbers]


def _verdicts(rows: pd.DataFrame, columns: Sequence[Column]) -> list[tuple[str, str]]:
    """One part's, each with its column's name."""
    first = rows.iloc[:FIRST_ROWS]
    places, numbers = _without_copies(first, columns)
    different_rows = len(rows) * len(places) / max(1, len(first))
    return [
        (column.name, verdict)
        for column, values in zip(columns, numbers, strict=True)
        for verdict in identifiers.verdicts(column, first[column.name].to_numpy()[places], values, different_rows)
    ]


def _tallies(rows: pd.DataFrame, columns: Sequence[Column], labels: np.ndarray, classes: int) -> dict[str, ClassCounts]:
    """Of a sample from each class of one part. A label of -1 is no chosen class."""
    sample = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    sample = sample[_rank_in_class(labels[sample]) < ROWS_OF_A_CLASS]
    places, numbers = _without_copies(rows.iloc[sample], columns)
    labels = labels[sample[places]]
    sizes = np.bincount(labels)
    rarest = sizes[sizes >= FEWEST_IN_CLASS].min(initial=ROWS_OF_A_CLASS)
    is_balanced = _rank_in_class(labels) < max(2 * rarest, FEWEST_ROWS)
    classes = min(classes, MOST_CLASSES + 1)
    tallies = {}
    for column, values in zip(columns, numbers, strict=True):
        most_values = max(MOST_CATEGORIES if column.kind == TEXT else MOST_LEVELS, 2 * classes)
        tallies[column.name] = ClassCounts.of(values, labels, classes, most_values, is_balanced & (column.kind != TEXT))
    return tallies


def _rank_in_class(labels: np.ndarray) -> np.ndarray:
    return np.asarray(pd.Series(labels).groupby(labels).cumcount())
