"""An option is declared once, with its default, its check, its help and its place in the run folder's name."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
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
        if self.alone is not None and isinstance(value, bool):
            value = self.alone if value else False if self.alone is True else None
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
    """A class attribute that users set as `--its-name`. Without `check`, it takes values of its default's type."""
    by_type = {
        bool: checks.switch,
        int: checks.integer(-checks.LARGEST_INTEGER),
        float: checks.finite,
        str: checks.text,
    }
    check = check or by_type.get(type(default), checks.finite)
    return Option(default, help, check, named_in, True if check is checks.switch else alone, only, tuned)


class Options:
    """Its class attributes declare options, and an instance holds their values under the same names."""

    def __init__(self, **values: Any) -> None:
        declared = self.declared()
        for name in values.keys() - declared.keys():
            raise TypeError(f"{type(self).__name__} has no option {name!r}; declare it with option()")
        for name, one in declared.items():
            setattr(self, name, values.get(name, one.default))

    @classmethod
    def declared(cls) -> dict[str, Option]:
        found: dict[str, Option] = {}
        for base in reversed(cls.__mro__):
            for name, value in vars(base).items():
                if isinstance(value, Option):
                    found[name] = value
                else:
                    found.pop(name, None)  # a subclass has fixed it
        return found

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declared()}

    def replaced(self, **values: Any) -> Self:
        changed = copy(self)
        vars(changed).update(values)
        return changed

    def check(self, others: Mapping[str, Any]) -> None:
        """Refuses values that do not go together. `others` holds all of the run's options by name."""


def spelling(name: str) -> str:
    """The nine positional arguments begin with a capital."""
    return name if name[0].isupper() else "--" + name.replace("_", "-")
