"""A comparison as text, as JSON, and as the file that the report reads."""

import hashlib
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from pcngd.shift.comparison import Comparison
from pcngd.shift.estimate import SHIFTS, Reading, Shift
from pcngd.shift.options import DATA_OPTIONS, ShiftOptions

FORMAT = 1
FOLDER = "shifts"
LISTS = ("train_domains", "test_domains")
IDENTITY = ("Dataset", "data_name", *LISTS, "data_options", "features")  # the keys that tell saved files apart
LONGEST_STEM = 100
COLUMNS = (*SHIFTS, "detection limit")
NOTE = (
    "A correlation shift below the detection limit often reads 0; more examples lower the limit.\n"
    "The intervals leave out patterns that the classifiers miss, and take odds beyond 10,000 to 1 as no overlap."
)


def record(comparison: Comparison, options: ShiftOptions, seed: int, most: int) -> dict[str, Any]:
    values = options.data.values()
    changed = {
        name: values[name]
        for name, option in DATA_OPTIONS.items()
        if name not in LISTS and values[name] != option.default
    }
    shift = comparison.shift
    pairs = comparison.pairs or {}
    measured = [{"domains": pair, **_shift(of_pair)} for pair, of_pair in pairs.items() if of_pair]
    assert shift.noise_floor is not None
    return {
        "format": FORMAT,
        "Dataset": options.data.Dataset,
        "data_name": Path(options.data.DataFolder).absolute().name,
        "data_options": changed,
        "train_domains": comparison.train,
        "test_domains": comparison.test,
        "features": options.features,
        "seed": seed,
        "max_examples": most,
        **_shift(shift),
        "noise_floor": _reading(shift.noise_floor),
        "pairs": None if comparison.pairs is None else measured,
        "pairs_not_measured": [pair for pair, of_pair in pairs.items() if not of_pair],
        "spread": {"train": comparison.spread(comparison.train), "test": comparison.spread(comparison.test)},
    }


def stem(content: dict[str, Any]) -> str:
    """Readable, safe in any file system, and kept apart from other comparisons' by a digest."""
    digest = hashlib.sha256(json.dumps([content[key] for key in IDENTITY]).encode()).hexdigest()[:10]
    words = f"{content['Dataset']}_{','.join(content['train_domains'])}_vs_{','.join(content['test_domains'])}"
    return f"{re.sub(r'[^A-Za-z0-9.,_-]', '-', words)[:LONGEST_STEM]}~{digest}"


def as_text(comparison: Comparison) -> str:
    shift = comparison.shift
    assert shift.noise_floor is not None
    sides = []
    for names, count in zip((comparison.train, comparison.test), shift.examples, strict=True):
        sides.append(f"{', '.join(map(shown, names))} ({count:,} examples)")

    tables = [[["", *COLUMNS], _row("shift (95% interval)", shift), _row("noise floor", shift.noise_floor)]]
    if comparison.pairs and len(comparison.pairs) > 1:
        rows = [_row(f"{shown(a)} against {shown(b)}", of_pair) for (a, b), of_pair in comparison.pairs.items()]
        tables.append([["pair", *COLUMNS], *rows])
    rows = []
    for side, names in (("training", comparison.train), ("test", comparison.test)):
        if spread := comparison.spread(names):
            cells = ["mean {mean:.3f}, max {max:.3f}".format(**spread[kind]) for kind in SHIFTS]
            rows.append([f"{side} domains", *cells, ""])
    if rows:
        tables.append([["spread within", *SHIFTS, ""], *rows])

    all_rows = [row for table in tables for row in table]
    widths = [max(map(len, column)) + 3 for column in zip(*all_rows, strict=True)]
    paragraphs = [" against ".join(sides)]
    for table in tables:
        lines = ["".join(map(str.ljust, row, widths)).rstrip() for row in table]
        paragraphs.append("\n".join(lines))
    return "\n\n".join([*paragraphs, NOTE])


def shown(name: str) -> str:
    """Control characters never reach a terminal."""
    return name if name.isprintable() and name.strip() else repr(name)


def _row(label: str, reading: Reading | None) -> list[str]:
    if reading is None:
        return [label, "too few examples", "too few examples", ""]
    cells = [label]
    for kind in SHIFTS:
        low, high = getattr(reading, f"{kind}_interval")
        cells.append(f"{getattr(reading, kind):.3f} ({low:.3f} to {high:.3f})")
    return [*cells, f"{reading.correlation_detection_limit:.3f}"]


def _reading(reading: Reading) -> dict[str, Any]:
    return {declared.name: getattr(reading, declared.name) for declared in fields(Reading)}


def _shift(shift: Shift) -> dict[str, Any]:
    return {**_reading(shift), "examples": shift.examples, "classes_left_out": shift.classes_left_out}
