"""A run's folder, held by one process at a time."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from pcngd.errors import BadInput, RunFailed, is_out_of_memory
from pcngd.store import files, migrations
from pcngd.store.files import Damaged
from pcngd.store.finished import KEPT_FROM_CONFIG, Finished, finished_status, read_finished
from pcngd.store.measures import Row

# While a finished run is extended, these stay as they are, and the extension's own versions wait beside them.
RESULTS = (files.WEIGHTS, files.BEST, files.VALIDATION)
WAITING = "extension-"


@dataclass
class Stored:
    """What earlier commands left in the folder."""

    state: str = "new"  # or unfinished, finished, diverged
    step: int = 0
    rows: list[Row] = field(default_factory=list)
    checkpoint: dict[str, Any] | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock", timeout=0)
        self._finished: dict[str, Any] | None = None  # the status of the finished run that is being extended

    def stored_config(self) -> dict[str, Any] | None:
        return files.read_config(self.path) if os.path.exists(self.path / files.CONFIG) else None

    def acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise BadInput(f"another process is running {self.path}; wait for it, or use another replica.") from None
        except OSError as error:
            raise BadInput(f"cannot write to {self.path} ({error.strerror}); choose another FolderName.") from None

    def release(self) -> None:
        self._lock.release()

    def read(self, config: dict[str, Any]) -> Stored:
        """Refuses a folder that belongs to another run. Reads the checkpoint only if work remains."""
        old = self.stored_config()
        if old is None:
            if any((self.path / name).exists() for name in (files.METRICS, files.CHECKPOINT, files.WEIGHTS)):
                raise Damaged(self.path / files.CONFIG, "it is missing")
            return Stored()
        self._check_same_run(old, config)
        finished = read_finished(self.path)
        if finished and _has_used_budget(finished, config):
            check_archive(self.path / files.WEIGHTS)
            if (self.path / files.BEST).exists():
                check_archive(self.path / files.BEST)
            return Stored(files.FINISHED, finished.status["step"], finished.rows)
        status = files.read_status(self.path)
        if status["state"] == files.DIVERGED:
            # Only an extension can have diverged with a weights.pt, and it has passed this budget.
            if config["budget"] < status["step"] and (self.path / files.WEIGHTS).exists():
                return Stored(files.UNFINISHED, status["step"], files.read_metrics(self.path))
            return Stored(files.DIVERGED, status["step"], files.read_metrics(self.path))
        stored = Stored(files.UNFINISHED, 0, files.read_metrics(self.path))
        if stored.rows or (self.path / files.CHECKPOINT).exists():
            stored.checkpoint = self._checkpoint(old, len(stored.rows))
            stored.step = stored.checkpoint["step"]
        return stored

    def _check_same_run(self, old: dict[str, Any], config: dict[str, Any]) -> None:
        elsewhere = "or choose another FolderName."
        if old["seed"] != config["seed"]:
            seeds = f"seed {old['seed']}, not {config['seed']}"
            raise BadInput(f"{self.path} was run with {seeds}; use that seed, {elsewhere}")
        if old["data_fingerprint"] != config["data_fingerprint"]:
            if cause := migrations.changed_reading(old, config):
                raise BadInput(
                    f"{self.path} was run by version 0.1.0, and either the data have changed since, or this version "
                    f"reads them differently. {cause} The run still predicts and is reported; to train again, "
                    "choose another FolderName."
                )
            raise BadInput(f"the data have changed since {self.path} was run; put the old data back, {elsewhere}")

    def _checkpoint(self, config: dict[str, Any], measurements: int) -> dict[str, Any]:
        checkpoint = load_tensors(self.path / files.CHECKPOINT)
        if checkpoint.get("run") != _identity(config):
            raise Damaged(self.path / files.CHECKPOINT, "it is not this run's checkpoint")
        if measurements < checkpoint.get("measurements", 0):
            cause = f"it holds {measurements} measurements, and the run had taken {checkpoint['measurements']}"
            raise Damaged(self.path / files.METRICS, cause)
        if "algorithms" not in checkpoint:
            checkpoint["algorithms"] = migrations.algorithm_states(checkpoint, config)
        return checkpoint

    def begin(self, config: dict[str, Any], step: int) -> None:
        """Marks the run as unfinished. If it had finished a smaller budget, that result stands until `finish`."""
        self._finished = finished_status(self.path)
        if self._finished is None:
            self._adopt_waiting_results()  # a crash within `finish` leaves some
        elif "config" not in self._finished:
            old = files.read_config(self.path)
            self._finished["config"] = {key: old.get(key) for key in KEPT_FROM_CONFIG}
        self.set_status(files.UNFINISHED, step)
        self._write(files.CONFIG, json.dumps(config, indent=2, allow_nan=False).encode() + b"\n")
        self._write(files.SEED, b"%d\n" % config["seed"])
        with self._writing(files.METRICS), (self.path / files.METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)

    def finish(self, step: int, stopped_early: bool) -> None:
        if self._finished:
            # The earlier result is withdrawn first, so that a crash cannot leave it with the later weights.
            self._finished = None
            self.set_status(files.UNFINISHED, step)
            self._adopt_waiting_results()
        self.set_status(files.FINISHED, step, stopped_early=stopped_early)

    def _adopt_waiting_results(self) -> None:
        for name in RESULTS:
            waiting = self.path / (WAITING + name)
            if waiting.exists():
                waiting.replace(self.path / name)

    def set_status(self, state: str, step: int, **flags: bool) -> None:
        status: dict[str, Any] = {"state": state, "step": step}
        status |= {name: True for name, holds in flags.items() if holds}
        if self._finished:
            status["finished"] = self._finished
        self._write(files.STATUS, json.dumps(status).encode() + b"\n")

    def append(self, row: Row) -> None:
        with self._writing(files.METRICS), (self.path / files.METRICS).open("ab") as file:
            file.write(json.dumps(row, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def save_checkpoint(self, config: dict[str, Any], state: dict[str, Any]) -> None:
        self.save(files.CHECKPOINT, {"run": _identity(config), **state})

    def save(self, name: str, content: dict[str, Any]) -> None:
        if self._finished and name in RESULTS:
            name = WAITING + name
        buffer = io.BytesIO()
        torch.save(content, buffer)
        self._write(name, buffer.getbuffer())

    def load_latest(self, name: str) -> dict[str, Any]:
        """What `save` last stored under that name. It is empty if nothing was."""
        for path in (self.path / (WAITING + name), self.path / name):
            if path.exists():
                return load_tensors(path)
        return {}

    def _write(self, name: str, content: bytes | memoryview) -> None:
        with self._writing(name):
            files.write_atomically(self.path / name, content)

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailed(
                f"cannot write {self.path / name} ({error.strerror}). "
                "Make room, and the same command goes on from the last checkpoint."
            ) from None


def _has_used_budget(finished: Finished, config: dict[str, Any]) -> bool:
    """A run that stopped early has used its whole budget, for as long as --stop-after stays the same."""
    used = finished.status["step"]
    if finished.status.get("stopped_early") and finished.config.get("stop_after") == config["stop_after"]:
        used = finished.config["budget"]
    return bool(config["budget"] <= used)


def check_archive(path: Path) -> None:
    """torch.load itself never looks at the checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            broken = archive.testzip()
    except FileNotFoundError:
        raise Damaged(path, "it is missing") from None
    except Exception:  # a broken archive can raise nearly anything
        raise Damaged(path, "it is cut short") from None
    if broken:
        raise Damaged(path, "its content does not match its checksums")


def load_tensors(path: Path) -> dict[str, Any]:
    """Admits tensors and plain values only, so a file cannot run code."""
    check_archive(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # and so can a broken pickle
        if is_out_of_memory(error):
            raise RunFailed(f"out of memory while reading {path}, which is whole; free some memory.") from None
        raise Damaged(path, "it holds something other than named tensors") from None


def _identity(config: dict[str, Any]) -> list[Any]:
    return [config[key] for key in ("format", "algorithm", "seed", "data_fingerprint")]
