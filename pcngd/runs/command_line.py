"""From a command line to `params`, and back."""

import argparse
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NoReturn

from pcngd.clients.settings import ClientSettings, check_client_settings
from pcngd.domains.settings import DomainSettings
from pcngd.errors import BadInput, choose
from pcngd.runs.settings import COMMON, FIELDS, POSITIONAL, Settings, check_params, spelling


class Parser(argparse.ArgumentParser):
    """Refuses with one message, and no page of usage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **options})
        # So that an LR of -1e-3 is refused as a number, not as an unknown option.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$|nan$)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See --help.")


def read_command_line(arguments: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    parser = Parser(prog="MainBlock.py", description="Trains one network with one rule. See docs/options.md.")
    sections: dict[str, Any] = {}
    for kind, title in ((ClientSettings, "clients (docs/clients.md)"), (DomainSettings, "domains (docs/domains.md)")):
        sections |= dict.fromkeys((one.name for one in fields(kind)), parser.add_argument_group(title))
    for name, declared in FIELDS.items():
        add = sections[name].add_argument if name in sections else parser.add_argument
        help, default, alone = (
            declared.metadata["help"],
            defaults.get(name, declared.default),
            declared.metadata["alone"],
        )
        if name in POSITIONAL:
            add(name, help=help)
        elif alone is True:
            add(spelling(name), action=argparse.BooleanOptionalAction, default=default, help=help)
        else:
            shown = help if default is None else f"{help} (default: {default})"
            optional: dict[str, Any] = {"nargs": "?", "const": alone} if alone else {}
            add(spelling(name), default=default, metavar="X", help=shown, **optional)
    given, extra = parser.parse_known_args(arguments)
    if extra and extra[0].startswith("--"):
        choose(extra[0].partition("=")[0], [spelling(name) for name in FIELDS if name not in POSITIONAL], "option")
    if extra:
        parser.error(f"unexpected argument {extra[0]!r}")
    settings = check_params({**defaults, **vars(given)})
    spelled = {word.partition("=")[0] for word in arguments}
    check_client_settings(settings, [name for name in FIELDS if spelling(name) in spelled])
    return asdict(settings)


def command_for(settings: Settings) -> str:
    """Spells out every option of MainBlock.py, so that it holds whatever the defaults there become."""
    words = ["python3", "MainBlock.py"]
    for name, value in asdict(settings).items():
        if name not in COMMON and value == FIELDS[name].default:
            continue
        if name in POSITIONAL:
            words.append(f"./{value}" if str(value).startswith("-") else str(value))
        elif isinstance(value, bool):
            words += [spelling(name)] if value else []
        elif value is not None:
            words += [f"{spelling(name)}={value}"] if str(value).startswith("-") else [spelling(name), str(value)]
    return shlex.join(words)
