"""`python -m pcngd COMMAND`: what can be done with a folder of runs, and with data."""

import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from pcngd.config.parser import Parser
from pcngd.errors import choose, exit_status

# Each function takes the arguments after its name, and is imported only when it is called.
COMMANDS = {
    "report": ("pcngd.report.command:command", "tables and figures from a folder of runs"),
    "status": ("pcngd.cli.status:command", "where a sweep stands"),
    "drop": ("pcngd.cli.status:drop", "give up planned runs that have not finished"),
    "tensorboard": ("pcngd.cli.board:command", "TensorBoard, with short names for the runs"),
    "predict": ("pcngd.cli.predict:command", "apply a trained network to new inputs"),
    "shift": ("pcngd.shift.command:command", "diversity and correlation shift between domains"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _dispatch(list(sys.argv[1:] if arguments is None else arguments)))


def _dispatch(arguments: list[str]) -> None:
    parser = Parser(prog="python -m pcngd", epilog="Each command has its own --help.")
    parser.add_argument("COMMAND", help="; ".join(f"{name}: {purpose}" for name, (_, purpose) in COMMANDS.items()))
    function, _ = COMMANDS[choose(parser.parse_args(arguments[:1]).COMMAND, COMMANDS, "command")]
    resolve_name(function)(arguments[1:])
