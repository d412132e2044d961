"""The rows of one or more files with the same columns, as examples."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.classes import warn_of_strays
from pcngd.data.file_names import SPLITS
from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Examples, Source
from pcngd.data.table.cells import TEXT_GAPS, each, fold, tidy
from pcngd.data.table.columns import READINGS, Column, ColumnReader, Spelling, describe, whole
from pcngd.data.table.features import encoded, fit_plan, places_among, with_median
from pcngd.data.table.kinds import TEXT
from pcngd.data.table.labels import Labels
from pcngd.data.table.last_column import check_last_column
from pcngd.data.table.layout import Layout, first_layout, layout_like
from pcngd.data.table.roles import Roles
from pcngd.data.table.screening import Screening
from pcngd.data.table.sheet import Sheet
from pcngd.data.wording import class_sizes
from pcngd.errors import BadInput, notice, say


class Files:
    """The files of the splits, read into one `table` whose index is each row's split and line."""

    def __init__(self, files: Mapping[str, Sequence[Sheet]], first: Layout, roles: Roles, options: DataOptions) -> None:
        self.roles = roles
        self.form = first.form(roles.label.name)
        self.paths: dict[str, Path] = {}
        self.unlabelled: list[Path] = []  # a test file that was left out
        frames = {}
        columns = roles.columns()
        for split, sheets in files.items():
            layout = first
            if split != "train":
                layout = layout_like(sheets, [column.name for column in columns], self.form)
            if split == "test" and _lacks_labels(layout, roles.label.name):
                self.unlabelled.append(layout.sheet.path)
                continue
            # Among several files, an option settles only those that leave it open.
            spelling = {what: None if len(files) > 1 else getattr(options, what) for what in READINGS}
            reader = ColumnReader(layout, columns, spelling, _likely(layout, self.form, options))
            frames[split] = reader.read(roles.way_out)
            self.form = spelling | self.form
            self.paths[split] = layout.sheet.path
            say(f"Read {layout.sheet.path}: {len(frames[split]):,} rows; {_in_words(layout, spelling)}.")
            for remark in reader.remarks:
                notice(remark)
        if len(frames) == 1 and roles.splitters:
            frames = self._by_split_column(frames["train"])
        self.table = pd.concat(frames)
        self.sizes = {split: len(frame) for split, frame in frames.items()}
        self.training = whole(self.table.iloc[: self.sizes["train"]])

    def _by_split_column(self, rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
        numbers = self.roles.splits_of(rows)
        name = self.roles.splitters[0].name
        if numbers.min() > 0:
            raise BadInput(
                f"the column {name!r} names no row for training; leave it out with {self.roles.dropping([name])}."
            )
        say(f"The column {name!r} gives each row's split.")
        self.paths = dict.fromkeys(SPLITS, self.paths["train"])
        return {SPLITS[number]: rows[numbers == number] for number in np.unique(numbers)}

    def where(self, row: int, name: str | None = None) -> str:
        split, line = self.table.index[row]
        return f"{self.paths[split]}, line {line}, column {name or self.roles.label.name!r}"

    def classes(self) -> tuple[list[str], dict[str, int], np.ndarray]:
        """Their names, and the number of each label as it is written, and of each row."""
        check_last_column(self.roles, self.training)
        codes, written = pd.factorize(self.table[self.roles.label.name])
        names, numbers = Labels(list(written), codes, self.sizes["train"], self.where, self.roles).classes()
        say(f"  label {self.roles.label.name!r}: {class_sizes(names, numbers[codes])}")
        return names, dict(zip(written, numbers.tolist(), strict=True)), numbers[codes]


def read(sheets: Mapping[str, Sequence[Sheet]], options: DataOptions) -> tuple[Source, list[Path]]:
    """With the test file, if it was left out for want of labels."""
    first = first_layout(sheets["train"][0], options.header_line)
    roles = Roles(first, options)
    files = Files(sheets, first, roles, options)
    table = files.table
    names, numbers, labels = files.classes()
    describe(roles.inputs, whole(table))
    warn_of_strays(names, labels[: files.sizes["train"]], files.where, options.classes)
    screening = Screening(files.training, roles, names, numbers)
    columns = sorted(screening.columns, key=_natural_order)  # so that the file's order changes nothing

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        texts = table[[column.name for column in columns if column.kind == TEXT]].iloc[train]
        plan = fit_plan(columns, whole(texts), lambda name: with_median(table[name].to_numpy()[train]))
        return encoded(table, plan, files.sizes["train"]), {"table": files.form | {"columns": plan}}

    examples = Examples.of(np.empty((len(labels), 0)), labels, digests=screening.digests(table))
    clients: list[str] = []
    if roles.owners:
        clients, owners = _clients_in(table[roles.owners[0].name], files.where)
        examples = replace(examples, groups=owners)
    source = Source.of_parts(names, examples, files.sizes, fit=fit, group_names=clients, cautions=screening.cautions)
    return source, files.unlabelled


def read_new(sheets: Sequence[Sheet], form: dict[str, Any], options: DataOptions) -> tuple[Encoded, np.ndarray]:
    """The label and unknown columns are ignored."""
    columns = [Column(entry["name"], entry["kind"], entry.get("unit", "")) for entry in form["columns"]]
    layout = layout_like(sheets, [column.name for column in columns], form)
    spelling = {what: getattr(options, what) for what in READINGS}
    reader = ColumnReader(layout, columns, spelling, _likely(layout, form, options))
    table = reader.read()
    for remark in reader.remarks:
        notice(remark)
    unseen = []
    for entry in form["columns"]:
        cells = table[entry["name"]]
        is_new = places_among(entry["categories"], cells) < 0 if "categories" in entry else cells.isna()
        if is_new.any() and not entry.get("flag"):
            unseen.append(f"{is_new.sum():,} in {entry['name']!r}")
    if unseen:
        notice(
            f"of the {len(table):,} rows of {layout.sheet.path}, some hold a value or a gap that training never saw, "
            f"or too rarely to learn: {', '.join(unseen)}."
        )
    return encoded(table, form["columns"]), table.index.to_numpy()


def _natural_order(column: Column) -> str:
    """Sorts x2 before x10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), fold(column.name))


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


def _in_words(layout: Layout, spelling: Spelling) -> str:
    facts = [layout.sheet.form, *(f"{what} {how}" for what, how in spelling.items() if how)]
    if layout.header_line is not None:
        facts.append(f"header in line {layout.header_line}" if layout.header_line else "no header")
    return ", ".join(facts)
