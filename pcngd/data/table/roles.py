"""Which column is the label, and which are inputs."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from pcngd.data.file_names import SPLIT_NAMES, SPLITS, words_in
from pcngd.data.options import DataOptions
from pcngd.data.table.amounts import value_of
from pcngd.data.table.cells import category_of, each, fold
from pcngd.data.table.columns import Column
from pcngd.data.table.kinds import TEXT
from pcngd.data.table.layout import Layout
from pcngd.data.wording import listing, some_of
from pcngd.errors import BadInput

LABEL_NAMES = ("label", "target", "class")
SPLIT_WORDS = {"split", "set", "subset", "dataset", "partition", "fold", "usage"}
FEW_CLASSES = 20
MOST_CANDIDATES = 8


class Roles:
    """The label, the inputs and the clients' column, as the options choose them."""

    def __init__(self, layout: Layout, options: DataOptions, not_label: str | None = None) -> None:
        self.names = layout.names
        self.path = layout.sheet.path
        if len(self.names) < 2:
            raise BadInput(
                f"{self.path} has a single column; a table needs inputs and a label, "
                "separated by commas, semicolons, tabs, bars or spaces."
            )
        self.classes = options.classes
        self.dropped = layout.listed(options.drop_columns)
        self.kept = layout.listed(options.keep_columns)
        self.texts = layout.listed(options.text_columns)
        owners = layout.listed(options.client_column)[:1]
        named = layout.named(options.label) if options.label else layout.sheet.label
        named = named or self._named_as_label(layout, [*self.dropped, *owners])
        label = named or next(name for name in reversed(self.names) if name != not_label)
        # Options about the label show that the user knows which it is.
        self.is_label_sure = bool(named or self.classes or label in self.texts)
        self.has_header = layout.header_line != 0
        for option, names in (("--drop-columns", self.dropped), ("--partition", owners)):
            if label in names:
                raise BadInput(f"{option} names {label!r}, which is the label; name the label's column with --label.")
        if both := [name for name in self.kept if name in self.dropped]:
            raise BadInput(f"both --keep-columns and --drop-columns name {some_of(both)}; take it out of one.")
        self.label = Column(label, TEXT)
        self.owners = [Column(name, TEXT) for name in owners]
        others = [name for name in self.names if name not in {label, *owners, *self.dropped}]
        self.splitters = [
            Column(name, TEXT) for name in others if name not in self.kept and _names_splits(layout, name)
        ]
        texts = {*self.texts, *layout.sheet.nominal}
        others = [name for name in others if Column(name, TEXT) not in self.splitters]
        self.inputs = [Column(name, TEXT if name in texts else None) for name in others]

    def _named_as_label(self, layout: Layout, taken: list[str]) -> str | None:
        names = [name for name in self.names if name not in taken]
        found = [name for name in names if fold(name) in LABEL_NAMES]
        if len(found) > 1 and self.names[-1] not in found:
            raise BadInput(
                f"{self.path} has the columns {some_of(found)}; name the label with {self.labelling(found)}."
            )
        if found:
            return found[-1]
        for name in (name for name in names if fold(name) == "y"):
            may_be_coordinate = "x" in map(fold, names) and name != self.names[-1]
            if not may_be_coordinate or are_few_classes(layout.first_cells(name)):
                return name
        return None

    def columns(self) -> list[Column]:
        return [*self.inputs, self.label, *self.owners, *self.splitters]

    def splits_of(self, rows: pd.DataFrame) -> np.ndarray:
        """The number among SPLITS of each row of a file that is no split by its name."""
        if not self.splitters:
            return np.zeros(len(rows), int)
        cells = rows[self.splitters[0].name]
        numbers = {word: SPLITS.index(split) for word, split in SPLIT_NAMES.items()}
        splits = each(cells, lambda cell: numbers.get(fold(cell), -1), int)
        if splits.min() < 0:
            raise BadInput(
                f"{self.path}, column {cells.name!r}: {cells.iloc[splits.argmin()]!r} is none of train, val and test; "
                f"correct the cell, or leave the column out with {self.dropping([cells.name])}."
            )
        return splits

    def as_text(self, names: list[str]) -> str:
        return self._option("--text-columns", self.texts + names)

    def dropping(self, names: list[str]) -> str:
        return self._option("--drop-columns", self.dropped + names)

    def keeping(self, names: list[str]) -> str:
        return f"To use it all the same, give {self._option('--keep-columns', self.kept + names)}"

    def labelling(self, names: Sequence[str]) -> str:
        return " or ".join(self._option("--label", [name]) for name in names[:MOST_CANDIDATES])

    def way_out(self, names: list[str]) -> str:
        return f"; or read it as text with {self.as_text(names)}, or leave it out with {self.dropping(names)}"

    def _option(self, option: str, names: list[str]) -> str:
        return listing(option, [[name] for name in dict.fromkeys(names)], self.names, 1)


def _names_splits(layout: Layout, name: str) -> bool:
    return bool(SPLIT_WORDS & set(words_in(name))) and set(map(fold, layout.first_cells(name))) <= set(SPLIT_NAMES)


def are_few_classes(cells: Iterable[str]) -> bool:
    values = {value_of(category_of(cell)) for cell in set(cells)}
    return len(values) <= FEW_CLASSES and all(isinstance(value, str) or value.is_integer() for value in values)
