"""A run's folder, held by one process at a time."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from pcngd.errors import BadInput, RunFailed
from pcngd.runs import files
from pcngd.runs.files import Damaged, Row
from pcngd.runs.machine import is_out_of_memory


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

    def stored_seed(self) -> int | None:
        return int(files.read_config(self.path)["seed"]) if os.path.exists(self.path / files.CONFIG) else None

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

    def read(self, config: dict[str, Any], budget: int) -> Stored:
        """Refuses a folder that belongs to another run. Reads the checkpoint only if work remains."""
        if not (self.path / files.CONFIG).exists():
            if any((self.path / name).exists() for name in (files.METRICS, files.CHECKPOINT, files.WEIGHTS)):
                raise Damaged(self.path / files.CONFIG, "it is missing")
            return Stored()
        old = files.read_config(self.path)
        elsewhere = "or choose another FolderName."
        if old["seed"] != config["seed"]:
            raise BadInput(
                f"{self.path} was run with seed {old['seed']}, not {config['seed']}; use that seed, {elsewhere}"
            )
        if old["data_fingerprint"] != config["data_fingerprint"]:
            raise BadInput(f"the data have changed since {self.path} was run; put the old data back, {elsewhere}")
        status = files.read_status(self.path)
        stored = Stored(status["state"], status["step"], files.read_metrics(self.path))
        complete = stored.rows and stored.rows[-1]["step"] == stored.step and (self.path / files.WEIGHTS).exists()
        if stored.state == "diverged" and budget < stored.step and (self.path / files.WEIGHTS).exists():
            return replace(
                stored, state="unfinished"
            )  # it had finished before it was continued, and is past the budget
        if stored.state == "diverged" or (stored.state == "finished" and stored.step >= budget and complete):
            return stored
        stored.state, stored.step = "unfinished", 0
        if stored.rows or (self.path / files.CHECKPOINT).exists():
            stored.checkpoint = load_tensors(self.path / files.CHECKPOINT)
            if stored.checkpoint.get("run") != _identity(config):
                raise Damaged(self.path / files.CHECKPOINT, "it is not this run's checkpoint")
            stored.step = stored.checkpoint["step"]
        return stored

    def begin(self, config: dict[str, Any], step: int) -> None:
        self._write(files.CONFIG, json.dumps(config, indent=2, allow_nan=False).encode() + b"\n")
        self._write(files.SEED, b"%d\n" % config["seed"])
        self.set_status("unfinished", step)
        with self._writing(files.METRICS), (self.path / files.METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)

    def set_status(self, state: str, step: int) -> None:
        self._write(files.STATUS, json.dumps({"state": state, "step": step}).encode() + b"\n")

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


def load_tensors(path: Path) -> dict[str, Any]:
    """Admits tensors and plain values only, so a file cannot run code."""
    try:
        with zipfile.ZipFile(path) as archive:
            broken = archive.testzip()  # torch.load itself never looks at the checksums
        content = None if broken else torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise Damaged(path, "it is missing") from None
    except Exception as error:  # a broken archive or pickle can raise nearly anything
        if is_out_of_memory(error):
            raise RunFailed(f"out of memory while reading {path}, which may be whole; free some memory.") from None
        raise Damaged(path, "it is cut short, or holds more than tensors") from None
    if not isinstance(content, dict):
        raise Damaged(path, "its content does not match its checksums")
    return content


def _identity(config: dict[str, Any]) -> list[Any]:
    return [config[key] for key in ("format", "algorithm", "seed", "data_fingerprint")]
