"""Spreads reading and drawing over the cores."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from pcngd.errors import RunFailed

Task = TypeVar("Task")
Result = TypeVar("Result")

_worker: dict[str, Callable[[Any], Any]] = {}


def map_in_processes(function: Callable[[Task], Result], tasks: Sequence[Task], jobs: int) -> list[Result]:
    """`function` goes to each process once, so it may carry much data."""
    jobs = min(jobs, len(tasks))
    if jobs <= 1:
        return list(map(function, tasks))
    # A fork spares each process the imports and a copy of the runs, but is safe on Linux only.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(jobs, context, _begin, (function,))
    try:
        return list(pool.map(_call, tasks))
    except BrokenProcessPool:
        raise RunFailed("one of the report's processes was killed, perhaps for lack of memory; try --jobs 1.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(function: Callable[[Any], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, once
    _worker["function"] = function


def _call(task: Any) -> Any:
    return _worker["function"](task)
