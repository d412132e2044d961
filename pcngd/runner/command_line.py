"""From a command line to `params`, and back."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from pcngd.config.checks import places
from pcngd.config.options import spelling
from pcngd.config.parser import Parser, add_option
from pcngd.errors import say
from pcngd.runner.help import help_text, options_by_topic
from pcngd.runner.settings import POSITIONAL, SHARED, Settings

NO_DEFAULTS = "--no-defaults"
NOT_REPEATED = ("accept_edits", "pause_at")  # they concern one call, and not the run


def wants_listing(arguments: Sequence[str]) -> bool:
    """Whether the tables' names are asked for. Plain --help does not ask for them: it must not wait for torch."""
    given = _requests(arguments)
    return bool(given.list or (given.help is not False and given.define))


def define_files(arguments: Sequence[str], defaults: Mapping[str, Any]) -> list[str]:
    return places(_requests(arguments).define or defaults.get("define") or [], "--define")


def read_command_line(arguments: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the shared options' values. An algorithm's own wait until the tables are there."""
    topic = _requests(arguments).help
    if topic is not False:
        say(help_text(topic, defaults))
        raise SystemExit(0)
    parsed = vars(_parser(arguments).parse_args(arguments))
    params = {name: value for name, value in parsed.items() if value is not None}
    if not params.pop("no_defaults"):
        params = {**defaults, **params}
    for name, value in params.items():
        if name in SHARED:
            params[name] = SHARED[name].checked(name, value)
    return params


def command_for(settings: Settings) -> str:
    """Spells out every option that acts, and holds whatever DEFAULTS becomes."""
    words = [str(settings.values()[name]) for name in POSITIONAL]
    words = [re.sub("^-", "./-", word) for word in words]  # a folder that begins like an option
    for name, _, value in settings.active():
        if name not in (*POSITIONAL, *NOT_REPEATED):
            words += _option_words(spelling(name), value, settings.defaults[name])
    return shlex.join(["python3", "MainBlock.py", *words, NO_DEFAULTS])


def _option_words(flag: str, value: Any, default: Any) -> list[str]:
    if value is None or (value is False and not default):
        return []
    if isinstance(value, list):
        return [word for entry in value for word in _option_words(flag, entry, default)]
    if value is True:
        return [flag]
    if value is False:
        is_built_in = any(flag == spelling(name) for options in options_by_topic().values() for name in options)
        return [f"--no-{flag[2:]}" if is_built_in else f"{flag}=false"]
    if str(value).startswith("-"):
        return [f"{flag}={value}"]
    return [flag, str(value)]


def _requests(arguments: Sequence[str]) -> Any:
    parser = Parser(add_help=False)
    parser.add_argument("--define", action="append", default=[])
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--help", "-h", nargs="?", default=False)
    return parser.parse_known_args(arguments)[0]


def _parser(arguments: Sequence[str]) -> Parser:
    parser = Parser(prog="MainBlock.py", add_help=False)
    for name in POSITIONAL:
        add_option(parser, name, SHARED[name])
    parser.add_argument(NO_DEFAULTS, action="store_true")
    parser.add_argument("--define", action="append")
    known = {"no_defaults", "define"}
    for options in options_by_topic().values():
        for name, option in options.items():
            if name not in known:
                add_option(parser, name, option)
            known.add(name)
            if option.alone is True:
                known.add(f"no_{name}")
    # Any other flag may be an option of a user's own algorithm, which only the tables can tell.
    for word in arguments:
        flag = re.match(r"--([^= ]+)(?==|$)", word)
        if flag and flag[1].replace("-", "_") not in known:
            parser.add_argument(flag[0], nargs="?", const=True)
            known.add(flag[1].replace("-", "_"))
    return parser
