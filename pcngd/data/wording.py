"""Lists in messages about data. Users' text is quoted, so that control characters never reach a terminal."""

from collections.abc import Sequence

import numpy as np


def some_of(names: Sequence[str], most: int = 5) -> str:
    return _shortened(list(map(repr, names[:most])), len(names))


def class_sizes(names: Sequence[str], labels: np.ndarray, most: int = 12) -> str:
    counts = np.bincount(labels, minlength=len(names))
    largest = np.argsort(-counts, kind="stable")[:most]
    return _shortened([f"{names[number]!r} ({counts[number]:,})" for number in largest], len(names))


def _shortened(shown: list[str], total: int) -> str:
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")
