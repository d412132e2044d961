"""Which of a table's columns may be learnt from. Identifiers and copies of the label would give a false score."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
import pandas as pd

from pcngd.data.classes import chosen_labels
from pcngd.data.table import identifiers
from pcngd.data.table.cells import category_of, each
from pcngd.data.table.columns import Column, Parts
from pcngd.data.table.features import MOST_CATEGORIES
from pcngd.data.table.kinds import NUMBER, TEXT
from pcngd.data.table.leaks import FEWEST_IN_CLASS, FEWEST_ROWS, Tally
from pcngd.data.table.roles import Roles
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

FIRST_ROWS = 20_000  # show an identifier
FEWEST_IN_A_PART = 8
ROWS_OF_A_CLASS = 2_000  # show a leak
MOST_CLASSES = 1_000  # the rest count as one
MOST_LEVELS = 20  # numbers with more values are a measurement
ROWS_FOR_EACH_COMBINATION = 10  # with so many, equal rows are bound to occur, and are no copies


@dataclass
class Screening:
    columns: list[Column]  # to learn from
    cautions: list[str] = field(default_factory=list)
    has_few_combinations: bool = False

    def digests(self, rows: pd.DataFrame) -> np.ndarray | None:
        """Equal for rows that agree in the columns in use."""
        if self.has_few_combinations or not self.columns:
            return None
        return _digests([_numbers(rows, column) for column in self.columns])

    def caution(self, sentence: str, advice: str = "") -> None:
        notice(f"{sentence[0].lower()}{sentence[1:]} {advice}".strip())
        self.cautions.append(sentence)


def screen(
    parts: Parts, columns: Sequence[Column], roles: Roles, names: list[str], classes: Mapping[str, int]
) -> Screening:
    """`parts` are of the training file, and `classes` gives the number among `names` of each label as it is written."""
    result = Screening(list(columns))
    left_out: list[str] = []

    def leave_out(found: Sequence[str], why: str) -> None:
        if dropped := [name for name in found if name not in roles.kept and name not in left_out]:
            left_out.extend(dropped)
            result.columns = [column for column in result.columns if column.name not in dropped]
            result.caution(f"The column {some_of(dropped, 12)} is left out, as it {why}.", roles.keeping(dropped))
        if kept := [name for name in found if name in roles.kept]:
            result.caution(f"The column {some_of(kept, 12)} is kept as asked, though it {why}: scores may be too high.")

    votes = sum(parts(lambda rows: _votes(rows, columns)), Counter())

    def most_say(verdict: str) -> list[str]:
        return [column.name for column in columns if 2 * votes[column.name, verdict] > max(votes["rows"], FEWEST_ROWS)]

    identifying = most_say("identifier")
    for column in columns:
        column.has_words = column.name in most_say("words") if column.kind == TEXT else False
    leave_out(identifying, "looks like an identifier or a row number")
    if shared := most_say("shared identifier"):
        result.caution(
            f"Several rows share a value of {some_of(shared)}. If those belong together, as one patient's do, and lie "
            "in different splits, scores may be too high.",
            "To prevent that, split the table yourself.",
        )
    names, numbers = chosen_labels(names, roles.classes)
    chosen = {label: min(int(numbers[number]), MOST_CLASSES) for label, number in classes.items()}
    judged = [column for column in result.columns if not column.has_words]
    found = parts(
        lambda rows: _tallies(rows, result.columns, each(rows[roles.label.name], chosen.get, int), len(names))
    )
    tallies = {column.name: Tally.total([part[column.name] for part in found]) for column in judged}
    tallies = {name: tally for name, tally in tallies.items() if tally.sizes.sum() >= FEWEST_ROWS}
    for name, tally in tallies.items():
        if (number := tally.class_of_gaps()) is not None:
            leave_out([name], f"gives the class {names[number]!r} away by where it has gaps")
        elif tally.renames_label():
            leave_out([name], f"is the label {roles.label.name!r} under another name")
    tallies = {
        name: tally for name, tally in tallies.items() if tally.class_of_gaps() is None and not tally.renames_label()
    }
    one_hot = _one_hot(tallies)
    leave_out(one_hot, f"spells out the label {roles.label.name!r}, with a column for each class")
    if suspects := _suspects({name: tally for name, tally in tallies.items() if name not in one_hot}):
        result.caution(
            f"The column {some_of(suspects, 12)} nearly gives the class away. It is kept, since it may be an honest "
            "input; but if it is known only once the class is, scores are too high.",
            f"To leave it out, give {roles.dropping(suspects)}",
        )
    if left_out and not result.columns:
        raise BadInput(f"no column is left to learn from. {roles.keeping(left_out)}")
    sizes = parts(lambda rows: (len(rows), _combinations(rows, result.columns)))
    if sum(rows - ROWS_FOR_EACH_COMBINATION * combinations for rows, combinations in sizes) >= 0:
        result.has_few_combinations = True
        result.caution("The inputs have so few combinations that rows are bound to be equal, so none counts as a copy.")
    return result


def _numbers(rows: pd.DataFrame, column: Column) -> np.ndarray:
    """Text becomes a hash, which is the same in every process. Gaps are NaN."""
    cells = rows[column.name].to_numpy()
    if column.kind != TEXT:
        return np.where(np.isnan(cells.astype(float, copy=False)), np.nan, cells + 0.0).astype(float, copy=False)
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    categories = np.array([category_of(cell).encode(errors="replace") for cell in distinct], object)
    return np.where(categories == b"", np.nan, pd.util.hash_array(categories) >> np.uint64(12))[codes]


def _digests(columns: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns)), copy=False), index=False))


def _without_copies(columns: Sequence[np.ndarray]) -> np.ndarray:
    """The places of the first of all equal rows."""
    return np.sort(np.unique(_digests(columns), return_index=True)[1])


def _combinations(rows: pd.DataFrame, columns: Sequence[Column]) -> int:
    """How many different rows the columns' values allow; once that is more than there are, any larger number."""
    count = 1
    for column in columns:
        count *= rows[column.name].nunique(dropna=False) if count <= len(rows) else 1
    return count


def _votes(rows: pd.DataFrame, columns: Sequence[Column]) -> Counter[str | tuple[str, str]]:
    """One part's verdicts on the columns, each weighted by the part's rows."""
    if len(rows) < FEWEST_IN_A_PART or not columns:
        return Counter()
    first = rows.iloc[:FIRST_ROWS]
    numbers = [_numbers(first, column) for column in columns]
    places = _without_copies(numbers)
    if len(places) < min(FEWEST_ROWS, len(first) / 2) or prod(len(np.unique(x)) for x in numbers[:50]) < len(first):
        places = np.arange(len(first))  # equal rows are no copies here
    votes = Counter[str | tuple[str, str]](rows=len(rows))
    for column, values in zip(columns, numbers, strict=True):
        values = values[places][~np.isnan(values[places])]
        is_whole = column.kind == NUMBER and not column.unit and (values == np.round(values)).all()
        if len(values) < FEWEST_IN_A_PART or not (is_whole or column.kind == TEXT):
            continue
        if column.kind == TEXT and identifiers.is_free_text(first[column.name].to_numpy()[places], MOST_CATEGORIES):
            votes[column.name, "words"] = len(rows)
        elif identifiers.is_named_as_identifier(column.name, values):
            votes[column.name, "identifier"] = len(rows)
            votes[column.name, "shared identifier"] = len(rows) * (not identifiers.is_mostly_distinct(values))
        elif column.kind == TEXT and identifiers.is_mostly_distinct(values) and 2 * len(values) > len(places):
            votes[column.name, "identifier"] = votes[column.name, "words"] = len(rows)  # words, should it be kept
        elif is_whole and identifiers.numbers_rows(column.name, values, len(rows) * len(values) / len(first)):
            votes[column.name, "identifier"] = len(rows)
    return votes


def _tallies(rows: pd.DataFrame, columns: Sequence[Column], labels: np.ndarray, classes: int) -> dict[str, Tally]:
    """Of a sample from each class of one part. A label of -1 is no chosen class."""
    if not columns:
        return {}
    places = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    places = places[_rank_in_class(labels[places]) < ROWS_OF_A_CLASS]
    sample = rows.iloc[places]
    numbers = [_numbers(sample, column) for column in columns]
    labels = labels[places]
    if _combinations(sample, columns) > len(sample):  # copies would make any column look telling
        distinct = _without_copies([*numbers, labels])
        numbers = [values[distinct] for values in numbers]
        labels = labels[distinct]
    sizes = np.bincount(labels)
    rarest = sizes[sizes >= FEWEST_IN_CLASS].min(initial=ROWS_OF_A_CLASS)
    is_balanced = _rank_in_class(labels) < max(2 * rarest, FEWEST_ROWS)
    classes = min(classes, MOST_CLASSES + 1)
    return {
        column.name: Tally.of(
            values,
            labels,
            classes,
            max(MOST_CATEGORIES if column.kind == TEXT else MOST_LEVELS, 2 * classes),
            is_balanced & (column.kind != TEXT),
        )
        for column, values in zip(columns, numbers, strict=True)
    }


def _rank_in_class(labels: np.ndarray) -> np.ndarray:
    return np.asarray(pd.Series(labels).groupby(labels).cumcount())


def _one_hot(tallies: Mapping[str, Tally]) -> list[str]:
    """The columns that each mark a class, if between them they tell all classes apart."""
    marking = {name: tally for name, tally in tallies.items() if tally.marked}
    marked = {number for tally in marking.values() for number in tally.marked}
    is_complete = all(len(marked) >= np.count_nonzero(tally.sizes >= FEWEST_IN_CLASS) - 1 for tally in marking.values())
    return list(marking) if is_complete else []


def _suspects(tallies: Mapping[str, Tally]) -> list[str]:
    """Strong columns, and flags that between them cover a class, such as one for each cause of a failure."""
    flags = {name: tally.class_of_flag() for name, tally in tallies.items()}
    covered = Counter[int]()
    for number, share in flags.values():
        covered[number] += share  # type: ignore[assignment]
    telling = {name for name, (number, share) in flags.items() if share and covered[number] >= identifiers.NEARLY_ALL}
    return [name for name, tally in tallies.items() if name in telling or tally.is_strong()]
