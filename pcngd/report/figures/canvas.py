"""The frame of every figure: at print size, with no title or caption inside. Matplotlib lays it out."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D

Look = dict[str, Any]  # keywords of a line
INK = "#1c2430"
GREY = "#667085"
STYLE: Any = {
    "font.size": 8,
    "text.parse_math": False,  # a class may be called $5 to $10
    "text.color": INK,
    "axes.edgecolor": "#98a2b3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 8,
    "axes.titley": 1.0,
    "axes.titlepad": 4,
    "grid.color": "#eaecf0",
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "legend.columnspacing": 1.2,
    "legend.borderpad": 0,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # many publishers refuse the default, Type 3
}
# In inches. A character's width is a generous mean.
COLUMN = 3.25
PAGE = 6.75
CHARACTER = 0.065
LINE = 0.16
LEGEND_HANDLE = 0.55

LONGEST_CLASS_NAME = 20
MOST_NAMED_CLASSES = 20


@contextmanager
def house_style(widest: float = PAGE) -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE, {"figure.figsize": (widest, widest * 0.6)}]):
        yield


def canvas(
    titles: Sequence[str],
    labels: tuple[str | Sequence[str], str],
    note: str = "",
    legend: Sequence[tuple[str, Look]] = (),
    panel: tuple[float, float] = (2.0, 2.1),
    sharey: bool = False,
) -> tuple[Figure, list[Axes]]:
    """A panel for each title, of at least the size `panel`. The x label is one for all, or one for each.

    One panel is as wide as a column if it fits, and several are as wide as a page. The note goes to the caption.
    """
    widest = matplotlib.rcParams["figure.figsize"][0]
    width = min(widest, COLUMN) if len(titles) == 1 and panel[0] <= COLUMN else widest
    rows = math.ceil(len(titles) / max(1, int(width / panel[0])))
    columns = math.ceil(len(titles) / rows)
    titles = [wrapped(title, width / columns - 0.2) for title in titles]
    entries = [wrapped(label, width - LEGEND_HANDLE) for label, _ in legend]
    lengths = [LEGEND_HANDLE + text_width(entry) for entry in entries]
    per_row = max(1, len(entries) if sum(lengths) <= width else int(width / max(lengths)))
    height = rows * (panel[1] + _height(titles)) + math.ceil(len(entries) / per_row) * _height(entries)

    figure = Figure((width, height), layout="constrained", label=note)
    grid = figure.subplots(rows, columns, sharey=sharey, squeeze=False).flatten().tolist()
    for unused in grid[len(titles) :]:
        unused.remove()
    for index, (axes, title) in enumerate(zip(grid, titles, strict=False)):
        axes.set_title(title)
        if index + columns >= len(titles) or not isinstance(labels[0], str):
            axes.set_xlabel(wrapped(labels[0] if isinstance(labels[0], str) else labels[0][index], width / columns))
        if index % columns == 0:
            axes.set_ylabel(wrapped(labels[1], panel[1] - 0.3))
    if legend:
        figure.legend(
            [Line2D([], [], **look) for _, look in legend], entries, loc="outside upper center", ncols=per_row
        )
    return figure, grid[: len(titles)]


def wrapped(text: str, inches: float) -> str:
    drawable = "".join(character if _has_glyph(character) else "?" * character.isprintable() for character in text)
    return textwrap.fill(drawable, int(inches / CHARACTER), break_on_hyphens=False)


def text_width(text: str) -> float:
    return CHARACTER * max(map(len, text.split("\n")))


def class_label(names: Sequence[str], number: int) -> str:
    """A name that the font cannot show gives way to the class's number, which the page explains."""
    name = names[number]
    if not (name.strip() and all(map(_has_glyph, name))):
        return f"#{number}"
    return name if len(name) <= LONGEST_CLASS_NAME else f"{name[: LONGEST_CLASS_NAME - 5]}…{name[-4:]}"


def name_ticks(names: Sequence[str]) -> dict[int, str]:
    """For an axis of classes: all their names, or where they are many, a few of their numbers."""
    if len(names) <= MOST_NAMED_CLASSES:
        return {number: class_label(names, number) for number in range(len(names))}
    return {number: f"#{number}" for number in range(0, len(names), 10 * math.ceil(len(names) / 50))}


def _height(texts: Sequence[str]) -> float:
    return LINE * max((len(text.splitlines()) for text in texts), default=0)


@cache
def _has_glyph(character: str) -> bool:
    return character.isprintable() and get_font(findfont("DejaVu Sans")).get_char_index(ord(character)) != 0
