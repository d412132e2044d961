"""`pcngd.backward`: per-class normalisation in a training loop of your own."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pcngd.gradients.gradient import Loss, cross_entropy, trainable
from pcngd.gradients.groups import Groups, groups_on_host
from pcngd.gradients.weighting import Weighting, unit_length, weights_from
from pcngd.library.local import Chunked, LocalBatch, Whole, Work
from pcngd.library.replicas import JointBatch, Replicas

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
    weights: Weighting | None = None,
    batch_norm: str = "exact",
    unpack: bool = False,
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
        weights: adds Σ_l w_l·g_l instead, with w = `weights(groups)`. Its argument has the `numbers`,
            `sizes`, `norms` and `gram` of the groups that are present, in rising order of their numbers.
        batch_norm: "approximate" estimates the norms under BatchNorm in training, in place of a pass for each group.
        unpack: calls `model(**inputs)`, or `model(*inputs)` for a tuple.

    >>> model = torch.nn.Linear(4, 3)
    >>> result = backward(model, torch.randn(5, 4), torch.tensor([2, 2, 2, 2, 2]))
    >>> round(float(torch.cat([p.grad.flatten() for p in model.parameters()]).norm()), 4)
    1.0
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    if batch_norm not in ("exact", "approximate"):
        raise ValueError(f"batch_norm must be 'exact' or 'approximate', not {batch_norm!r}")
    if weights is not None and not callable(weights):
        raise ValueError("weights must be a function of the groups, such as lambda groups: groups.norms ** -0.5")
    ids = _checked_ids(targets if groups is None else groups, "targets" if groups is None else "groups")
    model, replicas = getattr(model, "_orig_mod", model), None  # torch.compile's wrapper hides the layers
    if isinstance(model, DistributedDataParallel):
        replicas, model = Replicas(model), model.module
        num_groups = replicas.count_groups(ids) if num_groups is None else num_groups
    parameters = trainable(model)
    device = parameters[0].device
    if device.type == "mps":
        raise ValueError("norms are summed in fp64, which MPS lacks; move the model to the CPU or to CUDA")
    scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=device))
    own_loss = loss or _default_loss
    scaled_loss = own_loss if scaler is None else lambda logits, targets: own_loss(logits, targets) * scale
    work = Work(model, _caller(model, inputs, unpack), inputs, targets, scaled_loss, parameters)
    is_chunked, is_approximate = chunk_size is not None and chunk_size < len(ids), batch_norm == "approximate"
    ids, numbers, count = _renumbered(ids, num_groups, may_stay_on_device=not is_chunked and weights is None)

    with _uncompiled():
        local: LocalBatch
        if chunk_size and is_chunked:
            local = Chunked(work, ids.numpy(), chunk_size)
        else:
            grouping = groups_on_host(ids.numpy(), device) if ids.is_cpu else Groups(ids.to(device), count)
            local = Whole(work, grouping, is_approximate)
        joint = replicas and JointBatch(replicas, local, numbers, count)
        places = torch.from_numpy(numbers).to(device, non_blocking=True)
        sizes = ids.new_zeros(len(numbers)).index_add_(0, ids, torch.ones_like(ids))
        if replicas:
            sizes = replicas.all_reduce(places.new_zeros(count).index_copy_(0, places, sizes.to(device)))
            places = torch.arange(count, device=device)

        def to_unit_length(norms: Tensor, places: slice | None = None) -> Tensor:
            # An overflow must reach `.grad` as NaN, for a scaler or a user to see, and not as a weight of zero.
            return unit_length(norms / scale) + 0 * norms

        if weights is None and not (joint and is_approximate):
            direction, norms = (joint or local).sweep(to_unit_length)
        else:
            gradients = (joint or local).at_once()
            norms, chosen = gradients.norms, to_unit_length(gradients.norms)
            if weights is not None:
                chosen = weights_from(weights, gradients, places, sizes, parameters[0].dtype, scale) + 0 * norms
            direction = (
                joint.sum_of_local_passes(chosen) if joint and is_approximate else gradients.weighted_sum(chosen)
            )
    losses, logits = local.outputs()
    if local.slowdown:
        warnings.warn(local.slowdown.message(model, 'batch_norm="approximate"'), stacklevel=2)
    for parameter in local.sparse.intersection(direction):
        if not direction[parameter].is_sparse:
            direction[parameter] = direction[parameter].to_sparse(1)
    direction.add_to_grad()

    means = norms / scale / sizes.to(device, non_blocking=True).clamp(min=1)
    by_number = means.new_zeros(count).index_copy_(0, places, means)
    return BackwardResult(losses.mean() / scale, logits, by_number.to(torch.promote_types(losses.dtype, torch.float32)))


def _caller(model: nn.Module, inputs: Any, unpack: bool) -> Callable[[Any], Any]:
    if not unpack:
        return model
    if isinstance(inputs, Mapping):
        return lambda inputs: model(**inputs)
    if isinstance(inputs, tuple | list):
        return lambda inputs: model(*inputs)
    raise ValueError(f"unpack=True takes a dict or a tuple of inputs, not a {type(inputs).__name__}; leave it out")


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


def _renumbered(ids: Tensor, count: int | None, may_stay_on_device: bool) -> tuple[Tensor, np.ndarray, int]:
    """The examples' groups counted from 0, the number that the caller gave each, and how many numbers there are."""
    if count is not None and count < 1:
        raise ValueError(f"num_groups must be at least 1, not {count}")
    if count is not None and not ids.is_cpu and may_stay_on_device:
        return ids, np.arange(count), count
    numbers, compact = np.unique(ids.cpu().numpy(), return_inverse=True)
    lowest, highest = int(numbers[0]), int(numbers[-1])
    if lowest < 0:
        raise ValueError(f"group {lowest} is negative; number the groups from 0, and leave ignored examples out")
    if max(highest, count or 0) > MOST_GROUPS:
        raise ValueError(f"groups are numbered up to {MOST_GROUPS:,}; renumber them with unique(return_inverse=True)")
    if count is not None and highest >= count:
        raise ValueError(f"group {highest} does not fit num_groups={count}; raise it to {highest + 1} or more")
    return torch.from_numpy(compact), numbers, count or highest + 1
