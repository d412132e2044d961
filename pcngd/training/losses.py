"""The long-tail losses. Each gives one value for each example."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.gradients.gradient import Loss, cross_entropy
from pcngd.networks.heads import COSINE_SCALE

CLASS_WEIGHTS = ("inverse-frequency", "effective-number")
DEFERRED_WEIGHTS = "effective-number:0.9999"  # Cao et al., NeurIPS 2019


class Mixed(NamedTuple):
    """The targets of examples that mixup has blended."""

    own: Tensor
    other: Tensor
    share: Tensor  # of `own`


def make_loss(name: str, counts: Tensor, is_reweighted: Callable[[], bool] | None = None) -> Loss:
    """`name` is a checked --loss, and `counts` holds the classes' training counts, as floats on the device.

    With `is_reweighted`, class weights apply only while it says so: the loss's own, or else the usual deferred ones.
    """
    plain, weights = _unweighted(name, counts), None
    if name.startswith(CLASS_WEIGHTS) or is_reweighted:
        weights = class_weights(name if name.startswith(CLASS_WEIGHTS) else DEFERRED_WEIGHTS, counts)

    def loss(logits: Tensor, targets: Any) -> Tensor:
        if isinstance(targets, Mixed):
            return targets.share * loss(logits, targets.own) + (1 - targets.share) * loss(logits, targets.other)
        if weights is None or (is_reweighted and not is_reweighted()):
            return plain(logits, targets)
        weighted: Tensor = weights[targets] * plain(logits, targets)
        return weighted

    return loss


def class_weights(name: str, counts: Tensor) -> Tensor:
    """The mean example keeps weight 1."""
    kind, _, beta = name.partition(":")
    # Cui et al., CVPR 2019: the effective number of n examples is (1 − βⁿ)/(1 − β).
    weights = 1 / counts if kind == "inverse-frequency" else 1 / (1 - float(beta) ** counts.double()).to(counts.dtype)
    return weights * counts.sum() / (weights * counts).sum()


def _unweighted(name: str, counts: Tensor) -> Loss:
    kind, _, given = name.partition(":")
    number = float(given or 1)
    if kind == "focal":
        return lambda logits, targets: _focal(cross_entropy(logits, targets), number)
    if kind in ("balanced-softmax", "logit-adjustment"):
        # Ren et al., NeurIPS 2020, is Menon et al., ICLR 2021, at τ = 1.
        shift = number * (counts / counts.sum()).log()
        return lambda logits, targets: cross_entropy(logits + shift, targets)
    if kind == "ldam":
        # Cao et al., NeurIPS 2019. The network's last layer gives scaled cosines.
        margins = COSINE_SCALE * number * (counts.min() / counts) ** 0.25
        return lambda logits, targets: cross_entropy(logits - F.one_hot(targets, len(counts)) * margins, targets)
    return cross_entropy


def _focal(losses: Tensor, gamma: float) -> Tensor:
    """Lin et al., ICCV 2017. The clamp keeps the derivative finite at p = 1 when γ < 1."""
    return (-torch.expm1(-losses)).clamp(min=torch.finfo(losses.dtype).tiny) ** gamma * losses
