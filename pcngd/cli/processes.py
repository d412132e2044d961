"""A sweep's processes. One fork server imports torch, and all the work that needs torch is done in its children.

The server imports libraries only. It runs none of the user's code and never touches a GPU, so each child starts clean.
"""

import atexit
import gc
import io
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

from pcngd.errors import BadInput, RunFailed

Answer = TypeVar("Answer")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LONGEST_TEMPORARY_PATH = 64  # the server's socket lies below it, and the path of a socket has about 100 bytes

_context = multiprocessing.get_context("forkserver")
_polling = threading.RLock()  # starting a child polls the others, and an exit status can be read only once


def preload(modules: Iterable[str]) -> None:
    """Names the modules that the server imports when the first child is asked for."""
    if sys.platform == "darwin":  # its system libraries do not survive a fork, so each child imports its own
        modules = []
    _context.set_forkserver_preload(["pcngd.cli.warm", *modules])
    if len(tempfile.gettempdir()) > LONGEST_TEMPORARY_PATH:
        tempfile.tempdir = "/tmp"


class Child:
    """Calls a function in a new child of the server, with this process's environment and these `variables`."""

    def __init__(self, function: Callable[..., None], *arguments: Any, **variables: str) -> None:
        self._process = _context.Process(target=_live, args=(function, arguments, os.environ | variables))
        with _polling:
            self._process.start()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def exit_status(self) -> int:
        """Waits for the child's end."""
        wait([self._process.sentinel])
        with _polling:
            return self._process.exitcode or 0


class Helper:
    """A child that calls functions for this process, so that torch and the user's definitions stay out of it."""

    def __init__(self) -> None:
        self._child: Child | None = None  # until the first call
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        if self._child is None:
            return
        self._pipe.close()
        if error_type is not None:
            self._child.kill()
        self._child.exit_status()

    def call(self, function: Callable[..., Answer], *arguments: Any) -> Answer:
        """Returns what `function` returns there, or raises its refusal or failure here."""
        with self._lock:
            if self._child is None:
                self._pipe, far_end = multiprocessing.Pipe()
                with far_end:
                    self._child = Child(_answer_calls, far_end)
            try:
                self._pipe.send((function, arguments))
                answer: Answer = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise RunFailed("the process that checks the sweep's runs has crashed; see its error above.") from None
        if isinstance(answer, BadInput | RunFailed):
            raise answer
        return answer


def run_script(module: str, arguments: Sequence[str], output: Connection | None) -> None:
    """In a child, does what `python -m module arguments` does. It writes to `output`, if that is given."""
    if output is not None:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _live(function: Callable[..., None], arguments: Sequence[Any], environment: dict[str, str]) -> None:
    """Begins and ends as a new interpreter would. A plain child runs no exit handler and flushes no file."""
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    atexit._clear()  # those are the server's, and remove files that the other children still use
    try:
        function(*arguments)
    finally:
        atexit._run_exitfuncs()
        for held in gc.get_objects():
            if type(held) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(ValueError, OSError):  # it is closed
                    held.flush()


def _stop_when_orphaned() -> None:
    """After `kill -9` of the sweep, its run saves its step and frees its folder."""
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    sweep.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _answer_calls(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send(function(*arguments))
            except (BadInput, RunFailed) as error:
                pipe.send(error)
