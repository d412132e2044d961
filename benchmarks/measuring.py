"""Clocks and memory gauges that the benchmarks share."""

import ctypes
import os
import platform
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent


def seconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


class CutOff(Exception):
    pass


@contextmanager
def time_limit(limit: float) -> Iterator[None]:
    def cut(number: int, frame: object) -> None:
        raise CutOff

    signal.signal(signal.SIGALRM, cut)
    signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class PeakMemory:
    """The most that was held inside the block, above what was held on entering it. On a CPU it needs Linux."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self.on_linux = device.type == "cuda", platform.libc_ver()[0] == "glibc"
        self.mebibytes = float("nan")

    def __enter__(self) -> "PeakMemory":
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        elif self.on_linux:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.before = self._peak()
        return self

    def __exit__(self, *error: object) -> None:
        self.mebibytes = self._peak() - self.before

    def _peak(self) -> float:
        if self.on_gpu:
            return torch.cuda.max_memory_allocated() / 2**20
        if not self.on_linux:
            return float("nan")
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def return_freed_memory() -> None:
    """Has glibc map each tensor on its own, so that what the process holds is what its tensors hold."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**14)


def run_command(command: Sequence[str], environment: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Its seconds, and its peak memory in MiB."""
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=ROOT, env={**os.environ, **(environment or {})}, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if platform.system() == "Darwin" else 2**10)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return (
        f"{torch.get_num_threads()} threads of {names[0] if names else platform.machine()}, torch {torch.__version__}"
    )
