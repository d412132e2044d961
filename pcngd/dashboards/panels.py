"""Turns a measurement into named curves and pictures, the same for every dashboard."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pcngd.runs.files import Row

PICTURED = ("valid/confusion", "test/confusion", "grad/cosine", "features/cosine")
MOST_LABELLED, SIDE, MARGIN = 24, 240, 72
WHITE, BLUE, RED = np.array([[255, 255, 255], [8, 81, 156], [203, 24, 29]])


@dataclass
class Panels:
    step: int
    curves: dict[str, float] = field(default_factory=dict)
    pictures: dict[str, Image.Image] = field(default_factory=dict)


def labels_of(key: str, config: dict[str, Any]) -> Sequence[str] | None:
    """What the entries of a list stand for. None where they are too many to show one by one."""
    if key.startswith("clients/"):
        return config["client_names"] if len(config["client_names"]) <= MOST_LABELLED else None
    if key.startswith("domains/") or key.endswith("/domain_accuracy"):
        return list(config["test_domain_names" if key.startswith("test/") else "train_domain_names"])
    return list(config.get("group_names", config["classes"]) if key.startswith("rule/") else config["classes"])


def panels(row: Row, config: dict[str, Any]) -> Panels:
    shown = Panels(row["step"])
    for key, value in row.items():
        names = labels_of(key, config) if isinstance(value, list) else ()
        if value is None or names is None or key == "step":
            continue
        if not isinstance(value, list):
            shown.curves[key] = value
        elif not isinstance(value[0], list):
            # Dashboards make a section of what stands before the slash.
            section = key.replace("/", "_")
            shown.curves |= {f"{section}/{name}": v for name, v in zip(names, value, strict=True) if v is not None}
        elif key in PICTURED:
            matrix = np.nan_to_num(np.array(value, dtype=float))
            if key.endswith("confusion"):
                matrix /= matrix.sum(1, keepdims=True).clip(min=1)
            else:
                shown.curves[f"{key}_first_to_last"] = matrix[0, -1]
            shown.pictures[key] = heat_map(matrix, names)
    return shown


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


def searchable(config: dict[str, Any]) -> dict[str, Any]:
    """The settings as single values that a dashboard can filter by."""
    flat = {key: value for key, value in config.items() if isinstance(value, bool | int | float | str)}
    flat.pop("data_path", None)  # it tells of the user's machine, and W&B may be online
    return flat | {"num_classes": len(config["classes"])}
