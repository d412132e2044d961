"""What made a run: the commit, and digests that change with a user's definitions but not with their comments."""

import argparse
import dis
import hashlib
import subprocess
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import pcngd
from pcngd.algorithms import Algorithm
from pcngd.config.options import Option
from pcngd.errors import BadInput, notice
from pcngd.gradients.independence import trial

PACKAGE = Path(pcngd.__file__).resolve().parent
LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")} | {str(PACKAGE)})
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
HOLDERS = (list, tuple, deque, Mapping, partial, MethodType, property, staticmethod, classmethod, Option)


def commit() -> str | None:
    """Of the checkout that pcngd runs from; None once it is installed."""
    if (PACKAGE.parent / ".git").exists():
        with suppress(OSError):
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(describe, cwd=PACKAGE.parent, capture_output=True, text=True).stdout.strip() or None
    return None


def network_digest(model: nn.Module, shape: tuple[int, ...]) -> str:
    """Of what a new network does: its layers' calls in training, and the spread of its weights to two digits.

    So it outlasts a tidying of the code, ours or the user's.
    """
    tensors = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
    spreads = [(name, *one.shape, f"{one.double().square().mean().sqrt():.2g}") for name, one in tensors.items()]
    # A network that cannot take these inputs is refused, with the cause, when it meets the real ones.
    with suppress(RuntimeError, AssertionError, ValueError), trial(model), _Calls() as calls:
        model(torch.linspace(-1, 1, 2 * int(np.prod(shape))).view(2, *shape))
    return _digest([spreads, [parameter.requires_grad for parameter in model.parameters()], calls.calls])


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    return _digest([hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in weights.values()])


def code_digest(definition: object) -> str:
    """Of a user's instructions and the values that they read. Library code counts by its name."""
    return f"{_digest(list(_described(definition, set())))} (Python {PYTHON})"


def surroundings_digest(algorithm: Algorithm) -> str:
    """Of what it reads outside its own attributes. A checkpoint holds none of that, so training must not change it."""
    return code_digest([type(algorithm), *(one for one in vars(algorithm).values() if isinstance(one, FunctionType))])


def check_unedited(stored: Mapping[str, str], now: Mapping[str, str], folder: Path, accept_edits: bool) -> None:
    """Runs stored without a digest pass. A measure decides nothing, so its edit only gets a warning."""
    for what in (what for what in now if stored.get(what, now[what]) != now[what]):
        if stored[what].partition(" ")[2] != now[what].partition(" ")[2]:
            notice(f"{folder} began under another version of Python, so an edit of {what} would not show.")
        elif accept_edits or what.startswith("the measure"):
            notice(f"{what} has been edited since {folder} began.", "warning")
        else:
            raise BadInput(
                f"{what} has been edited since {folder} was run. Restore it, give the new one another name or "
                "FolderName, or add --accept-edits to go on all the same."
            )


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if isinstance(output, Tensor | tuple) and not isinstance(output, torch.Size):
            self.calls.append([getattr(func, "__name__", ""), _outline([*args, *(kwargs or {}).values()])])
        return output


def _outline(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_outline(entry) for entry in value]
    if isinstance(value, Tensor):
        return list(value.shape)
    return value if isinstance(value, PLAIN) else None


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def _described(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, PLAIN):
        yield value
    elif isinstance(value, Tensor | np.ndarray):
        yield value.tolist()
    elif isinstance(value, Number | np.generic | Enum | torch.dtype):
        yield repr(value)
    elif isinstance(value, SimpleNamespace | argparse.Namespace):
        yield from _described(vars(value), seen)
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, HOLDERS):
        if id(value) not in seen:
            for part in _parts(value):
                yield from _described(part, seen | {id(value)})
    elif isinstance(value, FunctionType | type):
        if id(value) not in seen and _is_users(value):
            seen.add(id(value))
            yield from _function(value, seen) if isinstance(value, FunctionType) else _class(value, seen)
        elif not _is_users(value):
            yield value.__name__
    elif isinstance(value, Algorithm):
        yield from _described(type(value), seen) if _is_users(type(value)) else ()
        own = {key: entry for key, entry in vars(value).items() if key not in ("name", *value.declared())}
        yield from _described(own, seen)
    elif not isinstance(value, ModuleType):
        yield from _described(getattr(value, "name", None) or type(value), seen)
        if _is_users(type(value)) and id(value) not in seen:
            yield from _described(getattr(value, "__dict__", None), seen | {id(value)})
        elif isinstance(value, nn.Module):
            yield repr(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Option):
        return [value.default]  # a run at the default does not name it
    return [value.fget] if isinstance(value, property) else [value.__func__]


def _is_users(definition: FunctionType | type) -> bool:
    if isinstance(definition, FunctionType):
        return not definition.__code__.co_filename.startswith(LIBRARIES)
    module = sys.modules.get(definition.__module__)  # that of a --define file is gone
    if module is None or definition.__module__ == "__main__":
        return True
    return _is_users_module(module)


def _is_users_module(module: ModuleType) -> bool:
    return not (getattr(module, "__file__", None) or LIBRARIES[0]).startswith(LIBRARIES)


def _class(cls: type, seen: set[int]) -> Iterator[Any]:
    for base in filter(_is_users, cls.__mro__):
        members = {key: entry for key, entry in vars(base).items() if callable(entry) or not key.startswith("__")}
        yield from _described(dict(sorted(members.items())), seen)


def _function(function: FunctionType, seen: set[int]) -> Iterator[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
    yield from _described([function.__defaults__, function.__kwdefaults__, cells], seen)
    yield from _code(function.__code__, function.__globals__, seen)


def _code(code: CodeType, names: dict[str, Any], seen: set[int]) -> Iterator[Any]:
    instructions = [one for one in dis.get_instructions(code) if one.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [one.offset for one in instructions]
    for one, following in zip(instructions, [*instructions[1:], None], strict=True):
        yield one.opname
        if isinstance(one.argval, CodeType):
            yield from _code(one.argval, names, seen)
        elif one.opname == "LOAD_GLOBAL" and one.argval in names:
            value = names[one.argval]
            if isinstance(value, ModuleType) and _is_users_module(value) and following:  # as in `settings.POWER`
                value = vars(value).get(following.argval)
            yield from _described(value, seen)
        elif one.opcode in dis.hasjrel:
            yield sum(offset < one.argval for offset in offsets)
        elif one.opname == "KW_NAMES":
            yield code.co_consts[one.arg or 0]
        else:
            yield from _described(one.argval, seen)
