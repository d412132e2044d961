"""`pcngd.backward`: per-class normalisation in a training loop of your own."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pcngd.gradients import engine
from pcngd.gradients.groups import Groups, groups_on_device, groups_on_host
from pcngd.gradients.loop import Loss, cross_entropy
from pcngd.library.local import Chunked, LocalBatch, Whole
from pcngd.library.replicas import Replicas
from pcngd.rules.combine import unit_length

MOST_GROUPS = 2**27  # `norms` has an entry for each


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
) -> BackwardResult:
    """Runs `model(inputs)` and adds Σ_l g_l/‖g_l‖ to the `.grad` of every trainable parameter.

    g_l is the gradient of the summed loss of group l, and its norm runs over all parameters
    (Francazi, Baity-Jesi and Lucchi, ICML 2023).

    Args:
        loss: `loss(logits, targets)` returns one value for each example. Default: cross-entropy.
        groups: one integer for each example, in any order. Default: the targets.
        num_groups: one more than the largest possible group. On a GPU, it spares the host a wait.
        scaler: leaves `.grad` scaled as `scaler.step` expects.
        chunk_size: runs the model on at most this many examples at a time, and normalises once.

    >>> model = torch.nn.Linear(4, 3)
    >>> result = backward(model, torch.randn(5, 4), torch.tensor([2, 2, 2, 2, 2]))
    >>> round(float(torch.cat([p.grad.flatten() for p in model.parameters()]).norm()), 4)
    1.0
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    ids = _checked_ids(targets if groups is None else groups, "targets" if groups is None else "groups")
    model, replicas = getattr(model, "_orig_mod", model), None  # torch.compile's wrapper hides the layers
    if isinstance(model, DistributedDataParallel):
        replicas, model = Replicas(model), model.module
        num_groups = replicas.count_groups(ids) if num_groups is None else num_groups
    device = engine.trainable(model)[0].device
    if device.type == "mps":
        raise ValueError("norms are summed in fp64, which MPS lacks; move the model to the CPU or to CUDA")
    grouping, numbers, count = _arrange(ids, num_groups, device, keep_absent=replicas is not None)
    scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=device))
    own_loss = loss or _default_loss

    def scaled_loss(logits: Any, targets: Any) -> Tensor:
        return own_loss(logits, targets) * scale

    def weigh(norms: Tensor) -> Tensor:
        # An overflow must reach `.grad` as NaN, for a scaler or a user to see, and not as a weight of zero.
        return unit_length(norms / scale) + 0 * norms

    with _uncompiled():
        work = (model, inputs, targets, own_loss if scaler is None else scaled_loss, grouping)
        batch: LocalBatch = Chunked(*work, chunk_size) if chunk_size and chunk_size < len(ids) else Whole(*work)
        direction, norms = replicas.weighted_sum(batch, count, weigh) if replicas else batch.weighted_sum(weigh)
    direction.add_to_grad()

    losses, logits = batch.outputs()
    sizes = grouping.add_up(norms.new_ones(len(ids)))
    means = norms / scale / (replicas.add(sizes) if replicas else sizes).clamp(min=1)
    by_number = means.new_zeros(count).index_copy_(0, numbers, means)
    return BackwardResult(losses.mean() / scale, logits, by_number.to(torch.promote_types(losses.dtype, torch.float32)))


def _default_loss(output: Any, targets: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ValueError(f"the model returns a {type(output).__name__}, not logits; pass a loss= that takes it")
    targets = torch.as_tensor(targets, device=logits.device)
    return cross_entropy(logits, targets if targets.is_floating_point() else targets.long())


def _uncompiled() -> AbstractContextManager[Any]:
    # Asking would import the compiler, which takes seconds; without it, nothing is compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _checked_ids(ids: Any, name: str) -> Tensor:
    fix = "pass groups=, a tensor with one integer for each example"
    try:
        ids = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} of type {type(ids).__name__} cannot name the groups; {fix}") from None
    if ids.numel() == 0:
        raise ValueError("the batch is empty; pass at least one example")
    if ids.ndim != 1 or ids.is_floating_point():
        raise ValueError(f"{name} of shape {tuple(ids.shape)} and type {ids.dtype} cannot name the groups; {fix}")
    return ids.long()


def _arrange(ids: Tensor, count: int | None, device: torch.device, keep_absent: bool) -> tuple[Groups, Tensor, int]:
    """The groups, the number that the caller gave each of them, and how many numbers there are."""
    if count is not None and count < 1:
        raise ValueError(f"num_groups must be at least 1, not {count}")
    if count is not None and not ids.is_cpu:
        return groups_on_device(ids.to(device), count), torch.arange(count, device=device), count
    numbers, compact = ids.cpu().unique(return_inverse=True)
    lowest, highest = int(numbers[0]), int(numbers[-1])
    if lowest < 0:
        raise ValueError(f"group {lowest} is negative; number the groups from 0, and leave ignored examples out")
    if max(highest, count or 0) > MOST_GROUPS:
        raise ValueError(f"groups are numbered up to {MOST_GROUPS:,}; renumber them with unique(return_inverse=True)")
    if count is not None and highest >= count:
        raise ValueError(f"group {highest} does not fit num_groups={count}; raise it to {highest + 1} or more")
    if keep_absent and count is not None:
        numbers, compact = torch.arange(count), ids
    return groups_on_host(compact, len(numbers), device), numbers.to(device, non_blocking=True), count or highest + 1
