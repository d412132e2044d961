"""Tables whose cells have a separator between them: CSV, TSV and their kin."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded, Examples, Source
from pcngd.data.table.cells import DATE, NUMBER, TEXT, fold, tidy
from pcngd.data.table.columns import Column, ColumnReader
from pcngd.data.table.features import Values, encoded, fit_plan
from pcngd.data.table.labels import classes_of
from pcngd.data.table.layout import SEPARATORS, Layout, find_layout
from pcngd.data.table.text_file import TextFile
from pcngd.data.wording import class_sizes, some_of
from pcngd.errors import BadInput, choose, say


def read(files: dict[str, TextFile], options: DataOptions) -> Source:
    first = find_layout(files["train"], options.header_line)
    label, columns, as_written = _chosen_columns(first, options)
    owner = _client_column(first, label, options)
    columns = [column for column in columns if owner is None or column.name != owner.name]
    wanted = [*columns, label, *([owner] if owner else [])]
    width = None if first.header_line else len(first.names)
    lines: dict[str, np.ndarray] = {}
    mark: str | None = None
    for split, file in files.items():
        layout = first if split == "train" else _layout_like(file, wanted, width)
        likely = mark if layout.separator == first.separator else None
        reader = ColumnReader(layout, wanted, options.decimal, likely)
        lines[split] = reader.read()
        mark = reader.mark if split == "train" else mark
        say(f"Read {file.path}: {len(lines[split]):,} rows; {_form(layout, reader.mark)}.")

    def where(row: int, column: Column = label) -> str:
        split = np.repeat(list(lines), [len(numbers) for numbers in lines.values()])[row]
        return f"{files[split].path}, line {np.concatenate(list(lines.values()))[row]}, column {column.name!r}"

    names, labels = classes_of(list(label.codes), label.take_values(), as_written, where)
    values = Values(columns, len(labels))
    _describe(values, label.name, names, labels)

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        plan = fit_plan(values, train)
        form = {"format": "csv", "separator": first.separator, "decimal": mark, "label": label.name}
        return encoded(values, plan), {"table": {**form, "width_without_header": width, "columns": plan}}

    sizes = {split: len(numbers) for split, numbers in lines.items()}
    clients, owners = _clients_in(owner, where) if owner else ([], None)
    examples = Examples.of(np.empty((len(labels), 0)), labels, owners)
    return replace(Source.of_parts(names, examples, sizes, fit), group_names=clients)


def _client_column(layout: Layout, label: Column, options: DataOptions) -> Column | None:
    """That of `--partition column:NAME`. It is no input."""
    if not options.client_column:
        return None
    name = _named(options.client_column, layout.names)
    if name == label.name:
        raise BadInput(f"--partition names {name!r}, which is the label; name the label's own column with --label.")
    return Column(name, TEXT)


def _clients_in(column: Column, where: Callable[[int, Column], str]) -> tuple[list[str], np.ndarray]:
    used, first_rows, rows = np.unique(column.take_values(), return_index=True, return_inverse=True)
    texts = list(column.codes)
    written = [tidy(texts[code]) for code in used]
    if "" in written:
        raise BadInput(f"{where(int(first_rows[written.index('')]), column)}: the client is empty; fill it in.")
    names, numbers = np.unique(written, return_inverse=True)
    return names.tolist(), numbers[rows]


def read_new(file: TextFile, table: dict[str, Any]) -> tuple[Encoded, np.ndarray]:
    """New rows, encoded as the run's were, and their line numbers. The label and unknown columns are ignored."""
    columns = [Column(entry["name"], entry["kind"]) for entry in table["columns"]]
    layout = _layout_like(file, columns, table["width_without_header"], optional=table["label"])
    likely = table["decimal"] if layout.separator == table["separator"] else None
    lines = ColumnReader(layout, columns, None, likely).read()
    return encoded(Values(columns, len(lines)), table["columns"]), lines


def _layout_like(file: TextFile, columns: list[Column], width: int | None, optional: str | None = None) -> Layout:
    """`width` is that of a training table without a header, whose columns go by position."""
    if width is None:
        return find_layout(file, None, [column.name for column in columns])
    positions = [str(place) for place in range(1, width + 1)]
    layout = find_layout(file, 0, positions)
    for names in (positions, [name for name in positions if name != optional]):
        if len(names) == len(layout.names):
            return replace(layout, names=names)
    raise BadInput(f"{file.path} has {len(layout.names)} columns, and the training table {width}; give it the same.")


def _chosen_columns(layout: Layout, options: DataOptions) -> tuple[Column, list[Column], bool]:
    """The label, the inputs, and whether labels count as they are written."""
    names = layout.names
    if len(names) < 2:
        raise BadInput(
            f"{layout.file.path} has a single column; a table needs inputs and a label, "
            "separated by commas, semicolons, tabs, bars or spaces."
        )
    dropped, texts = (_listed(wanted, names) for wanted in (options.drop_columns, options.text_columns))
    kept = [name for name in names if name not in dropped]
    label = _named(options.label, names) if options.label else names[-1]
    if label in dropped:
        raise BadInput(f"--drop-columns names {label!r}, which is the label; keep it, or name another with --label.")
    columns = [Column(name, TEXT if name in texts else None) for name in kept if name != label]
    return Column(label, TEXT), columns, label in texts


def _listed(wanted: str | None, names: list[str]) -> set[str]:
    words = [] if wanted is None else [wanted] if tidy(wanted) in names else wanted.split(",")
    return {_named(word, names) for word in words}


def _named(word: str, names: list[str]) -> str:
    """A name wins over a position."""
    word = tidy(word)
    if word not in names and word.isdecimal() and len(word) < 9 and 1 <= int(word) <= len(names):
        return names[int(word) - 1]
    return (
        word if word in names else {fold(name): name for name in names}.get(fold(word)) or choose(word, names, "column")
    )


def _form(layout: Layout, mark: str | None) -> str:
    header = f"header in line {layout.header_line}" if layout.header_line else "no header"
    decimal = [f"decimal {mark}"] if mark else []
    return ", ".join([layout.file.encoding, f"separated by {SEPARATORS[layout.separator]}", *decimal, header])


def _describe(values: Values, label: str, names: list[str], labels: np.ndarray) -> None:
    say(f"  label {label!r}: {class_sizes(names, labels)}")
    for kind, title in ((NUMBER, "numbers"), (DATE, "dates"), (TEXT, "text")):
        found = [name for name in values.kinds if values.kinds[name] == kind]
        if found:
            say(f"  {title}: {some_of(found, 12)}")
    gaps = Counter(dict(zip(values.places, np.isnan(values.numbers).sum(0).tolist(), strict=True)))
    if gaps.total():
        say(f"  gaps: {gaps.total():,}, in {some_of(list(+gaps), 12)}")
