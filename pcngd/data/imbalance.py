"""How many training examples each class keeps."""

import numpy as np

from pcngd.errors import notice

# So that 5000·100⁻¹ is 50, whichever way the power rounds.
ROUNDING = 1 + 1e-12


def kept_counts(available: np.ndarray, ratio: float | None, profile: str, majority: int | None) -> np.ndarray:
    first = min(int(available[0]), majority or int(available[0]))
    if ratio is None:
        return (available * first // available[0]).clip(min=1)
    classes = np.arange(len(available))
    if profile == "exp":
        shares = ratio ** (-classes / classes[-1])
    else:
        shares = np.where(classes < len(classes) - len(classes) // 2, 1, 1 / ratio)

    def counts(size: int) -> np.ndarray:
        return np.floor(size * shares * ROUNDING).astype(np.int64).clip(min=1)

    if (counts(first) > available).any():
        first = int((available / shares).min() * ROUNDING)
        notice(f"the later classes are too small for --imbalance {ratio:g}, so class 0 is cut to {first:,} examples.")
    if first < ratio:
        notice(f"class 0 has {first:,} examples and each class keeps one, so the ratio is {first}, not {ratio:g}.")
    return np.minimum(counts(first), available)
