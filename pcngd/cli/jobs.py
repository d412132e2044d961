"""Starts a sweep's runs as processes of their own, spread over the GPUs or the cores, and stops them."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

from pcngd.cli.processes import Child, run_script


class Stopped(Exception):
    """A signal has stopped the sweep."""


class Jobs:
    """Runs the module `script` for any number of threads, at most `count` at a time."""

    def __init__(self, script: str, count: int, refusals: Path) -> None:
        self.script = script
        self.count = count
        self.stopped_by = 0  # a signal's number
        self._running: set[Child] = set()
        self._lock = threading.RLock()
        self._free_slots: SimpleQueue[dict[str, str]] = SimpleQueue()  # each is the variables that its runs get
        gpus = _visible_gpus() if count > 1 else []
        for slot in range(count):
            variables = {"PCNGD_REFUSALS": str(refusals)}
            if gpus:
                variables["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
            self._free_slots.put(variables)

    def run(self, arguments: Sequence[str], prefix: str) -> int:
        """Returns the exit status. Side by side, each line of output begins with `prefix`."""
        variables = self._free_slots.get()
        try:
            status = self._run(arguments, prefix, variables)
        finally:
            self._free_slots.put(variables)
        if status == 130:
            self.stop(2)
        self.check_not_stopped()
        return status

    def stop(self, signal_number: int, frame: object = None) -> None:
        """Each run saves its step."""
        with self._lock:
            self.stopped_by = self.stopped_by or signal_number
            for child in list(self._running):
                child.terminate()

    def check_not_stopped(self) -> None:
        if self.stopped_by:
            raise Stopped

    def _run(self, arguments: Sequence[str], prefix: str, variables: dict[str, str]) -> int:
        reader, writer = multiprocessing.Pipe(duplex=False)
        with self._lock, writer:
            self.check_not_stopped()
            child = Child(run_script, self.script, arguments, writer if self.count > 1 else None, **variables)
            self._running.add(child)
        with reader, open(reader.fileno(), "rb", closefd=False) as output:
            for line in output:
                sys.stdout.buffer.write(prefix.encode() + line)
                sys.stdout.flush()
        status = child.exit_status()
        self._running.discard(child)
        return status


def share_cores(jobs: int) -> None:
    """Before the fork server starts, since the libraries count their threads when they are imported."""
    if jobs > 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // jobs)))


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ or not shutil.which("nvidia-smi"):
        return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [word for word in listed.stdout.split() if word.startswith("GPU-")]
