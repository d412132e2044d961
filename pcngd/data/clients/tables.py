"""Clients' own tables, and one encoding for them all, fitted from each client's sums and counts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.clients.holders import Holders, Moments
from pcngd.data.clients.holding import Holding
from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Fit
from pcngd.data.table.cells import TEXT, category_of
from pcngd.data.table.columns import READINGS, Column, ColumnReader
from pcngd.data.table.features import MOST_CATEGORIES, Plan, encoded
from pcngd.data.table.formats import sheets_in
from pcngd.data.table.layout import first_layout
from pcngd.data.table.libsvm import is_libsvm
from pcngd.data.table.rows import Roles
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice, say


@dataclass(frozen=True)
class Described:
    path: Path
    roles: Roles
    form: dict[str, Any]  # how the file is written, as `predict` needs it


def from_tables(paths: Mapping[str, Path], options: DataOptions) -> Holding:
    """`paths` go by split."""
    frames, described = {}, []
    for split, path in paths.items():
        sheet = sheets_in(path, options, options.header_line)[0]
        if options.header_line is None and is_libsvm(sheet):
            raise BadInput(f"{path} is a LIBSVM file, which ClientFolder does not read; save it as .npz or CSV.")
        layout = first_layout(sheet, options.header_line)
        roles, spelling = Roles(layout, options), {what: getattr(options, what) for what in READINGS}
        frames[split] = ColumnReader(layout, [*roles.inputs, roles.label], spelling, dict(spelling)).read(roles.way_out)
        width = len(layout.names) if layout.header_line == 0 else None
        form = {"format": "csv", "separator": sheet.separator, "label": roles.label.name, "width_without_header": width}
        described.append(Described(path, roles, form | spelling))
    labels = {
        split: frame.pop(one.form["label"]).to_numpy(str)
        for (split, frame), one in zip(frames.items(), described, strict=True)
    }
    return Holding(frames, labels, "a table", details=described)


def common_columns(files: Sequence[Described]) -> list[Column]:
    """Each file has judged its own columns, and one that has only gaps in a column leaves that to the others."""
    first, known = files[0], dict[str, tuple[Column, Path]]()
    names = {column.name for column in first.roles.inputs}
    for file in files:
        if file.form["label"] != first.form["label"]:
            ends = " and ".join(f"{one.path} with {one.form['label']!r}" for one in (first, file))
            raise BadInput(f"the tables end with different columns, {ends}; name the label's column with --label.")
        if odd := sorted(names ^ {column.name for column in file.roles.inputs}):
            raise BadInput(f"only one of {first.path} and {file.path} has {some_of(odd)}; give all the same columns.")
        for column in (column for column in file.roles.inputs if column.kind):
            other, path = known.setdefault(column.name, (column, file.path))
            if other != column:
                kinds = [f"{one.kind} in {one.unit}" if one.unit else one.kind for one in (other, column)]
                raise BadInput(
                    f"the column {column.name!r} is of the kind {kinds[0]} in {path}, and {kinds[1]} in {file.path}; "
                    f"write it alike{file.roles.way_out([column.name])}."
                )
    return [known[name][0] if name in known else Column(name, TEXT) for name in sorted(names)]


def fitting(table: pd.DataFrame, owners: np.ndarray, files: Sequence[Described], holders: Holders) -> Fit:
    """`table` has this process's rows, and `owners` their clients."""
    columns = common_columns(files)
    texts, numeric = ([one for one in columns if (one.kind == TEXT) == is_text] for is_text in (True, False))
    say(f"  label {files[0].form['label']!r}")
    for title, some in (("numbers and dates", numeric), ("text", texts)):
        if some:
            say(f"  {title}: {some_of([column.name for column in some], 12)}")

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        here = train[train < len(table)]
        by_client = dict(iter(table.iloc[here].groupby(owners[here])))

        def sums_of(client: int) -> tuple[Moments, list[Counter[str]]]:
            rows = by_client.get(client, table.iloc[:0])
            numbers = rows[[column.name for column in numeric]].to_numpy(float, copy=True)
            return Moments.of(np.ascontiguousarray(numbers)), [_repeated(rows[column.name]) for column in texts]

        moments, counts = zip(*holders.from_each(sums_of), strict=True)
        plan = _plan_for_numbers(numeric, sum(moments, Moments()), len(train))
        plan += _plan_for_text(texts, [sum(column, Counter()) for column in zip(*counts, strict=True)])
        if empty := sorted({column.name for column in columns} - {entry["name"] for entry in plan}):
            notice(f"left out, as no client's training rows hold a number or repeated text there: {some_of(empty)}.")
        if not plan:
            raise BadInput("no column is left to learn from; the tables need numbers or categories besides the label.")
        return encoded(table, plan), {"table": files[0].form | {"columns": plan}}

    return fit


def _repeated(cells: pd.Series) -> Counter[str]:
    """A value that a client holds only once, such as a name, is not told to the others."""
    counts = Counter[str]()
    for cell, count in cells.value_counts(dropna=False).items():
        counts[category_of(cell)] += count
    return Counter({category: count for category, count in counts.items() if count > 1})


def _plan_for_numbers(columns: list[Column], total: Moments, rows: int) -> Plan:
    """A gap gets the mean, since no sum gives the median."""
    facts = zip(columns, total.count.tolist(), total.mean.tolist(), total.deviation(rows).tolist(), strict=True)
    return [
        vars(column) | {"fill": mean, "mean": mean, "std": deviation, "flag": count < rows}
        for column, count, mean, deviation in facts
        if count
    ]


def _plan_for_text(columns: list[Column], totals: list[Counter[str]]) -> Plan:
    plan = []
    for column, counts in zip(columns, totals, strict=True):
        if len(counts) > MOST_CATEGORIES:
            notice(f"of {len(counts):,} categories in {column.name!r}, the {MOST_CATEGORIES} commonest are told apart.")
        commonest = sorted(counts, key=lambda category: (-counts[category], category))[:MOST_CATEGORIES]
        plan += [vars(column) | {"categories": sorted(commonest)}] if counts else []
    return plan
