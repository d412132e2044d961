"""One small table, and ways to write and read it."""

import re
import shlex

import pytest
from runs import data_options

from pcngd.data.prepare import prepare
from pcngd.errors import BadInput
from pcngd.runner.command_line import read_command_line

ADVICE = re.compile(r"(?:--[a-z-]+[ =](?:'[^']*'|[^\s;']*[^\s;,.']) ?)+")  # the options in a message
HEADER = ["amount", "city", "day", "size", "label"]
CITIES, LABELS = ["Zürich", "New York", "Rome"], ["échec", "ok", "ok", "ok"]
ROWS = [
    [str(row * 7919 % 4000 - 500.25), CITIES[row % 3], f"2024-03-{row % 28 + 1:02}", str(row % 7), LABELS[row % 4]]
    for row in range(40)
]


def text(rows=ROWS, header=HEADER, separator=",", cell=lambda value: value):
    return "".join(separator.join(map(cell, row)) + "\n" for row in [header, *rows] if row)


def changed(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][HEADER.index(column)] = value
    return text(rows)


def rewritten(column, form, rows=ROWS):
    """With every cell of a column in another form."""
    place = HEADER.index(column)
    return text([[*row[:place], f'"{form(row[place])}"', *row[place + 1 :]] for row in rows])


def saved(folder, content):
    """A file's content, or those of a folder's files by name."""
    for name, one in (content if isinstance(content, dict) else {"table.csv": content}).items():
        (folder / name).write_bytes(one if isinstance(one, bytes) else one.encode())
    return folder if isinstance(content, dict) else folder / "table.csv"


def read(folder, content, **options):
    return prepare(data_options({"Dataset": "Table", "DataFolder": saved(folder, content), **options}))


def run(place, options="", dataset="Table"):
    """The data of a command with these options, as a shell would pass them."""
    words = ["1", "Results", dataset, "Linear", str(place), "0.1", "8", "0", "0", *shlex.split(options)]
    return prepare(data_options(read_command_line(words, {})))


def refusal(place, options="", dataset="Table"):
    with pytest.raises(BadInput) as refused:
        run(place, options, dataset)
    return str(refused.value)


def follow(place, message, options="", dataset="Table"):
    """With the first options that the message advises."""
    return run(place, f"{options} {ADVICE.search(message)[0]}", dataset)
