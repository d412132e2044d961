"""The last column is the label for want of another. Where that is doubtful, the user is asked."""

import zlib
from itertools import takewhile

import pandas as pd

from pcngd.data.file_names import SPLIT_NAMES, words_in
from pcngd.data.table.amounts import value_of
from pcngd.data.table.cells import GAPS, category_of, fold
from pcngd.data.table.columns import Parts
from pcngd.data.table.kinds import DATE, NUMBER, TEXT, TIME, kind_of
from pcngd.data.table.roles import FEW_CLASSES, MOST_CANDIDATES, Roles, are_few_classes
from pcngd.data.wording import some_of
from pcngd.errors import BadInput

LABEL_WORDS = {"label", "labels", "target", "outcome"}  # in a longer name, they hint at the label
OTHER_LABEL_WORDS = {"class", "y", "category", "diagnosis", "result"}  # these are common among inputs too
TOO_MANY = -1  # stands for the values of a column that cannot be a few classes


def check_last_column(roles: Roles, training: Parts) -> None:
    if roles.is_label_sure:
        return
    label = roles.label.name
    names = [column.name for column in roles.inputs if column.kind in (NUMBER, TEXT)]
    parts = training(lambda rows: {name: _pairs(rows[name], rows[label]) for name in [*names, label]})
    pairs = {name: set().union(*(part[name] for part in parts)) for name in [*names, label]}
    values = {name: {value for value, _ in found} for name, found in pairs.items()}
    are_few = {name for name, found in values.items() if len(found) <= FEW_CLASSES and TOO_MANY not in found}
    candidates = [name for name in names if name in are_few and len(values[name]) > 1]
    # The last column under another name is no rival.
    copies = {name for name in candidates if len(pairs[name]) == len(values[name]) == len(values[label])}
    likelier = [name for name in candidates if name not in copies and LABEL_WORDS & set(words_in(name))]
    before = (name for name in reversed(names) if name not in copies)
    alike = list(takewhile(lambda name: values[name] == values[label], before))
    offered = sorted(candidates, key=lambda name: (name not in likelier + alike, len(values[name])))

    why = next(filter(None, training(lambda rows: _why_no_classes(rows[label]))), None)
    is_well_named = (LABEL_WORDS | OTHER_LABEL_WORDS) & set(words_in(label))
    if why is None and candidates and roles.has_header and not is_well_named:
        offered[MOST_CANDIDATES - 1 :] = [label]
        if label not in are_few:
            why = f"has fractions, or more than {FEW_CLASSES} values"
        elif len(values[label]) == 1 or _hashed("") in values[label]:
            why = "has gaps, or a single value"
        elif likelier:
            why = f"sounds less like a label than {some_of(likelier)}"
        elif alike:
            why = f"has the same values as {some_of(alike)}"
    if why:
        raise BadInput(
            f"no column of {roles.path} is called label, target, class or y, and the last column {label!r} {why}; "
            f"name the label with {roles.labelling(offered) or '--label'}."
        )


def _hashed(cell: object) -> int:
    return zlib.crc32(str(value_of(category_of(cell))).encode(errors="replace"))


def _pairs(cells: pd.Series, labels: pd.Series) -> set[tuple[int, int]]:
    """The values and labels that stand in one row. They are hashed, since clients exchange them."""
    if cells.iloc[:1000].nunique() > FEW_CLASSES or not are_few_classes(cells.dropna().unique()[: 2 * FEW_CLASSES]):
        return {(TOO_MANY, TOO_MANY)}
    distinct = pd.DataFrame({"cell": cells.to_numpy(), "label": labels.to_numpy()}).drop_duplicates()
    some = pd.concat([distinct.drop_duplicates("cell"), distinct]).iloc[: FEW_CLASSES**2]
    return {(_hashed(cell), _hashed(label)) for cell, label in some.itertuples(index=False)}


def _why_no_classes(cells: pd.Series) -> str | None:
    distinct = cells.unique()[:1000].tolist()
    kind = kind_of(distinct)
    values = set(map(fold, distinct)) - GAPS
    if kind in (DATE, TIME):
        return f"holds {kind}s"
    if distinct and not values:
        return "is empty"
    if len(values) > 1 and values <= set(SPLIT_NAMES):
        return "names splits"
    if kind == NUMBER and len(values) > FEW_CLASSES and not all(are_few_classes([value]) for value in values):
        return "holds measurements"
    if cells.nunique() > max(2 * FEW_CLASSES, len(cells) / 2):
        return "has too many values for classes"
    return None
