"""The frame of every figure. It is laid out by arithmetic, since a layout engine draws a figure twice."""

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
INK, GREY = "#1c2430", "#667085"
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a class may be called $5 to $10
    "text.color": INK,
    "axes.edgecolor": "#98a2b3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.titlepad": 5,
    "grid.color": "#eaecf0",
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.6,
    "savefig.dpi": 150,
    "pdf.fonttype": 42,  # many publishers refuse the default, Type 3
}
# In inches. A character's width is a generous mean.
CHARACTER, LINE, EDGE, GAP, BELOW_PANEL, LEGEND_HANDLE = 0.073, 0.16, 0.15, 0.5, 0.47, 0.6
NARROWEST, WIDEST = 6.5, 12.5
LONGEST_CLASS_NAME, MOST_NAMED_CLASSES = 20, 20


@contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]):
        yield


def panel_size(count: int) -> tuple[float, float]:
    return (5.2, 2.7) if count == 1 else (3.5, 2.4) if count == 2 else (2.6, 1.9) if count <= 8 else (1.9, 1.45)


def canvas(
    heading: str,
    titles: Sequence[str],
    labels: tuple[str | Sequence[str], str],
    note: str,
    legend: Sequence[tuple[str, Look]] = (),
    size: tuple[float, float] | None = None,
    left: float = 0.7,
    gap: float = GAP,
    below: float = BELOW_PANEL,
) -> tuple[Figure, list[Axes]]:
    """A panel for each title. The x label is one for all, or one for each."""
    panel_width, panel_height = size or panel_size(len(titles))
    rows = math.ceil(len(titles) / max(1, int((WIDEST - left + gap) / (panel_width + gap))))
    columns = math.ceil(len(titles) / rows)
    width = max(NARROWEST, left + columns * (panel_width + gap) - gap + 2 * EDGE)
    heading, note = wrapped(heading, (width - 2 * EDGE) / 1.25), wrapped(note, (width - 2 * EDGE) * 1.22)
    titles = ["\n".join(wrapped(line, panel_width + gap / 2) for line in title.split("\n")) for title in titles]
    entries = [wrapped(label, width - 1) for label, _ in legend]
    across = max(1, int(width / (LEGEND_HANDLE + max(map(text_width, entries), default=0) * 0.95)))
    legend_height = math.ceil(len(entries) / across) * (max(map(_height, entries), default=0) + 0.02)
    top = EDGE + _height(heading) * 1.25 + 0.08
    cell = max(map(_height, titles)) + 0.12 + panel_height + below
    height = top + legend_height + rows * cell + _height(note) + EDGE / 2

    figure = Figure((width, height))
    # Not bold: embedding a second font in the PDF would add a fifth to the time.
    figure.text(EDGE / width, 1 - EDGE / height, heading, va="top", size=11)
    figure.text(EDGE / width, EDGE / 2 / height, note, va="bottom", size=7.5, color=GREY)
    if legend:
        figure.legend(
            [Line2D([], [], **look) for _, look in legend],
            entries,
            loc="upper left",
            bbox_to_anchor=(EDGE / width, 1 - top / height),
            ncols=across,
            fontsize=8.5,
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            handlelength=2.6,
            labelspacing=0.4,
            columnspacing=1.5,
        )
    panels = []
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        x, y = left + column * (panel_width + gap), height - top - legend_height - (row + 1) * cell + below
        axes = figure.add_axes((x / width, y / height, panel_width / width, panel_height / height))
        axes.set_title(title)
        if index + columns >= len(titles) or not isinstance(labels[0], str):
            axes.set_xlabel(labels[0] if isinstance(labels[0], str) else labels[0][index])
        axes.set_ylabel("" if column else wrapped(labels[1], panel_height + below))
        axes.xaxis.set_label_coords(0.5, -(below - BELOW_PANEL + 0.22) / panel_height)
        axes.yaxis.set_label_coords(-(left - EDGE - 0.08) / panel_width, 0.5)
        panels.append(axes)
    return figure, panels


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


def _height(text: str) -> float:
    return LINE * len(text.splitlines())


@cache
def _has_glyph(character: str) -> bool:
    return character.isprintable() and get_font(findfont("DejaVu Sans")).get_char_index(ord(character)) != 0
