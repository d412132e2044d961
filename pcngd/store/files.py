"""Reads the plain files of a run folder. The runner and the report share this; it needs no torch."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from pcngd.errors import BadInput
from pcngd.store import migrations
from pcngd.store.measures import Row

FORMAT = 1
CONFIG, SEED, METRICS, STATUS = "config.json", "seed.txt", "metrics.jsonl", "status.json"
WEIGHTS, BEST, CHECKPOINT = "weights.pt", "best.pt", "checkpoint.pt"
VALIDATION = "validation.pt"  # the validation logits of the best and the last weights
UNFINISHED, FINISHED, DIVERGED = "unfinished", "finished", "diverged"


class Damaged(BadInput):
    def __init__(self, path: Path, cause: object) -> None:
        self.finding = f"{path} is damaged ({cause})"
        super().__init__(
            f"{self.finding}. Nothing was overwritten: restore the file, "
            f"or move {path.parent.name} aside to start that run again."
        )


def read_object(path: Path, *keys: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Damaged(path, getattr(error, "strerror", error)) from None
    missing = [key for key in keys if not isinstance(content, dict) or key not in content]
    if missing:
        raise Damaged(path, f"it lacks {missing[0]!r}")
    return dict(content)


def read_config(folder: Path) -> dict[str, Any]:
    written_in = read_object(folder / CONFIG, "format")["format"]
    if written_in != FORMAT:
        raise BadInput(f"{folder} has format {written_in}, and this version reads format {FORMAT}; upgrade pcngd.")
    config = read_object(folder / CONFIG, "algorithm", "seed", "classes", "class_counts", "data_fingerprint")
    return migrations.current_config(config)


def read_status(folder: Path) -> dict[str, Any]:
    """`step` is where `state` last changed. A finished run may have `stopped_early`, an unfinished one be `paused`."""
    path = folder / STATUS
    if not path.exists():
        return {"state": UNFINISHED, "step": 0}
    status = read_object(path, "state", "step")
    if status["state"] not in (UNFINISHED, FINISHED, DIVERGED):
        raise Damaged(path, f"it has the unknown state {status['state']!r}")
    if type(status["step"]) is not int or status["step"] < 0:
        raise Damaged(path, f"its step is {json.dumps(status['step'])}")
    return status


def read_metrics(folder: Path, trim: Callable[[Row], Row] = dict) -> list[Row]:
    """Every complete line. A last line without its end was cut short by a crash, and does not count.

    `trim` may drop from each row what the caller does not need, which saves time and memory.
    """
    path = folder / METRICS
    rows: list[Row] = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], start=1):
        try:
            row = from_json(line)  # several times as fast as json, on many classes
            in_order = row["step"] > (rows[-1]["step"] if rows else -1)
        except (ValueError, KeyError, TypeError):
            in_order = False
        if not in_order:
            raise Damaged(path, f"line {number} is not the next measurement")
        rows.append(trim(row))
    if rows and "privacy/epsilon" in rows[-1]:
        return migrations.current_rows(rows, read_config(folder))
    return rows


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """After a crash or on a full disk, `path` holds its old content or the new, never a part."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
