"""Turns a measurement into named curves and pictures, the same for every dashboard."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pcngd.store.dynamics import rarest
from pcngd.store.measures import SERIES, Row, entry_names

PICTURED = ("valid/confusion", "test/confusion", "grad/cosine", "features/cosine")
MOST_LABELLED, SIDE, MARGIN = 24, 240, 72
MOST_CURVES = 1000  # of one list
SHADES, GREYS = 100, 32  # in the palette: of red and of blue, and for text
WHITE, BLUE, RED = np.array([[255, 255, 255], [8, 81, 156], [203, 24, 29]])


@dataclass
class Panels:
    step: int
    overview: dict[str, float] = field(default_factory=dict)  # the few that matter most
    curves: dict[str, float] = field(default_factory=dict)
    lists: dict[str, dict[str, float]] = field(default_factory=dict)  # a curve for each class, client or domain
    pictures: dict[str, Image.Image] = field(default_factory=dict)
    histogram: tuple[np.ndarray, np.ndarray] | None = None  # of the weights: counts and edges


def panels(row: Row, config: dict[str, Any]) -> Panels:
    shown = Panels(row["step"], _overview(row, config))
    for key, value in row.items():
        if value in (None, []) or key in ("step", "weights/histogram_limit", *SERIES):
            continue
        if not isinstance(value, list):
            shown.curves[key] = value
        elif key in PICTURED:
            matrix = np.nan_to_num(np.array(value, dtype=float))
            if key.endswith("confusion"):
                matrix /= matrix.sum(1, keepdims=True).clip(min=1)
            else:
                shown.curves[f"{key}_first_to_last"] = matrix[0, -1]
            shown.pictures[key] = heat_map(matrix, config["classes"])
        elif len(value) <= (MOST_LABELLED if key.startswith("clients/") else MOST_CURVES):
            entries = zip(entry_names(key, len(value), config), value, strict=True)
            shown.lists[key] = {name: entry for name, entry in entries if isinstance(entry, int | float)}
    if row.get("weights/histogram_limit"):
        counts, limit = row["weights/histogram"], row["weights/histogram_limit"]
        shown.histogram = np.array(counts), np.linspace(-limit, limit, len(counts) + 1)
    return shown


def _overview(row: Row, config: dict[str, Any]) -> dict[str, float]:
    rare = rarest(config["class_counts"])
    chosen = {
        "1_valid_macro_recall": row["valid/macro_recall"],
        "2_test_macro_recall": row["test/macro_recall"],
        "3_test_recall_of_the_rarest_class": row["test/recall"][rare],
        "4_train_loss_of_the_rarest_class": row["train/loss"][rare],
    }
    return {name: value for name, value in chosen.items() if value is not None}


def heat_map(matrix: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Red at −1, white at 0, blue at 1. Columns are in the order of the rows.

    It has a palette, since such a picture is saved several times as fast as one in RGB.
    """
    colours = np.rint(SHADES * (1 + matrix.clip(-1, 1))).astype(np.uint8)
    cell = max(1, SIDE // len(names))
    pixels = colours.repeat(cell, axis=0).repeat(cell, axis=1)
    if len(names) <= MOST_LABELLED:
        pixels = np.hstack([_labels(tuple(names), cell), pixels])
    picture = Image.fromarray(pixels)
    picture.putpalette(_palette())
    return picture


@cache
def _palette() -> bytes:
    """From red through white to blue, and then the labels' greys from black to white."""
    to_white = np.linspace(RED, WHITE, SHADES, endpoint=False)
    to_blue = np.linspace(WHITE, BLUE, SHADES + 1)
    greys = np.linspace(0 * WHITE, WHITE, GREYS)
    return np.vstack([to_white, to_blue, greys]).round().astype(np.uint8).tobytes()


@cache
def _labels(names: tuple[str, ...], cell: int) -> np.ndarray:
    strip = Image.new("L", (MARGIN, cell * len(names)), "white")
    pen = ImageDraw.Draw(strip)
    for index, name in enumerate(names):
        pen.text((MARGIN - 3, (index + 0.5) * cell), " ".join(name.split())[:13], fill="black", anchor="rm")
    return np.asarray(strip) // (256 // GREYS) + (2 * SHADES + 1)
