"""`pcngd.backward`: per-class normalisation in a training loop of your own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import Loss
from pcngd.gradients.weighting import Weighting
from pcngd.library import misuse
from pcngd.library.calls import uncompiled
from pcngd.library.micro_batch import mean_loss
from pcngd.library.step import Step


@dataclass(frozen=True)
class BackwardResult:
    """What `pcngd.backward` computed on the way. Nothing in it is attached to the autograd graph.

    Attributes:
        loss: the mean loss of the examples that are not ignored, or 0 if all are.
        logits: the model's output, in the form in which the model returned it.
        norms: entry l is ‖g_l‖ / n_l, the norm of the mean gradient of group l's n_l examples. It is 0 for a group
            that is absent from the batch.

    Example:
        >>> import torch, pcngd
        >>> result = pcngd.backward(torch.nn.Linear(4, 3), torch.randn(5, 4), torch.tensor([0, 0, 0, 2, 2]))
        >>> result.logits.shape
        torch.Size([5, 3])
        >>> (result.norms > 0).tolist()
        [True, False, True]
    """

    loss: Tensor
    logits: Any
    norms: Tensor


@uncompiled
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
    accumulate: bool = False,
    synchronise: bool = True,
) -> BackwardResult:
    """Runs the model, and adds the sum of the classes' normalised gradients to `.grad`.

    Call it in place of the forward pass and `loss.backward()`, between `optimizer.zero_grad()` and
    `optimizer.step()`. It adds

        d = Σ_l g_l / max(‖g_l‖, 1e-12),

    where g_l is the gradient of the summed loss of class l's examples in the batch, and the norm runs over all
    trainable parameters at once. Every class in the batch therefore pulls equally hard, however few examples it has.
    The rule is from Francazi, Baity-Jesi and Lucchi, "A Theoretical Analysis of the Learning Dynamics under Class
    Imbalance", ICML 2023 (arXiv 2207.00391). `pcngd.ClassBatchSampler` draws batches that hold every class.

    The length of d does not shrink as the loss falls, so tune the learning rate anew, and let it decay.

    Args:
        model: any module. It is called as `model(inputs)`. On several processes, pass the `DistributedDataParallel`
            wrapper, and each process gets the direction of the joint batch.
        inputs: a tensor, or anything else that the model takes.
        targets: what the loss takes. For the default loss, that is each example's class. −100 ignores an example.
        loss: `loss(logits, targets)` must return one value for each example, as torch's losses do with
            `reduction="none"`. The default is the cross-entropy of the model's output, or of its `.logits`.
        groups: one integer for each example, if the groups to normalise are not the targets. −100 ignores an example.
        num_groups: the length of the result's `norms`. By default, they end at the batch's highest group.
        scaler: a `torch.amp.GradScaler`. `.grad` is then left scaled, as `scaler.step` expects. Do not scale the loss
            yourself, since normalising would undo that.
        chunk_size: the most examples in one forward pass. The whole batch is still normalised once, so this takes the
            place of gradient accumulation.
        weights: a function from a `pcngd.GroupStatistics` to a weight w_l for each group in the batch. The direction
            is then d = Σ_l w_l·g_l.
        batch_norm: under BatchNorm in training mode, "exact" takes a backward pass for each group. "approximate"
            estimates the norms in one pass.
        unpack: True calls `model(**inputs)` for a dict, or `model(*inputs)` for a tuple or a list.
        accumulate: True allows adding d to the direction of an earlier call that is still in `.grad`. That is refused
            by default, because two normalised halves do not add up to a normalised batch.
        synchronise: False lets each of several processes normalise its own batch, and sums nothing over them.

    Returns:
        A `pcngd.BackwardResult`, with the mean `loss`, the model's `logits` and the groups' gradient `norms`.

    Raises:
        ValueError: if the call would give a wrong direction. The message names the fix, and `.grad` is unchanged.

    Example:
        >>> import torch, pcngd
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> inputs = torch.randn(10, 4)
        >>> targets = torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 1])
        >>> optimizer.zero_grad()
        >>> result = pcngd.backward(model, inputs, targets)
        >>> optimizer.step()

        The gradient of a batch with one class has length 1:

        >>> optimizer.zero_grad()
        >>> result = pcngd.backward(model, inputs[:9], targets[:9])
        >>> round(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item(), 4)
        1.0
    """
    step = Step(model, num_groups, scaler, chunk_size, weights, batch_norm, synchronise)
    misuse.refuse_if_lightning_will_clear_grad(step.parameters)
    if not accumulate:
        misuse.refuse_to_accumulate(step.parameters)
    batch = step.add(inputs, targets, loss, groups, unpack)
    direction, norms = step.direction()
    direction.add_to_grad()
    misuse.remember_grad(step.parameters)
    batch_loss = mean_loss([batch])
    return BackwardResult(batch_loss, batch.logits, norms.to(batch_loss.dtype))
