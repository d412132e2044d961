"""An entry of LOSSES, OPTIMIZERS or SCHEDULES, with the values that a run gives to its options.

An entry's options are those of its arguments that have a number as their default. They are written after its name,
in their order or by name: `focal:1.5`, or `RMSprop:eps=1e-6`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pcngd.config import checks
from pcngd.errors import BadInput, choose

# An option with one of these annotations is checked by it.
NotNegative = Annotated[float, checks.not_negative]
BelowOne = Annotated[float, checks.below_one]

# What the run hands to an entry that has an argument of that name. These are no options.
SUPPLIED = ("lr", "momentum", "weight_decay", "steps_per_epoch", "horizon", "head")


@dataclass(frozen=True)
class Entry:
    name: str
    definition: Any  # as it stands in the table
    options: dict[str, float]

    def __str__(self) -> str:
        """With all its options, so that a run's folder does not depend on their defaults."""
        values = ",".join(map(str, self.options.values()))
        return f"{self.name}:{values}".removesuffix(":")

    def takes(self, argument: str) -> bool:
        return argument in _arguments(self.definition)

    def bound(self, function: Callable[..., Any], **supplied: Any) -> Callable[..., Any]:
        """One of the entry's functions, with the options and the supplied values for which it has an argument."""
        arguments = inspect.signature(function).parameters
        values = {name: value for name, value in (supplied | self.options).items() if name in arguments}
        return partial(function, **values)


def chosen_entry(given: str, table: Mapping[str, Any], flag: str) -> Entry:
    """The entry that `NAME` or `NAME:VALUES` asks for. `flag` is the run's option, such as --loss."""
    name, colon, listed = given.partition(":")
    try:
        name = choose(name, table, flag.lstrip("-"))
    except BadInput as error:
        raise BadInput(f"{error} For one of your own, give --define FILE.") from None
    if not callable(table[name]):
        raise BadInput(f"{flag} {name} is a {type(table[name]).__name__} in its table; put a function there.")
    declared = {key: argument for key, argument in _arguments(table[name]).items() if _is_option(argument)}
    values = {key: argument.default for key, argument in declared.items()}
    words = listed.split(",") if colon else []
    if len(words) > len(declared):
        takes = ", ".join(declared) or "no number"
        raise BadInput(f"{flag} {name} takes {takes}; leave out {','.join(words[len(declared) :])!r}.")
    for key, word in zip(declared, words, strict=False):
        if "=" in word:
            key, _, word = word.partition("=")
            key = choose(key, declared, f"option of {name}")
        values[key] = _checked(word, declared[key], f"{key} in {flag} {name}")
    return Entry(name, table[name], values)


def _arguments(definition: Any) -> dict[str, inspect.Parameter]:
    """An entry that consists of several functions lists them in `functions`."""
    functions = getattr(definition, "functions", [definition])
    return {name: argument for part in functions for name, argument in inspect.signature(part).parameters.items()}


def _is_option(argument: inspect.Parameter) -> bool:
    return type(argument.default) in (int, float) and argument.name not in SUPPLIED


def _checked(word: str, argument: inspect.Parameter, name: str) -> float:
    check: Any = next(filter(callable, getattr(argument.annotation, "__metadata__", ())), checks.finite)
    value: float = check(word, name)
    if isinstance(argument.default, int) and float(value).is_integer():
        return int(value)
    return value
