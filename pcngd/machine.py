"""The device, the precision and the processes that a run works with."""

import atexit
import ctypes
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pcngd.config.machine import MachineOptions
from pcngd.errors import BadInput, RunFailed, is_out_of_memory

T = TypeVar("T")

# Gloo and NCCL tell a lost process from other faults only in their messages.
LOST_PEER = re.compile(r"closed|reset by peer|broken pipe|timed out|timeout|read error|remote process exited", re.I)
# CUDA's errors 802 to 804 mean that a driver is installed, but not ready or of another version than its library.
BAD_DRIVER = re.compile(r"driver .*too old|Error 80[234]")
# Below this many multiply-adds in a step's forward pass, a second thread gains nothing, and stalls if its core is busy.
WORTH_THREADS = 10**7


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str = "fp32"
    rank: int = 0
    processes: int = 1

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights, which stay in fp32 under bf16."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.precision == "bf16" else nullcontext()

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else platform.machine()

    def memory(self) -> int:
        """In bytes."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        container = Path("/sys/fs/cgroup/memory.max")
        limit = container.read_text().strip() if container.exists() else ""
        return min(installed, int(limit)) if limit.isdigit() else installed

    def check_room(self, needed: float, cause: str, fix: str) -> None:
        if needed > self.memory():
            sizes = f"{needed / 2**30:.0f} GiB here, and the device has {self.memory() / 2**30:.0f}"
            raise BadInput(f"{cause}, which takes {sizes}; {fix}.")

    def finish_work(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def all_reduce(self, *tensors: Tensor) -> None:
        if self.processes > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)

    def gather(self, part: T) -> list[T]:
        """Every process's part, in their order, for the first process. The others get none."""
        if self.processes == 1:
            return [part]
        parts: list[Any] = [None] * self.processes if self.rank == 0 else []
        distributed.gather_object(part, parts or None, dst=0)
        return parts

    def share(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` in every process, and gives all the results, or the first refusal, to all."""
        outcome: tuple[Any, str | None]
        try:
            outcome = work(), None
        except BadInput as error:
            outcome = None, str(error)
        gathered = self.gather(outcome)
        results, refusals = zip(*self.broadcast(lambda: gathered), strict=True)
        if refusal := next(filter(None, refusals), None):
            raise BadInput(refusal)
        return list(results)

    def broadcast(self, work: Callable[[], T]) -> T:
        """Runs `work` in the first process alone, and gives its result, or its refusal, to all."""
        if self.processes == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except BadInput as error:
                outcome[1] = str(error)
        distributed.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise BadInput(outcome[1])
        result: T = outcome[0]
        return result


def set_up_machine(options: MachineOptions) -> Machine:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if ":" in options.device and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise BadInput(f"--device {options.device} would put every process on one GPU; use --device cuda.")
    device = _device(options.device, int(os.environ.get("LOCAL_RANK", 0)) if processes > 1 else 0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if options.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise BadInput(f"{torch.cuda.get_device_name(device)} has no bf16; use --precision fp32.")
        # cuDNN's default would quietly round fp32 to TF32.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options.precision == "bf16"
    keep_freed_memory()
    if processes == 1:
        return Machine(device, options.precision)
    if not distributed.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        with explain_lost_process(options.process_timeout):
            distributed.init_process_group(backend, timeout=timedelta(seconds=options.process_timeout))
        atexit.register(distributed.destroy_process_group)
    return Machine(device, options.precision, distributed.get_rank(), processes)


def _device(asked: str, local_rank: int) -> torch.device:
    if asked == "cpu":
        return torch.device("cpu")
    found = _count_cards()
    if asked == "auto" and not found:
        return torch.device("cpu")
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if neighbours > max(1, found):  # every process refuses, so that the one that speaks does too
        fix = f"use --nproc-per-node {found}, or --device cpu" if found else "use --device cpu"
        raise BadInput(f"{neighbours} processes on this machine need a GPU each, and torch sees {found}; {fix}.")
    device = torch.device("cuda", int(asked.partition(":")[2] or local_rank))
    if device.index >= found:
        raise BadInput(
            f"--device {asked} needs CUDA GPU number {device.index}, and torch sees {found}; use --device cpu."
        )
    fault = _fault_of(device)
    if fault is not None:
        raise BadInput(
            f"this machine has a GPU, but torch {torch.__version__} cannot use {device} ({fault}); "
            "install a build of torch for this card and its driver, or use --device cpu."
        )
    return device


def _count_cards() -> int:
    """Usable or not. With an old driver, or a torch without CUDA, `is_available()` denies that there is one."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count()
        # The driver's management library counts the cards that CUDA_VISIBLE_DEVICES leaves, whatever torch's build.
        count = max(torch.cuda.device_count(), torch.cuda._device_count_nvml())
    has_bad_driver = any(BAD_DRIVER.search(str(complaint.message)) for complaint in complaints)
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return max(count, int(has_bad_driver and not are_hidden))


@cache
def _fault_of(device: torch.device) -> str | None:
    """Torch lists a card even if it has no kernels for it, or the driver is too old."""
    try:
        with explain_lack_of_memory(f"{device} is full; end what else runs on it, or choose another --device"):
            torch.ones(1, device=device).add_(1).item()
    except RunFailed:
        raise
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().splitlines()[0].rstrip(".")
    return None


@contextmanager
def threads_for(multiply_adds: float) -> Iterator[None]:
    """One thread for small steps, unless OMP_NUM_THREADS says otherwise."""
    before = torch.get_num_threads()
    if multiply_adds < WORTH_THREADS and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def release_freed_memory() -> None:
    """Once, after the data are read: a reader's scratch space would otherwise stay for the whole run."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """By default glibc gives large blocks back to the kernel, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


@contextmanager
def explain_lost_process(timeout: float) -> Iterator[None]:
    try:
        yield
    except RunFailed:
        raise
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error).lower()):
            raise
        if is_out_of_memory(error) or not LOST_PEER.search(str(error)):
            raise RunFailed(f"the processes cannot work together: {str(error).strip().splitlines()[0]}") from None
        raise RunFailed(
            f"another process has died, or was silent for {timeout:g} s (--process-timeout). "
            "The same command goes on from the last checkpoint."
        ) from None


@contextmanager
def explain_lack_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunFailed(f"out of memory; {advice}.") from None
        raise
