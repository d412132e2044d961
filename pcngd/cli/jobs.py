"""Starts a sweep's runs as processes of their own, spread over the GPUs or the cores, and stops them."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue


class Stopped(Exception):
    pass


class Jobs:
    def __init__(self, count: int, refusals: Path) -> None:
        self.count, self.stopped_by = count, 0  # a signal's number
        self.environment = {**os.environ, "PCNGD_REFUSALS": str(refusals)}
        self.gpus = _visible_gpus() if count > 1 else []
        if count > 1:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            self.environment.setdefault("OMP_NUM_THREADS", str(max(1, cores // count)))
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.RLock()
        self._slots: SimpleQueue[int] = SimpleQueue()
        for slot in range(count):
            self._slots.put(slot)

    def run(self, command: Sequence[str], prefix: str) -> int:
        """Returns its exit status. Side by side, each line of output begins with `prefix`."""
        slot = self._slots.get()
        own = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
        output, errors = (subprocess.PIPE, subprocess.STDOUT) if self.count > 1 else (None, None)
        with self._lock:
            if self.stopped_by:
                raise Stopped
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=self.environment | own
            )
            self._running.add(process)
        with process:
            for line in process.stdout or ():
                sys.stdout.buffer.write(prefix.encode() + line)
                sys.stdout.flush()
        self._running.discard(process)
        self._slots.put(slot)
        if process.returncode == 130:
            self.stop(2)
        if self.stopped_by:
            raise Stopped
        return process.returncode

    def stop(self, signal_number: int, frame: object = None) -> None:
        """Each run saves its step."""
        with self._lock:
            self.stopped_by = self.stopped_by or signal_number
            for process in list(self._running):
                process.terminate()


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ or not shutil.which("nvidia-smi"):
        return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [word for word in listed.stdout.split() if word.startswith("GPU-")]
