"""From a command line to `params`, and back."""

import argparse
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pcngd import algorithms
from pcngd.config.options import Option, spelling
from pcngd.config.parser import Parser, add_option
from pcngd.runner.settings import GROUPS, OLD_NAMES, POSITIONAL, SHARED, Settings

NO_DEFAULTS = "--no-defaults"
TITLES = ("the run", "data", "the network", "the step", "measuring", "the machine")


@cache
def sections() -> dict[str, dict[str, Option]]:
    """All options that come with pcngd, but for the positional ones, under their headings."""
    found = {title: group.declared() for title, group in zip(TITLES, GROUPS, strict=True)}
    for algorithm in algorithms.built_in():
        if hasattr(algorithm, "kind"):
            own = found.setdefault(f"algorithms on {algorithm.kind}", algorithm.family.declared())
            own |= algorithm.declared()
    return {title: {name: one for name, one in own.items() if name not in POSITIONAL} for title, own in found.items()}


def wants_listing(arguments: Sequence[str]) -> list[str] | None:
    """The files to define first, if the names are asked for. Plain --help is not: it must not wait for torch."""
    parser = Parser(add_help=False)
    parser.add_argument("--define", action="append", default=[])
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--help", "-h", action="store_true")
    given = parser.parse_known_args(arguments)[0]
    return list(given.define) if given.list or (given.help and given.define) else None


def read_command_line(arguments: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the shared options' values. An algorithm's own wait until the registries are there."""
    parser = Parser(prog="MainBlock.py", description="Trains one network with one rule. See docs/options.md.")
    for name in POSITIONAL:
        add_option(parser, name, SHARED[name])
    parser.add_argument(
        "--list", action="store_true", help="name all data sets, networks, algorithms and their options"
    )
    parser.add_argument(NO_DEFAULTS, action="store_true", help="ignore DEFAULTS in MainBlock.py")
    parser.add_argument("--define", action="append", metavar="FILE", help=SHARED["define"].help)
    known = {"help", "list", "no_defaults", "define", *OLD_NAMES}
    for title, options in sections().items():
        section = parser.add_argument_group(title)
        for name in [name for name in options if name not in known]:
            shown = replace(options[name], default=defaults.get(name, options[name].default))
            add_option(section, name, shown, *(old for old, new in OLD_NAMES.items() if new == name))
            known |= {name, f"no_{name}"} if options[name].alone is True else {name}
    for word in arguments:  # perhaps an option of a user's own algorithm
        flag = re.match(r"--([^=]+)", word)
        if flag and " " not in flag[1] and flag[1].replace("-", "_") not in known:
            parser.add_argument(flag[0], nargs="?", const=True, help=argparse.SUPPRESS)
            known.add(flag[1].replace("-", "_"))
    given = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value is not None}
    del given["list"]
    params = given if given.pop("no_defaults") else {**defaults, **given}
    return {name: SHARED[name].checked(name, value) if name in SHARED else value for name, value in params.items()}


def command_for(settings: Settings) -> str:
    """Spells out every option that acts, and holds whatever DEFAULTS becomes."""
    values = {name: value for name, _, value in settings.active() if name not in ("accept_edits", "pause_at")}
    positional = [str(settings.values()[name]) for name in POSITIONAL]
    words = [f"./{word}" if word.startswith("-") else word for word in positional]
    for name, value in values.items():
        for one in [] if name in POSITIONAL or value is None else value if isinstance(value, list) else [value]:
            if one is False:
                words += [f"{spelling(name)}=false"] if settings.defaults[name] else []
            elif one is True:
                words.append(spelling(name))
            else:
                words += [f"{spelling(name)}={one}"] if str(one).startswith("-") else [spelling(name), str(one)]
    return shlex.join(["python3", "MainBlock.py", *words, NO_DEFAULTS])
