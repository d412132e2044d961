"""Run folders as the runner writes them, with made-up curves. The report's tests and its benchmark use them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.runs import files
from pcngd.runs.naming import run_path
from pcngd.runs.settings import check_params


def write_run(
    root: Path,
    replica: int = 1,
    *,
    valid: float = 0.8,
    test: float = 0.8,
    names: Sequence[str] = ("cat", "dog"),
    measured: Sequence[int] = (0, 1, 10, 100),
    state: str = "finished",
    edit: Callable[[list[files.Row]], object] = len,
    metrics: bytes | None = None,
    **params: Any,
) -> Path:
    """Macro recall ends at `valid` and `test`. `edit` may change the rows; `metrics` stands in for them."""
    defaults = {"FolderName": root, "SampleIndex": replica, "seed": 100 + replica, "algorithm": "SGD", "imbalance": 10}
    settings = check_params(defaults | {"steps": measured[-1]} | params)
    counts = np.geomspace(1000, 1000 / (settings.imbalance or 1), len(names)).round().astype(int).tolist()
    config = {"format": files.FORMAT, **asdict(settings), "class_selection": None, "budget": measured[-1]}
    config |= {"classes": list(names), "class_counts": counts, "data_fingerprint": f"{settings.Dataset}{counts}"}
    if metrics is None:
        rows = made_up_rows(len(names), measured, valid, test, settings.BS, replica)
        edit(rows)
        metrics = as_lines(rows)
    folder = run_path(settings)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / files.CONFIG).write_text(json.dumps(config, indent=2))
    (folder / files.STATUS).write_text(json.dumps({"state": state, "step": measured[-1]}))
    (folder / files.METRICS).write_bytes(metrics)
    return folder


def as_lines(rows: list[files.Row]) -> bytes:
    return b"".join(json.dumps(row).encode() + b"\n" for row in rows)


def made_up_rows(
    classes: int, measured: Sequence[int], valid: float, test: float, batch: int, seed: int
) -> list[files.Row]:
    random = np.random.default_rng([seed, round(1e6 * test)])
    tilt, rows = np.linspace(1, -1, classes), []
    for step in measured:
        done = np.log1p(step) / np.log1p(max(1, measured[-1]))
        row: files.Row = {"step": step, "epoch": step / 10, "seconds": step / 50, "examples": step * batch, "lr": 0.1}
        for split, final in (("train", max(valid, test)), ("valid", valid), ("test", test)):
            macro = final * done**2 + (1 - done**2) / classes
            spread = min(macro, 1 - macro) * np.sin(2.5 * done) * random.uniform(0.7, 1)
            recall = macro + spread * tilt
            confusion = np.diag(50 * recall) + (1 - np.eye(classes)) * (50 * (1 - recall) / (classes - 1))[:, None]
            row |= {
                f"{split}/loss": (-np.log(recall + 1e-3) + 0.01).tolist(),
                **{f"{split}/{key}": recall.tolist() for key in ("recall", "precision", "f1")},
                f"{split}/accuracy": float(macro + spread / 10),
                f"{split}/macro_recall": float(macro),
                f"{split}/confusion": confusion.round().astype(int).tolist(),
            }
        for key in ("features/cosine", "grad/cosine"):
            directions = random.normal(size=(classes, 8))
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
            row[key] = (directions @ directions.T).tolist()
        row["grad/norm"] = (np.exp(-tilt * done) * random.uniform(4, 5, classes)).tolist()
        row["grad/projection"] = (0.7 + 0.2 * tilt * done + random.uniform(0, 0.05, classes)).tolist()
        rows.append(row)
    return rows
