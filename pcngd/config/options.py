"""An option is declared once, with its default, its check, its help and its place in the run folder's name."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from pcngd.config import checks
from pcngd.config.checks import Check

# The part of the run folder's path that names an option. Options without one do not change the result.
DATA, NETWORK, RULE = "data", "network", "rule"


@dataclass(frozen=True)
class Only:
    """When an option can act. `holds` gets all of a run's options by name."""

    purpose: str  # completes "… is for"
    holds: Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    check: Check
    named_in: str | None
    alone: Any  # its value when it is given without one
    only: Only | None
    tuned: bool  # the report chooses among its values on validation data, as it does among learning rates

    def checked(self, name: str, value: Any) -> Any:
        """None stands for the default."""
        if isinstance(value, bool) and self.alone is not None and self.alone is not True:
            value = self.alone if value else None
        return self.default if value is None else self.check(value, spelling(name))


def option(
    default: Any,
    help: str = "",
    check: Check | None = None,
    *,
    named_in: str | None = RULE,
    alone: Any = None,
    only: Only | None = None,
    tuned: bool = False,
) -> Any:
    """Declares a class attribute of an algorithm that users set as `--its-name`, or as a key of `params`.

    Args:
        default: Its value unless it is given.
        help: What `--list` and `--help` say about it.
        check: From a value or its text, and the option's name, to the value; it raises a ValueError for a bad one.
            Without it, the option takes values of its default's type.
        named_in: The part of the run folder's path that names a value other than the default. None is for an option
            that does not change the result.
        alone: Its value when it is given without one.
        only: The runs on which it can act. On others it is ignored, with a notice.
        tuned: Whether the report chooses among its values on validation data. Otherwise each value is a method.

    Example:
        >>> class Tempered(Options):
        ...     power = option(0.5, "the power of the norm by which a class's gradient is divided", tuned=True)
        >>> Tempered().power, Tempered(power=0.25).power
        (0.5, 0.25)
    """
    by_type = {
        bool: checks.switch,
        int: checks.integer(-checks.LARGEST_INTEGER),
        float: checks.finite,
        str: checks.text,
    }
    check = check or by_type.get(type(default), checks.finite)
    if check is checks.switch:
        alone = True
    return Option(default, help, check, named_in, alone, only, tuned)


class Options:
    """Its class attributes declare options, and an instance holds their values under the same names."""

    def __init__(self, **values: Any) -> None:
        declared = self.declared()
        for name in values.keys() - declared.keys():
            raise TypeError(f"{type(self).__name__} has no option {name!r}; declare it with option()")
        for name, declaration in declared.items():
            setattr(self, name, values.get(name, declaration.default))

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return dict(_declared_by(cls))  # type: ignore[arg-type]

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declared()}

    def replaced(self, **values: Any) -> Self:
        changed = copy(self)
        vars(changed).update(values)
        return changed

    def check(self, others: Mapping[str, Any]) -> None:
        """Refuses values that do not go together. `others` holds all of the run's options by name."""


@lru_cache(maxsize=256)
def _declared_by(group: type) -> dict[str, Option]:
    found: dict[str, Option] = {}
    for base in reversed(group.__mro__):
        for name, value in vars(base).items():
            if isinstance(value, Option):
                found[name] = value
            else:
                found.pop(name, None)  # a subclass has fixed it
    return found


def spelling(name: str) -> str:
    """The nine positional arguments begin with a capital."""
    return name if name[0].isupper() else "--" + name.replace("_", "-")
