"""From the caller's labels to the groups of one batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.gradients.groups import Groups, groups_on_host

FEW_GROUPS = 32
IGNORED = -100  # torch's mark for a target that does not count
MOST_GROUPS = 2**27  # `norms` has an entry for each


@dataclass(frozen=True)
class Membership:
    """An ignored example still goes through the model, as in torch. It sits in the first group, and adds nothing."""

    ids: Tensor  # each example's place in `numbers`
    numbers: np.ndarray  # the caller's, rising: those that are present, or all if the ids stay on a device
    count: int  # of all possible numbers
    ignored: Tensor | None  # None: the host knows that no example is

    def sizes(self) -> Tensor:
        counted = torch.ones_like(self.ids) if self.ignored is None else (~self.ignored).long()
        return self.ids.new_zeros(len(self.numbers)).index_add_(0, self.ids, counted)

    def for_engine(self, device: torch.device) -> Groups:
        return groups_on_host(self.ids.numpy(), device) if self.ids.is_cpu else Groups(self.ids.to(device), self.count)


def labels_of(targets: Any, groups: Any, has_default_loss: bool) -> Tensor:
    """Each example's group number, or IGNORED."""
    if groups is None:
        return _checked(targets, "targets")
    labels = _checked(groups, "groups")
    are_classes = has_default_loss and isinstance(targets, Tensor) and targets.shape == labels.shape
    if are_classes and targets.device == labels.device:
        return labels.masked_fill(targets.long() == IGNORED, IGNORED)
    return labels


def membership_of(labels: Tensor, count: int | None, may_stay_on_device: bool) -> Membership:
    # With more groups than examples, work for the absent ones would cost far more than one wait.
    if count is not None and count <= max(len(labels), FEW_GROUPS) and not labels.is_cpu and may_stay_on_device:
        ignored = labels == IGNORED
        return Membership(labels.masked_fill(ignored, 0), np.arange(count), count, ignored)
    values = labels.cpu().numpy()
    is_ignored = values == IGNORED
    has_ignored = is_ignored.any()
    if has_ignored:
        values = np.where(is_ignored, 0 if is_ignored.all() else values[~is_ignored].min(), values)
    numbers, ids = np.unique(values, return_inverse=True)
    _check_range(int(numbers[0]), int(numbers[-1]), count)
    count = count or int(numbers[-1]) + 1
    return Membership(torch.from_numpy(ids), numbers, count, torch.from_numpy(is_ignored) if has_ignored else None)


def _checked(labels: Any, name: str) -> Tensor:
    fix = "pass groups=, a tensor with one integer for each example"
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} of type {type(labels).__name__} cannot name the groups; {fix}") from None
    if labels.numel() == 0:
        raise ValueError("the batch is empty; pass at least one example")
    if labels.ndim != 1 or labels.is_floating_point():
        raise ValueError(f"{name} of shape {tuple(labels.shape)} and type {labels.dtype} cannot name the groups; {fix}")
    return labels.long()


def _check_range(lowest: int, highest: int, count: int | None) -> None:
    if lowest < 0:
        raise ValueError(f"group {lowest} is negative; number the groups from 0, and mark ignored examples with -100")
    if max(highest, count or 0) > MOST_GROUPS:
        raise ValueError(f"groups are numbered up to {MOST_GROUPS:,}; renumber them with unique(return_inverse=True)")
    if count is not None and highest >= count:
        raise ValueError(f"group {highest} does not fit num_groups={count}; raise it to {highest + 1} or more")
