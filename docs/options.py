"""Writes docs/options.md from the options' declarations: python -m docs.options"""

from pathlib import Path

from benchmarks.tables import markdown
from pcngd.config.options import Option, spelling
from pcngd.runner.command_line import sections

PAGE = Path(__file__).with_suffix(".md")
HEAD = """<!-- Made by `python -m docs.options`; edit the declarations, not this page. -->
# Options

These go to `MainBlock.py`, or after the replicas of [a sweep](sweeps.md). `DEFAULTS`, at the top of `MainBlock.py`,
changes their defaults. One that cannot act, such as `--refresh` under SGD, gets a notice and names no new folder.
"""


def cells(name: str, option: Option) -> list[str]:
    has_default = option.default not in (None, "") and option.alone is not True
    return [f"`{spelling(name)}`", option.help + (f"; default: {option.default}" if has_default else "")]


def page() -> str:
    parts, listed = [HEAD], set()
    for title, options in sections().items():
        rows = [cells(name, option) for name, option in options.items() if name not in listed]
        parts.append(f"## {title.capitalize()}\n\n{markdown(['option', 'meaning'], rows)}\n")
        listed |= options.keys()
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
