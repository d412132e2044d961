"""The ways a run ends early, each with its exit status, and how messages reach the user."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class BadInput(ValueError):
    """Refused before any training. The message names the cause and the fix."""

    status = 2


class RunFailed(RuntimeError):
    """The run began and cannot go on. What it had measured is kept."""

    status = 1


class Interrupted(RunFailed):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """The CUDA libraries say so only in their messages."""
    signs = "can't allocate memory|out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED"
    return "MemoryError" in type(error).__name__ or bool(re.search(signs, str(error)))


def choose(name: object, known: Iterable[str], what: str) -> str:
    """The known name that `name` spells, in any letter case."""
    names = list(known)
    wanted = str(name).strip()
    if wanted in names:
        return wanted
    by_lower = {option.lower(): option for option in names}
    if wanted.lower() in by_lower:
        return by_lower[wanted.lower()]
    nearest = get_close_matches(wanted.lower(), by_lower, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""
    listed = ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
    raise BadInput(f"unknown {what} {wanted!r}.{hint} Choose from {listed}.")


@contextmanager
def blamed_on(definition: str, form: str) -> Iterator[None]:
    """Around the first call of a user's function: a failure gets one message that names it, and its right `form`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BadInput) or is_out_of_memory(error):
            raise
        raise BadInput(f"{definition} fails with {error!r}. It must be a function {form}.") from error


def is_first_process() -> bool:
    """Under torchrun, only one process speaks and writes."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_process():
        print(message, flush=True)


def notice(message: str, kind: str = "notice") -> None:
    if is_first_process():
        print(f"{kind}: {message}", file=sys.stderr, flush=True)


def exit_status(command: Callable[[], object]) -> int:
    """Runs a command, and turns an expected failure into one message and its status."""
    try:
        command()
    except (BadInput, RunFailed) as error:
        if isinstance(error, RunFailed) or (_speaks_for_its_machine() and not _said_in_this_sweep(str(error))):
            print(error if isinstance(error, Interrupted) else f"error: {error}", file=sys.stderr, flush=True)
        return error.status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _speaks_for_its_machine() -> bool:
    """Another machine can have a cause of its own to refuse, such as a missing file."""
    return is_first_process() or os.environ.get("LOCAL_RANK", "0") == "0"


def _said_in_this_sweep(message: str) -> bool:
    """A sweep's runs share this file, so that one mistake gets one message."""
    if "PCNGD_REFUSALS" not in os.environ:
        return False
    with Path(os.environ["PCNGD_REFUSALS"]).open("a+", encoding="utf-8") as said:
        said.seek(0)
        known = ascii(message) in said.read().splitlines()
        print(ascii(message), file=said)
    return known
