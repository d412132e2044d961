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
    """Red at −1, white at 0, blue at 1. Columns are in the order of the rows."""
    strength = np.abs(matrix).clip(max=1)[..., None]
    colours = WHITE + strength * (np.where(matrix[..., None] < 0, RED, BLUE) - WHITE)
    cell = max(1, SIDE // len(names))
    side = cell * len(names)
    cells = Image.fromarray(colours.astype(np.uint8)).resize((side, side), Image.Resampling.NEAREST)
    if len(names) > MOST_LABELLED:
        return cells
    picture = Image.new("RGB", (MARGIN + side, side), "white")
    picture.paste(_labels(tuple(names), cell))
    picture.paste(cells, (MARGIN, 0))
    return picture


@cache
def _labels(names: tuple[str, ...], cell: int) -> Image.Image:
    strip = Image.new("RGB", (MARGIN, cell * len(names)), "white")
    pen = ImageDraw.Draw(strip)
    for index, name in enumerate(names):
        pen.text((MARGIN - 3, (index + 0.5) * cell), " ".join(name.split())[:13], fill="black", anchor="rm")
    return strip
