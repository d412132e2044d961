"""The algorithms. Each is one object, with its options, its step, its state and its measures.

These modules import torch only where they compute, so that `--help` can list their options at once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from importlib import import_module
from pkgutil import walk_packages
from typing import Any, ClassVar

from pcngd.config.options import Options


class Algorithm(Options):
    """Whatever it keeps in its attributes is its state, and is saved with each checkpoint."""

    kind: ClassVar[str]  # what its groups are: classes, clients or domains
    family: ClassVar[type[Options]]  # the options that all algorithms of its kind share
    unsaved: ClassVar[tuple[str, ...]] = ()  # attributes that it can make again after resuming
    name = "this algorithm"  # as registered
    run: Any = None  # what it may know of the run; each kind has its own

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        for name in dir(type(self)):  # a list in the class's body would be shared, and missed by checkpoints
            if isinstance(getattr(type(self), name), list | dict | set | deque) and not name.startswith("__"):
                setattr(self, name, deepcopy(getattr(self, name)))

    def start(self) -> None:
        """Called once `run` is set, before any step and before a stored state is loaded."""

    def measures(self) -> dict[str, Any]:
        """Numbers or lists for each measurement. A name without a slash goes under `rule/`."""
        return {}


def built_in() -> Iterator[type[Algorithm]]:
    for found in walk_packages(__path__, f"{__name__}."):
        for member in vars(import_module(found.name)).values():
            if isinstance(member, type) and issubclass(member, Algorithm) and member.__module__ == found.name:
                yield member
