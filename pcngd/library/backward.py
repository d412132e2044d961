"""`pcngd.backward`: per-class normalisation in a training loop of your own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import Loss
from pcngd.gradients.weighting import Weighting
from pcngd.library import misuse
from pcngd.library.step import Step


@dataclass(frozen=True)
class BackwardResult:
    """What `backward` computed on the way, detached from the graph."""

    loss: Tensor  # the batch's mean
    logits: Any  # the model's output
    norms: Tensor  # by group number: the norm of the group's mean gradient, 0 if it is absent


def backward(
    model: nn.Module,
    inputs: Any,
    targets: Any,
    loss: Loss | None = None,
    groups: Tensor | None = None,
    num_groups: int | None = None,
    *,
    scaler: torch.amp.GradScaler | None = None,
    chunk_size: int | None = None,
    weights: Weighting | None = None,
    batch_norm: str = "exact",
    unpack: bool = False,
) -> BackwardResult:
    """Runs `model(inputs)` and adds Σ_l g_l/‖g_l‖ to the `.grad` of every trainable parameter.

    g_l is the gradient of the summed loss of group l, and its norm runs over all parameters
    (Francazi, Baity-Jesi and Lucchi, ICML 2023).

    Args:
        loss: `loss(logits, targets)` returns one value for each example. Default: cross-entropy.
        groups: one integer for each example, in any order; −100 leaves it out. Default: the targets.
        num_groups: one more than the largest possible group. On a GPU, it spares the host a wait.
        scaler: leaves `.grad` scaled as `scaler.step` expects.
        chunk_size: runs the model on at most this many examples at a time, and normalises once.
        weights: adds Σ_l w_l·g_l instead, with w = `weights(groups)`. Its argument has the `numbers`,
            `sizes`, `norms` and `gram` of the groups that are present, in rising order of their numbers.
        batch_norm: "approximate" estimates the norms under BatchNorm in training, in place of a pass for each group.
        unpack: calls `model(**inputs)`, or `model(*inputs)` for a tuple.

    >>> model = torch.nn.Linear(4, 3)
    >>> result = backward(model, torch.randn(5, 4), torch.tensor([2, 2, 2, 2, 2]))
    >>> round(float(torch.cat([p.grad.flatten() for p in model.parameters()]).norm()), 4)
    1.0
    """
    step = Step(model, num_groups, scaler, chunk_size, weights, batch_norm)
    step.add(inputs, targets, loss, groups, unpack)
    misuse.warn_if_lightning_will_clear_grad()
    misuse.warn_if_accumulating(step.parameters)
    direction, norms = step.direction()
    direction.add_to_grad()
    misuse.remember_grad(step.parameters)
    mean_loss = step.mean_loss(step.batches)
    norms = norms.to(torch.promote_types(mean_loss.dtype, torch.float32))
    return BackwardResult(mean_loss, step.batches[0].logits, norms)
