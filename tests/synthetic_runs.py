"""Run folders as the runner writes them, with made-up curves. The report's tests and its benchmark use them."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import CodeBlocks
import pcngd
from pcngd.runner.command_line import command_for
from pcngd.runner.config import described
from pcngd.runner.naming import run_path
from pcngd.store import files
from pcngd.store.measures import Row
from pcngd.store.plan import PLAN


def write_run(
    root: Path,
    replica: int = 1,
    *,
    valid: float = 0.8,
    test: float = 0.8,
    names: Sequence[str] = ("cat", "dog"),
    measured: Sequence[int] = (0, 1, 10, 100),
    state: str = "finished",
    edit: Callable[[list[Row]], object] = len,
    metrics: bytes | None = None,
    own_config: dict[str, Any] | None = None,
    **params: Any,
) -> Path:
    """Macro recall ends at `valid` and `test`. `edit` may change the rows; `metrics` stands in for them."""
    defaults = {"FolderName": root, "SampleIndex": replica, "seed": 100 + replica, "algorithm": "SGD", "imbalance": 10}
    settings = CodeBlocks.checked(defaults | {"steps": measured[-1]} | params)
    counts = np.geomspace(1000, 1000 / (settings.data.imbalance or 1), len(names)).round().astype(int).tolist()
    config = {"format": files.FORMAT, **described(settings, CodeBlocks.definitions()), "budget": measured[-1]}
    config |= {"classes": list(names), "class_counts": counts, "data_fingerprint": f"{settings.data.Dataset}{counts}"}
    config["data_path"] = None if settings.data.reader.is_published else settings.data.DataFolder
    config |= {"command": command_for(settings), "began_with": pcngd.__version__, "definitions": {}, "likeness": {}}
    if metrics is None:
        rows = made_up_rows(len(names), measured, valid, test, settings.training.BS, replica)
        edit(rows)
        metrics = as_lines(rows)
    folder = run_path(settings)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / files.CONFIG).write_text(json.dumps(config | (own_config or {}), indent=2))
    (folder / files.STATUS).write_text(json.dumps({"state": state, "step": measured[-1]}))
    (folder / files.METRICS).write_bytes(metrics)
    return folder


def write_client_run(
    root: Path,
    replica: int = 1,
    *,
    holdings: Sequence[Sequence[int]] = ((600, 0), (400, 100)),
    client_names: Sequence[str] | None = None,
    rounds: Sequence[int] = (0, 1, 10, 100),
    edit: Callable[[list[Row]], object] = len,
    **params: Any,
) -> Path:
    """`holdings` are by client and class. In a round each client gets 1,000 bytes, and sends as many or a tenth."""
    params = {"algorithm": "LocalSGD", "clients": len(holdings), **params}
    held, each = np.array(holdings), params.get("local_steps", 1)

    def add_clients(rows: list[Row]) -> None:
        random = np.random.default_rng([replica, each])
        for row, taken in zip(rows, rounds, strict=True):
            recall = np.where(held > 0, (row["train/recall"] + random.normal(0, 0.1, held.shape)).clip(0, 1), np.nan)
            with np.errstate(invalid="ignore"):
                accuracy = np.nansum(recall * held, 1) / held.sum(1)
            row |= {
                "round": taken,
                "comm/bytes_up": taken * len(held) * (100 if "compress" in params else 1000),
                "comm/bytes_down": taken * len(held) * 1000,
                "comm/seconds": taken * (0.5 + each / 10),
                "clients/drift": (each - 1) ** 2 / taken if taken else None,
                "clients/accuracy": np.ma.masked_invalid(accuracy).tolist(),
                "clients/recall": np.ma.masked_invalid(recall).tolist(),
                "clients/worst_accuracy": np.nanmin(accuracy),
                **dict.fromkeys(["clients/selected", "clients/answered"], len(held) if taken else 0),
                **({"privacy/epsilon": taken**0.5 / params["noise"]} if "noise" in params else {}),
            }
        edit(rows)

    own = {"client_names": list(client_names or map(str, range(len(held)))), "client_class_counts": held.tolist()}
    own["private"] = "noise" in params
    return write_run(root, replica, measured=[each * one for one in rounds], edit=add_clients, own_config=own, **params)


def write_domain_run(
    root: Path,
    replica: int = 1,
    *,
    train: Sequence[str] = ("photo", "art"),
    accuracies: dict[str, float],
    edit: Callable[[list[Row]], object] = len,
    **params: Any,
) -> Path:
    """The test domains end at their `accuracies`, and the training domains a little above `valid`."""

    def add_domains(rows: list[Row]) -> None:
        for place, row in enumerate(rows):
            done, held_out = place / max(1, len(rows) - 1), row["valid/macro_recall"]
            row["test/domain_accuracy"] = [done * final + (1 - done) / 2 for final in accuracies.values()]
            for split in ("train", "valid"):
                row[f"{split}/domain_accuracy"] = [min(1, held_out + number / 100) for number in range(len(train))]
        edit(rows)

    own = {"train_domain_names": list(train), "test_domain_names": list(accuracies)}
    lists = {"train_domains": ",".join(train), "test_domains": ",".join(accuracies)}
    params = {"algorithm": "ERM", "Dataset": "PACS", "imbalance": None} | lists | params
    return write_run(root, replica, edit=add_domains, own_config=own, **params)


def write_shift(
    root: Path, train: Sequence[str], test: Sequence[str], diversity: float, correlation: float, **changes: Any
) -> Path:
    content = {"format": 1, "Dataset": "PACS", "data_name": "Data", "data_options": {}}
    content |= {"train_domains": list(train), "test_domains": list(test)}
    for name, value in (("diversity", diversity), ("correlation", correlation)):
        content |= {name: value, f"{name}_interval": [max(0, value - 0.02), value + 0.03]}
    (root / "shifts").mkdir(parents=True, exist_ok=True)
    path = root / "shifts" / f"{len(list((root / 'shifts').iterdir()))}.json"
    path.write_text(json.dumps(content | changes))
    return path


def write_search(root: Path, trials: dict[float, Path], winner: float | None, planned: Sequence[Path]) -> None:
    """The plan of one search, whose `trials` go by their rates."""
    names = {f"{rate:g}": folder.relative_to(root).as_posix() for rate, folder in trials.items()}
    key = [*planned, *trials.values()][0].relative_to(root).parent.with_name("SGD_LRauto_BS64").as_posix()
    runs: dict[str, Any] = {folder.relative_to(root).as_posix(): {} for folder in planned}
    searches = {key: {"replica": 1, "trials": names, "winner": winner}}
    (root / PLAN).write_text(json.dumps({"format": files.FORMAT, "runs": runs, "searches": searches}))


def as_lines(rows: list[Row]) -> bytes:
    return b"".join(json.dumps(row).encode() + b"\n" for row in rows)


def made_up_rows(classes: int, measured: Sequence[int], valid: float, test: float, batch: int, seed: int) -> list[Row]:
    random = np.random.default_rng([seed, round(1e6 * test)])
    tilt, rows = np.linspace(1, -1, classes), []
    for step in measured:
        done = np.log1p(step) / np.log1p(max(1, measured[-1]))
        row: Row = {"step": step, "epoch": step / 10, "seconds": step / 50, "examples": step * batch, "lr": 0.1}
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
