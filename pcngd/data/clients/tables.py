"""Clients' own tables. They get a table's checks, and one encoding for all, from each client's sums and counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.clients.holders import Holders, Moments
from pcngd.data.clients.holding import Holding, split_numbers
from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Fit
from pcngd.data.table.columns import READINGS, Column, ColumnReader, Parts, describe
from pcngd.data.table.features import Entry, encoded, fit_plan
from pcngd.data.table.formats import sheets_in
from pcngd.data.table.kinds import TEXT
from pcngd.data.table.last_column import check_last_column
from pcngd.data.table.layout import first_layout
from pcngd.data.table.libsvm import is_libsvm
from pcngd.data.table.roles import Roles
from pcngd.data.table.screening import Screening
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, say


@dataclass(frozen=True)
class Described:
    roles: Roles
    form: dict[str, Any]  # how the file is written, as `predict` needs it


def from_tables(paths: Mapping[str, Path], options: DataOptions) -> Holding:
    """`paths` go by split."""
    frames = {}
    described = []
    remarks = []
    for split, path in paths.items():
        sheet = sheets_in(path, options, options.header_line)[0]
        if options.header_line is None and is_libsvm(sheet):
            raise BadInput(f"{path} is a LIBSVM file, which ClientFolder does not read; save it as .npz or CSV.")
        layout = first_layout(sheet, options.header_line)
        roles = Roles(layout, options)
        spelling = {what: getattr(options, what) for what in READINGS}
        reader = ColumnReader(layout, roles.columns(), spelling, dict(spelling))
        frames[split] = reader.read(roles.way_out)
        remarks += reader.remarks
        described.append(Described(roles, layout.form(roles.label.name) | spelling))
    rows = pd.concat(frames.values())
    splits = split_numbers(frames) if len(frames) > 1 else roles.splits_of(rows)
    return Holding(rows, rows[roles.label.name].to_numpy(str), splits, None, "a table", remarks, described)


class Tables:
    """All clients' tables, of which this process holds some."""

    def __init__(self, frames: Mapping[int, pd.DataFrame], told: Sequence[Holding], holders: Holders) -> None:
        files = [file for holding in told for file in holding.details]
        self.form = files[0].form
        self.roles = files[0].roles
        self.roles.inputs = _common_columns([file.roles for file in files])
        self.holders = holders
        texts = [column.name for column in self.roles.inputs if column.kind == TEXT]
        # Where a file has only gaps in a text column, they were read as numbers.
        self.frames = {
            client: rows.astype(dict.fromkeys(texts, object)).fillna(dict.fromkeys(texts, ""))
            for client, rows in frames.items()
        }
        self.training = self._parts({client: rows[told[client].splits == 0] for client, rows in self.frames.items()})
        check_last_column(self.roles, self.training)

    def _parts(self, frames: Mapping[int, pd.DataFrame]) -> Parts:
        def ask(question: Callable[[pd.DataFrame], Any]) -> list[Any]:
            return self.holders.from_each(lambda client: question(frames[client]))

        return ask

    def screened(self, names: list[str], numbers: Mapping[str, int]) -> Screening:
        say(f"  label {self.roles.label.name!r}")
        describe(self.roles.inputs, self._parts(self.frames))
        return Screening(self.training, self.roles, names, numbers)

    def digests(self, screening: Screening) -> np.ndarray | None:
        found = self._parts(self.frames)(screening.digests)
        return None if found[0] is None else np.concatenate(found)

    def fitting(self, screening: Screening, owners: np.ndarray) -> Fit:
        """`owners` are the clients of this process's rows."""
        table = pd.concat(self.frames.values())
        numeric = [column.name for column in screening.columns if column.kind != TEXT]
        columns = sorted(screening.columns, key=lambda column: column.kind == TEXT)

        def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
            here = train[train < len(table)]
            frames = dict.fromkeys(self.frames, table.iloc[:0]) | dict(iter(table.iloc[here].groupby(owners[here])))
            training = self._parts(frames)
            total = sum(training(lambda rows: Moments.of(np.ascontiguousarray(rows[numeric], float))), Moments())
            entries = dict(zip(numeric, _with_mean(total, len(train)), strict=True))
            plan = fit_plan(columns, training, entries.__getitem__)
            return encoded(table, plan), {"table": self.form | {"columns": plan}}

        return fit


def _common_columns(files: Sequence[Roles]) -> list[Column]:
    """Each file has judged its own columns, and one that has only gaps in a column leaves that to the others."""
    first = files[0]
    known: dict[str, tuple[Column, Path]] = {}
    names = {column.name for column in first.inputs}
    for file in files:
        if file.label != first.label:
            labels = " and ".join(f"{roles.label.name!r} in {roles.path}" for roles in (first, file))
            raise BadInput(f"the label would be the column {labels}; name the label's column with --label.")
        if odd := sorted(names ^ {column.name for column in file.inputs}):
            raise BadInput(f"only one of {first.path} and {file.path} has {some_of(odd)}; give all the same columns.")
        for column in (column for column in file.inputs if column.kind):
            other, path = known.setdefault(column.name, (column, file.path))
            if other != column:
                kinds = [f"{found.kind} in {found.unit}".removesuffix(" in ") for found in (other, column)]
                raise BadInput(
                    f"the column {column.name!r} is of the kind {kinds[0]} in {path}, and {kinds[1]} in {file.path}; "
                    f"write it alike{file.way_out([column.name])}."
                )
    return [known[name][0] if name in known else Column(name) for name in sorted(names)]


def _with_mean(total: Moments, rows: int) -> list[Entry]:
    """A gap gets the mean, since no sum gives the median."""
    facts = zip(total.count.tolist(), total.mean.tolist(), total.deviation(rows).tolist(), strict=True)
    return [
        {"fill": mean, "mean": mean, "std": deviation, "flag": count < rows} if count else {}
        for count, mean, deviation in facts
    ]
