"""How a setting is declared: once, with its default, its check, its help and its place in the run folder's name."""

from dataclasses import field
from typing import Any

from pcngd.runs.checks import Check

# The part of the run folder's path that names a setting. Settings without one do not change the result.
DATA, NETWORK, RULE = "data", "network", "rule"


def setting(default: Any, check: Check, help: str, named_in: str | None = None, alone: Any = None) -> Any:
    """`alone` is the value of an option that is given without one."""
    return field(default=default, metadata={"check": check, "help": help, "named_in": named_in, "alone": alone})


def option(name: str) -> str:
    return "--" + name.replace("_", "-")
