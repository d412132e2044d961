"""From the caller's labels to the groups of one batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import Loss

IGNORED = -100  # torch's mark for a target that does not count
MOST_GROUPS = 2**27  # `norms` has an entry for each


@dataclass(frozen=True)
class Membership:
    """An ignored example still goes through the model, as in torch. It sits in the first group, and adds nothing."""

    numbers: np.ndarray  # the caller's numbers of the groups that are present, in rising order
    sizes: np.ndarray  # of those groups, without the ignored examples
    ids: np.ndarray  # each example's index in `numbers`
    ignored: Tensor | None  # True for each ignored example; None if there is none


def labels_of(targets: Any, groups: Any, loss: Loss | None) -> Tensor:
    """Each example's group number, or IGNORED."""
    if groups is None:
        labels = _checked(targets, "targets")
        targets = labels
    else:
        labels = _checked(groups, "groups")
    if loss is None and groups is not None:
        ignore_index = IGNORED
    elif isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        ignore_index = loss.ignore_index
    else:
        return labels
    if isinstance(targets, Tensor) and targets.shape == labels.shape and targets.device == labels.device:
        return labels.masked_fill(targets.long() == ignore_index, IGNORED)
    return labels


def membership_of(labels: Tensor, num_groups: int | None) -> Membership:
    """Reads the labels back from their device."""
    values = labels.cpu().numpy()
    counted = values
    ignored = None
    if values.min() < 0:
        is_ignored = values == IGNORED
        counted = values[~is_ignored]
        ignored = torch.from_numpy(is_ignored)
        values = np.where(is_ignored, min(counted, default=0), values)
        if values.min() < 0:
            raise ValueError(
                f"group {values.min()} is negative; number the groups from 0, and mark ignored examples with -100"
            )
    _check_highest(int(values.max()), num_groups)
    numbers = np.bincount(values).nonzero()[0]
    sizes = np.bincount(counted, minlength=1)[numbers]
    return Membership(numbers, sizes, numbers.searchsorted(values), ignored)


def _checked(labels: Any, name: str) -> Tensor:
    fix = "pass groups=, a tensor with one integer for each example"
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} of type {type(labels).__name__} cannot name the groups; {fix}") from None
    if labels.numel() == 0:
        raise ValueError("the batch is empty; pass at least one example")
    if labels.ndim == 0 or labels.is_floating_point():
        raise ValueError(f"{name} of shape {tuple(labels.shape)} and type {labels.dtype} cannot name the groups; {fix}")
    if labels.numel() > len(labels):
        raise ValueError(
            f"{name} of shape {tuple(labels.shape)} hold several labels for each example. For one group for each "
            f"example, {fix}. For classes of tokens or pixels, pass groups=targets.flatten() and a loss= that flattens "
            "the logits and returns one value for each token or pixel. That is exact, but takes a backward pass for "
            "each class, since such classes lie inside one example."
        )
    return labels.flatten().long()


def _check_highest(highest: int, num_groups: int | None) -> None:
    if max(highest, num_groups or 0) > MOST_GROUPS:
        raise ValueError(f"groups are numbered up to {MOST_GROUPS:,}; renumber them with unique(return_inverse=True)")
    if num_groups is not None and highest >= num_groups:
        raise ValueError(f"group {highest} does not fit num_groups={num_groups}; raise it to {highest + 1} or more")
