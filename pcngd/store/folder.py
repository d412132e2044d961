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
from pcngd.store import files, first_release
from pcngd.store.files import Damaged
from pcngd.store.measures import Row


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
        status, budget = files.read_status(self.path), config["budget"]
        if status["state"] == files.DIVERGED:
            had_finished = budget < status["step"] and (self.path / files.WEIGHTS).exists()  # before it was continued
            state = files.UNFINISHED if had_finished else files.DIVERGED
            return Stored(state, status["step"], files.read_metrics(self.path))
        if status["state"] == files.FINISHED:
            rows = files.read_finished_metrics(self.path, status["step"])
            stands = status.get("stopped_early") and old.get("stop_after") == config["stop_after"]
            if budget <= (old["budget"] if stands else status["step"]):
                for name in (files.WEIGHTS, *([files.BEST] if (self.path / files.BEST).exists() else [])):
                    check_archive(self.path / name)
                return Stored(files.FINISHED, status["step"], rows)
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
            raise BadInput(f"the data have changed since {self.path} was run; put the old data back, {elsewhere}")

    def _checkpoint(self, config: dict[str, Any], measurements: int) -> dict[str, Any]:
        checkpoint = load_tensors(self.path / files.CHECKPOINT)
        if checkpoint.get("run") != _identity(config):
            raise Damaged(self.path / files.CHECKPOINT, "it is not this run's checkpoint")
        if measurements < checkpoint.get("measurements", 0):
            cause = f"it holds {measurements} measurements, and the run had taken {checkpoint['measurements']}"
            raise Damaged(self.path / files.METRICS, cause)
        if "algorithms" not in checkpoint:
            checkpoint["algorithms"] = first_release.algorithm_states(checkpoint, config)
        return checkpoint

    def begin(self, config: dict[str, Any], step: int) -> None:
        self._write(files.CONFIG, json.dumps(config, indent=2, allow_nan=False).encode() + b"\n")
        self._write(files.SEED, b"%d\n" % config["seed"])
        self.set_status(files.UNFINISHED, step)
        with self._writing(files.METRICS), (self.path / files.METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)

    def set_status(self, state: str, step: int, **more: bool) -> None:
        status = {"state": state, "step": step, **{name: True for name, holds in more.items() if holds}}
        self._write(files.STATUS, json.dumps(status).encode() + b"\n")

    def append(self, row: Row) -> None:
        with self._writing(files.METRICS), (self.path / files.METRICS).open("ab") as file:
            file.write(json.dumps(row, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def save_checkpoint(self, config: dict[str, Any], state: dict[str, Any]) -> None:
        self.save(files.CHECKPOINT, {"run": _identity(config), **state})

    def save(self, name: str, content: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save(content, buffer)
        self._write(name, buffer.getbuffer())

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
