"""Lists in messages about data. Users' text is quoted, so that control characters never reach a terminal."""

import shlex
from collections.abc import Callable, Sequence

import numpy as np


def some_of(names: Sequence[str], most: int = 5, show: Callable[[str], str] = repr) -> str:
    return _shortened(list(map(show, names[:most])), len(names))


def class_sizes(names: Sequence[str], labels: np.ndarray, most: int = 12) -> str:
    counts = np.bincount(labels, minlength=len(names))
    largest = np.argsort(-counts, kind="stable")[:most]
    return _shortened([f"{names[number]!r} ({counts[number]:,})" for number in largest], len(names))


def listing(option: str, groups: Sequence[Sequence[str]], names: Sequence[str], first: int) -> str:
    """An option to paste into a shell. A name that would break the list goes by its position, counted from `first`."""

    def word(name: str) -> str:
        if name.isprintable() and not {",", "+"} & set(name):
            return name
        position = str(first + names.index(name))
        return f"0{position}" if position in names else position

    words = ",".join("+".join(map(word, group)) for group in groups)
    return f"{option}{'=' if words.startswith('-') else ' '}{shlex.quote(words)}"


def _shortened(shown: list[str], total: int) -> str:
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")
