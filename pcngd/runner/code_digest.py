"""A digest of a user's code: its instructions and the values that they read, but not its comments.

It is made from the bytecode, since a definition in a prompt or in `python -c` has no source to parse, and a file may
have changed since it was imported. Stored runs hold these digests, so what `_Description` yields must not change.
"""

import argparse
import dis
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import pcngd
from pcngd.algorithms import Algorithm
from pcngd.config.options import Option
from pcngd.networks.digest import PLAIN
from pcngd.store.names import short_digest

PACKAGE = Path(pcngd.__file__).resolve().parent
LIBRARIES = (sysconfig.get_path("stdlib"), str(PACKAGE))
# Packages may lie outside this interpreter's own folder: in the user's, the system's or a borrowed environment.
FOLDERS_OF_PACKAGES = {"site-packages", "dist-packages"}
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
HOLDERS = (list, tuple, deque, Mapping, partial, MethodType, property, staticmethod, classmethod, Option)

# From a function to the words that stand for it in place of its code, or to None.
StandIn = Callable[[FunctionType], str | None]


def code_digest(definition: object, stand_in: StandIn = lambda function: None, without: Iterable[object] = ()) -> str:
    """Library code counts by its name. The algorithms in `without` do not count, wherever the code refers to them."""
    description = list(_Description(stand_in).of(definition, set(map(id, without))))
    return f"{short_digest(description)} (Python {PYTHON})"


def is_users(definition: FunctionType | type | ModuleType) -> bool:
    if isinstance(definition, FunctionType):
        return not _is_installed(definition.__code__.co_filename)
    if isinstance(definition, ModuleType):
        file = getattr(definition, "__file__", None)
        return bool(file) and not _is_installed(str(file))
    module = sys.modules.get(definition.__module__)
    return module is None or definition.__module__ == "__main__" or is_users(module)


def _is_installed(file: str) -> bool:
    if file.startswith(LIBRARIES) or not FOLDERS_OF_PACKAGES.isdisjoint(Path(file).parts):
        return True
    return file.startswith(str(Path(torch.__file__).parent))  # a cluster's module, or a build from source


class _Description:
    """Flattens a definition into plain values. `seen` holds the ids of what is already described, against circles."""

    def __init__(self, stand_in: StandIn) -> None:
        self.stand_in = stand_in

    def of(self, value: Any, seen: set[int]) -> Iterator[Any]:
        if isinstance(value, PLAIN):
            yield value
        elif isinstance(value, Tensor | np.ndarray):
            yield value.tolist()
        elif isinstance(value, Number | np.generic | Enum | torch.dtype):
            yield repr(value)
        elif isinstance(value, SimpleNamespace | argparse.Namespace):
            yield from self.of(vars(value), seen)
        elif isinstance(value, set | frozenset):
            yield sorted(map(repr, value))
        elif isinstance(value, HOLDERS):
            yield from self._of_holder(value, seen)
        elif isinstance(value, FunctionType):
            yield from self._of_function(value, seen)
        elif isinstance(value, type):
            yield from self._of_class(value, seen)
        elif isinstance(value, Algorithm):
            yield from self._of_algorithm(value, seen)
        elif not isinstance(value, ModuleType):
            yield from self._of_object(value, seen)

    def _of_holder(self, holder: Any, seen: set[int]) -> Iterator[Any]:
        if id(holder) not in seen:
            for part in _parts(holder):
                yield from self.of(part, seen | {id(holder)})

    def _of_function(self, function: FunctionType, seen: set[int]) -> Iterator[Any]:
        words = self.stand_in(function)
        if words is not None:
            yield words
        elif not is_users(function):
            yield function.__name__
        elif id(function) not in seen:
            seen.add(id(function))
            cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
            yield from self.of([function.__defaults__, function.__kwdefaults__, cells], seen)
            yield from self._of_code(function.__code__, function.__globals__, seen)

    def _of_class(self, cls: type, seen: set[int]) -> Iterator[Any]:
        if not is_users(cls):
            yield cls.__name__
        elif id(cls) not in seen:
            seen.add(id(cls))
            for base in filter(is_users, cls.__mro__):
                members = {key: entry for key, entry in vars(base).items() if callable(entry) or key[:2] != "__"}
                yield from self.of(dict(sorted(members.items())), seen)

    def _of_algorithm(self, algorithm: Algorithm, seen: set[int]) -> Iterator[Any]:
        """Without its options' values, which name the run's folder."""
        if id(algorithm) in seen:
            return
        if is_users(type(algorithm)):
            yield from self.of(type(algorithm), seen)
        left_out = ("name", *algorithm.declared())
        yield from self.of({key: entry for key, entry in vars(algorithm).items() if key not in left_out}, seen)

    def _of_object(self, value: Any, seen: set[int]) -> Iterator[Any]:
        yield from self.of(getattr(value, "name", None) or type(value), seen)
        if is_users(type(value)) and id(value) not in seen:
            yield from self.of(getattr(value, "__dict__", None), seen | {id(value)})
        elif isinstance(value, nn.Module):
            yield repr(value)

    def _of_code(self, code: CodeType, global_names: dict[str, Any], seen: set[int]) -> Iterator[Any]:
        # Comments and docstrings move the offsets and the places of constants, so neither is used.
        instructions = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
        for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
            yield instruction.opname
            argument = instruction.argval
            if isinstance(argument, CodeType):
                yield from self._of_code(argument, global_names, seen)
            elif instruction.opname == "LOAD_GLOBAL" and argument in global_names:
                value = global_names[argument]
                if isinstance(value, ModuleType) and is_users(value) and following:  # as in `settings.POWER`
                    value = vars(value).get(following.argval)
                yield from self.of(value, seen)
            elif instruction.opcode in dis.hasjrel:
                yield sum(earlier.offset < argument for earlier in instructions)
            elif instruction.opname == "KW_NAMES":
                yield code.co_consts[instruction.arg or 0]
            else:
                yield from self.of(argument, seen)


def _parts(holder: Any) -> list[Any]:
    if isinstance(holder, list | tuple | deque):
        return list(holder)
    if isinstance(holder, Mapping):
        return [part for pair in holder.items() for part in pair]
    if isinstance(holder, partial):
        return [holder.func, holder.args, holder.keywords]
    if isinstance(holder, Option):
        return [holder.default]  # a run at the default does not name it
    if isinstance(holder, property):
        return [holder.fget]
    return [holder.__func__]
