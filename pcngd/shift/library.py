"""`pcngd.measure_shift`: the estimate on a user's own features."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from pcngd.config import checks
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice
from pcngd.shift.estimate import Shift, estimate
from pcngd.shift.sample import FEWEST_OF_A_CLASS, FEWEST_OF_A_SIDE, MOST_EXAMPLES, Side


def measure_shift(
    features_a: ArrayLike,
    labels_a: ArrayLike,
    features_b: ArrayLike,
    labels_b: ArrayLike,
    *,
    seed: int = 0,
    max_examples: int = MOST_EXAMPLES,
    noise_floor: bool = True,
) -> Shift:
    """Diversity and correlation shift (Ye et al., OoD-Bench, 2021) between two sets of labelled features.

    With p and q the sides' class-balanced distributions, T where both have mass and S where one alone has:

        diversity = ½ ∫_S |p − q|        correlation = ½ ∫_T √(pq) Σ_y |p(y|z) − q(y|z)|

    Both lie between 0 and 1, and swapping the sides changes nothing. docs/shift.md has the method and its limits.

    Args:
        features_a: The first side's features z, as an array, a tensor or a data frame with a row for each example.
        labels_a: Each row's class y, as whole numbers or as text.
        features_b: The second side's features, with the same columns.
        labels_b: Their classes, named as in `labels_a`.
        seed: The seed of the estimate. No global random state is used or changed.
        max_examples: The most examples that are used of each side. The largest classes are thinned first.
        noise_floor: Whether to repeat the estimate with the sides shuffled, which doubles the time.

    Returns:
        An object with these attributes:

        - `diversity` and `correlation`: the two estimates.
        - `diversity_interval` and `correlation_interval`: their 95% intervals. They leave out patterns that the
          classifiers fail to learn, and count a tail beyond odds of 10,000 to 1 as S.
        - `correlation_detection_limit`: a correlation shift below this often reads 0.
        - `noise_floor`: the same five attributes with the sides shuffled, or None.
        - `examples`: how many examples of each side were used.
        - `classes_left_out`: the classes that have fewer than 5 examples on one of the sides.

    Example:
        The feature equals the label on one side, and is its opposite on the other:

        >>> import pcngd
        >>> labels = np.arange(400) % 2
        >>> shift = pcngd.measure_shift(labels, labels, 1 - labels, labels, noise_floor=False)
        >>> round(shift.diversity, 1), round(shift.correlation, 1)
        (0.0, 1.0)
    """
    seed = checks.integer(0)(seed, "seed")
    most = checks.integer(FEWEST_OF_A_SIDE)(max_examples, "max_examples")
    xa, ya = _checked(features_a, labels_a, "a")
    xb, yb = _checked(features_b, labels_b, "b")
    if xa.shape[1] != xb.shape[1]:
        raise BadInput(f"features_a has {xa.shape[1]} columns and features_b {xb.shape[1]}; give both the same ones.")
    if ya.dtype.kind != yb.dtype.kind:
        raise BadInput("one of labels_a and labels_b holds text and the other numbers; give them alike.")
    names = np.union1d(ya, yb)
    first = Side("side a", xa, np.searchsorted(names, ya), np.ones(len(ya)))
    second = Side("side b", xb, np.searchsorted(names, yb), np.ones(len(yb)))
    shift = estimate((first, second), [str(name) for name in names], seed, most, noise_floor)
    tell_of_classes_left_out(shift)
    return shift


def tell_of_classes_left_out(shift: Shift) -> None:
    if shift.classes_left_out:
        notice(
            f"left out of both sides, for having under {FEWEST_OF_A_CLASS} examples on one: "
            f"the classes {some_of(shift.classes_left_out)}."
        )


def _checked(features: ArrayLike, labels: ArrayLike, side: str) -> tuple[np.ndarray, np.ndarray]:
    x = _array(features, f"features_{side}")
    y = _array(labels, f"labels_{side}")
    if x.dtype.kind not in "fiub" or x.ndim == 0 or x.size == 0:
        raise BadInput(f"features_{side} is {x.dtype} of shape {x.shape}; give numbers, with a row for each example.")
    if y.shape != (len(x),):
        raise BadInput(f"features_{side} has {len(x)} rows and labels_{side} shape {y.shape}; give one label for each.")
    x = x.reshape(len(x), -1)
    if not np.isfinite(x).all():
        row = np.isfinite(x).all(1).argmin()
        raise BadInput(f"features_{side} has NaN or infinity in row {row}; fill or remove such values.")
    if y.dtype.kind in "US":
        return x, y.astype(str)
    if y.dtype.kind not in "fiub" or not (np.isfinite(y) & (y == np.round(y.astype(float)))).all():
        raise BadInput(f"labels_{side} are neither all whole numbers nor all text; give each example its class.")
    return x, y.astype(np.int64)


def _array(values: ArrayLike, name: str) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise BadInput(f"the rows of {name} differ in length; give every example the same columns.") from None
    if array.dtype.kind != "O" or array.ndim == 0:
        return array
    # As from a data frame with text, or with columns of several types.
    if all(isinstance(value, str) for value in array.flat):
        return array.astype(str)
    try:
        return array.astype(float)
    except (TypeError, ValueError):
        raise BadInput(f"{name} mixes text, numbers or missing values; give one kind throughout.") from None
