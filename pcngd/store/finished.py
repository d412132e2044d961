"""The finished part of a run. It stands while the run is extended to a larger budget, until that has finished too."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcngd.store import files
from pcngd.store.measures import Row

# An extension rewrites config.json, so status.json keeps these entries of the finished run's.
KEPT_FROM_CONFIG = ("budget", "steps", "epochs", "rounds", "stop_after", "command", "definitions", "likeness")


@dataclass(frozen=True)
class Finished:
    """What the folder's files said when the run finished. weights.pt, best.pt and validation.pt belong to it."""

    config: dict[str, Any]
    status: dict[str, Any]
    rows: list[Row]


def finished_status(folder: Path) -> dict[str, Any] | None:
    """The status with which the run last finished, or None if it never has."""
    status = files.read_status(folder)
    if status["state"] == files.FINISHED:
        return status
    match status.get("finished"):
        case None:
            return None
        case {"step": int(), "config": dict()} as finished:
            return dict(finished)
    raise files.Damaged(folder / files.STATUS, "its entry 'finished' lacks the step or the settings")


def read_finished(folder: Path, trim: Callable[[Row], Row] = dict) -> Finished | None:
    """None if the run has never finished. `trim` is as for `files.read_metrics`."""
    status = finished_status(folder)
    if status is None:
        return None
    config = files.read_config(folder) | status.get("config", {})
    rows = files.read_metrics(folder, trim)
    if "config" in status:
        rows = [row for row in rows if row["step"] <= status["step"]]
    if not rows:
        raise files.Damaged(folder / files.METRICS, f"it holds no measurement, and the run took {status['step']} steps")
    if rows[0]["step"] != 0 or rows[-1]["step"] != status["step"]:
        held = f"steps {rows[0]['step']} to {rows[-1]['step']}"
        raise files.Damaged(folder / files.METRICS, f"it holds {held}, and the run ended at step {status['step']}")
    return Finished(config, status, rows)
