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

    Features have a row for each example; labels are whole numbers or text. A correlation shift below the result's
    `correlation_detection_limit` often reads 0. The 95% intervals leave out patterns that the classifiers fail to
    learn, and count a tail beyond odds of 10,000 to 1 as S. See docs/shift.md.
    """
    seed, most = checks.integer(0)(seed, "seed"), checks.integer(FEWEST_OF_A_SIDE)(max_examples, "max_examples")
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
    x, y = _array(features, f"features_{side}"), _array(labels, f"labels_{side}")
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
