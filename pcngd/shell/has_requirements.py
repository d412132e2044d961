"""Exits with 0 if this interpreter has all that the given requirements files ask for. It imports none of it."""

import re
import sys
from importlib.metadata import version
from pathlib import Path


def numbers(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)[:3]]


if __name__ == "__main__":
    wanted = "\n".join(Path(file).read_text() for file in sys.argv[1:])
    lines = re.findall(r"^(\w[\w-]*)(?:>=([\d.]+))?", wanted, re.MULTILINE)
    sys.exit(sys.version_info[:2] < (3, 11) or any(numbers(version(name)) < numbers(least) for name, least in lines))
