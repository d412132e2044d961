"""The long-tail losses. Each gives one value for each example."""

import torch
from torch import Tensor

from pcngd.gradients.gradient import Loss, cross_entropy

CLASS_WEIGHTS = ("inverse-frequency", "effective-number")


def make_loss(name: str, counts: Tensor) -> Loss:
    """`name` is a checked --loss, and `counts` holds the classes' training counts, as floats on the device."""
    kind, _, given = name.partition(":")
    number = float(given or 1)
    if kind in CLASS_WEIGHTS:
        # Cui et al., CVPR 2019: the effective number of n examples is (1 − βⁿ)/(1 − β).
        weights = 1 / counts if kind == "inverse-frequency" else 1 / (1 - number ** counts.double()).to(counts.dtype)
        weights = weights * counts.sum() / (weights * counts).sum()  # the mean example keeps weight 1
        return lambda logits, targets: weights[targets] * cross_entropy(logits, targets)
    if kind == "focal":
        return lambda logits, targets: _focal(cross_entropy(logits, targets), number)
    if kind in ("balanced-softmax", "logit-adjustment"):
        # Ren et al., NeurIPS 2020, is Menon et al., ICLR 2021, at τ = 1.
        shift = number * (counts / counts.sum()).log()
        return lambda logits, targets: cross_entropy(logits + shift, targets)
    return cross_entropy


def _focal(losses: Tensor, gamma: float) -> Tensor:
    """Lin et al., ICCV 2017. The clamp keeps the derivative finite at p = 1 when γ < 1."""
    return (-torch.expm1(-losses)).clamp(min=torch.finfo(losses.dtype).tiny) ** gamma * losses
