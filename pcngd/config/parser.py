"""The command-line parser that all commands share."""

import argparse
import re
from typing import Any, NoReturn

from pcngd.config.options import Option, spelling
from pcngd.errors import BadInput


class Parser(argparse.ArgumentParser):
    """Refuses with one message, and no page of usage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **options})
        # So that an LR of -1e-3 is refused as a number, not as an unknown option.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$|nan$)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See --help.")


def add_option(parser: Any, name: str, option: Option) -> None:
    """It is None unless it is given."""
    help = described(option).replace("%", "%%")
    if name[0].isupper():
        parser.add_argument(name, help=option.help)
    elif option.alone is True:
        parser.add_argument(spelling(name), action=argparse.BooleanOptionalAction, help=help)
    elif option.alone:
        parser.add_argument(spelling(name), metavar="X", help=help, nargs="?", const=option.alone)
    else:
        parser.add_argument(spelling(name), metavar="X", help=help)


def described(option: Option) -> str:
    if option.default in (None, "") or option.alone is True:
        return option.help
    return f"{option.help} (default: {option.default})"
