"""The rows of one or more files with the same columns, as examples."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.classes import warn_of_strays
from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Examples, Fit
from pcngd.data.table.cells import DATE, NUMBER, TEXT, TEXT_GAPS, each, fold, tidy
from pcngd.data.table.columns import READINGS, Column, ColumnReader, Spelling
from pcngd.data.table.features import encoded, fit_plan, places_among
from pcngd.data.table.labels import Labels
from pcngd.data.table.layout import Layout, first_layout, layout_like
from pcngd.data.table.sheet import Sheet
from pcngd.data.wording import class_sizes, listing, some_of
from pcngd.errors import BadInput, notice, say

LABEL_NAMES = {"label", "class", "target", "y", "outcome"}


@dataclass(frozen=True)
class Rows:
    names: list[str]  # of the classes
    examples: Examples  # file after file. Their inputs come from `fit`
    sizes: dict[str, int]  # of each file
    fit: Fit
    unlabelled: list[Path]  # a test file that was left out
    clients: list[str] = field(default_factory=list)  # of --partition column:NAME


class Roles:
    """The label, the inputs and the clients' column, as the options choose them."""

    def __init__(self, layout: Layout, options: DataOptions) -> None:
        self.names, sheet = layout.names, layout.sheet
        if len(self.names) < 2:
            raise BadInput(
                f"{sheet.path} has a single column; a table needs inputs and a label, "
                "separated by commas, semicolons, tabs, bars or spaces."
            )
        self.dropped, self.texts = layout.listed(options.drop_columns), layout.listed(options.text_columns)
        label = layout.named(options.label) if options.label else sheet.label or self.names[-1]
        owners = [layout.named(options.client_column)] if options.client_column else []
        for option, names in (("--drop-columns", self.dropped), ("--partition", owners)):
            if label in names:
                raise BadInput(f"{option} names {label!r}, which is the label; name the label's column with --label.")
        texts, left_out = {*self.texts, *sheet.nominal}, {label, *owners, *self.dropped}
        self.inputs = [Column(name, TEXT if name in texts else None) for name in self.names if name not in left_out]
        self.label, self.owners = Column(label, TEXT), [Column(name, TEXT) for name in owners]

    def as_text(self, names: list[str]) -> str:
        return listing("--text-columns", [[name] for name in dict.fromkeys(self.texts + names)], self.names, 1)

    def dropping(self, names: list[str]) -> str:
        return listing("--drop-columns", [[name] for name in self.dropped + names], self.names, 1)

    def way_out(self, names: list[str]) -> str:
        return f"; or read it as text with {self.as_text(names)}, or leave it out with {self.dropping(names)}"


def read(files: Mapping[str, Sequence[Sheet]], options: DataOptions) -> Rows:
    first = first_layout(next(iter(files.values()))[0], options.header_line)
    roles, width = Roles(first, options), len(first.names) if first.header_line == 0 else None
    columns, label = [*roles.inputs, roles.label, *roles.owners], roles.label.name
    form = {"format": "csv", "separator": first.sheet.separator, "label": label, "width_without_header": width}
    frames, paths, unlabelled = dict[str, pd.DataFrame](), {}, []
    for part, sheets in files.items():
        layout = layout_like(sheets, [column.name for column in columns], width, label) if frames else first
        if part == "test" and frames and _lacks_labels(layout, label):
            unlabelled.append(layout.sheet.path)
            continue
        spelling = {what: None if frames else getattr(options, what) for what in READINGS}
        frames[part] = ColumnReader(layout, columns, spelling, _likely(layout, form, options)).read(roles.way_out)
        form, paths[part] = spelling | form, layout.sheet.path
        say(f"Read {paths[part]}: {len(frames[part]):,} rows; {_form(layout, spelling)}.")
    table, sizes = pd.concat(frames), {part: len(frame) for part, frame in frames.items()}
    own_rows = next(iter(sizes.values()))

    def where(row: int, name: str = label) -> str:
        return f"{paths[table.index[row][0]]}, line {table.index[row][1]}, column {name!r}"

    codes, written = pd.factorize(table[label])
    classes = Labels(list(written), codes, own_rows, where, roles.as_text([label])).classes
    names, labels = classes(label in roles.texts, options.classes is not None)
    say(f"  label {label!r}: {class_sizes(names, labels)}")
    _describe(table, roles.inputs)
    if not (options.label or first.sheet.label or fold(label) in LABEL_NAMES):
        _doubt_last_column(table, roles, names)
    warn_of_strays(names, labels[:own_rows], where, options.classes)

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        plan = fit_plan(table, roles.inputs, train, roles.dropping)
        return encoded(table, plan, own_rows), {"table": form | {"columns": plan}}

    clients, owners = _clients_in(table[roles.owners[0].name], where) if roles.owners else ([], None)
    return Rows(names, Examples.of(np.empty((len(labels), 0)), labels, owners), sizes, fit, unlabelled, clients)


def read_new(sheets: Sequence[Sheet], form: dict[str, Any], options: DataOptions) -> tuple[Encoded, np.ndarray]:
    """The label and unknown columns are ignored."""
    columns = [Column(entry["name"], entry["kind"], entry.get("unit", "")) for entry in form["columns"]]
    layout = layout_like(sheets, [column.name for column in columns], form["width_without_header"], form["label"])
    spelling = {what: getattr(options, what) for what in READINGS}
    table, unseen = ColumnReader(layout, columns, spelling, _likely(layout, form, options)).read(), []
    for entry in form["columns"]:
        cells = table[entry["name"]]
        is_new = places_among(entry["categories"], cells) < 0 if "categories" in entry else cells.isna()
        unseen += [f"{is_new.sum():,} in {entry['name']!r}"] if is_new.any() and not entry.get("flag") else []
    if unseen:
        notice(
            f"of the {len(table):,} rows of {layout.sheet.path}, some hold a value or a gap that training never saw, "
            f"or too rarely to learn: {', '.join(unseen)}."
        )
    return encoded(table, form["columns"]), table.index.to_numpy()


def _likely(layout: Layout, form: Mapping[str, Any], options: DataOptions) -> Spelling:
    """A file with the training file's separator was probably saved as that was."""
    known = form if layout.sheet.separator == form["separator"] else {}
    return {what: getattr(options, what) or known.get(what) for what in READINGS}


def _lacks_labels(layout: Layout, label: str) -> bool:
    place = layout.place(label)
    samples = (layout.cells(rows)[place].unique() for rows in (100, None))  # the first nearly always settles it
    return place is None or all(set(map(fold, cells)) <= TEXT_GAPS for cells in samples)


def _clients_in(cells: pd.Series, where: Callable[[int, str], str]) -> tuple[list[str], np.ndarray]:
    numbers, names = pd.factorize(each(cells, tidy, object), sort=True)
    if not names[0]:
        raise BadInput(f"{where(int(numbers.argmin()), cells.name)}: the client is empty; fill it in.")
    return list(names), numbers


def _doubt_last_column(table: pd.DataFrame, roles: Roles, classes: list[str]) -> None:
    def is_alike(name: str) -> bool:
        return table[name].nunique() == len(classes) and set(map(fold, table[name].unique())) == set(map(fold, classes))

    names, label = [column.name for column in roles.inputs], roles.label.name
    likelier = [name for name in names if fold(name) in LABEL_NAMES - {"y"}][:1]
    if likelier or (alike := list(takewhile(is_alike, reversed(names)))):
        why = f"there is a column {likelier[0]!r}" if likelier else f"it has the same values as {some_of(alike)}"
        option = listing("--label", [likelier or [label]], roles.names, 1)
        notice(
            f"the last column, {label!r}, is taken for the label, but {why}; name the label, as in {option}.", "warning"
        )


def _form(layout: Layout, spelling: Spelling) -> str:
    header = {None: [], 0: ["no header"]}.get(layout.header_line, [f"header in line {layout.header_line}"])
    return ", ".join([layout.sheet.form, *(f"{what} {how}" for what, how in spelling.items() if how), *header])


def _describe(table: pd.DataFrame, columns: list[Column]) -> None:
    for kind, title in ((NUMBER, "numbers"), (DATE, "dates"), (TEXT, "text")):
        if found := [f"{one.name} (in {one.unit})" if one.unit else one.name for one in columns if one.kind == kind]:
            say(f"  {title}: {some_of(found, 12)}")
    gaps = Counter({column.name: table[column.name].isna().sum() for column in columns if column.kind != TEXT})
    if gaps.total():
        say(f"  gaps: {gaps.total():,}, in {some_of(list(+gaps), 12)}")
