"""One step's direction, from one batch or from several that are normalised together."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import Gradient, Loss, trainable
from pcngd.gradients.independence import has_batch_norm_in_training
from pcngd.gradients.precision import upcast
from pcngd.gradients.weighting import Weighting, unit_length, weights_from
from pcngd.library import misuse
from pcngd.library.calls import caller, default_loss
from pcngd.library.joint import JointBatch
from pcngd.library.local import Chunked, LocalBatch, Whole, Work
from pcngd.library.membership import Membership, labels_of, membership_of
from pcngd.library.replay import Replayed
from pcngd.library.replicas import unwrapped


class MicroBatch:
    losses: Tensor  # these two come with the direction, or with a preview
    logits: Any

    def __init__(self, work: Work, members: Membership) -> None:
        self.work, self.members = work, members
        self.local: LocalBatch | None = None


class Step:
    """`add` each micro-batch, then take the `direction`. The arguments are those of `pcngd.backward`.

    `chunk_size` is for a lone batch.
    """

    def __init__(
        self,
        model: nn.Module,
        num_groups: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
        chunk_size: int | None = None,
        weights: Weighting | None = None,
        batch_norm: str = "exact",
    ) -> None:
        check_options(num_groups, chunk_size, weights, batch_norm)
        self.num_groups, self.scaler, self.chunk_size, self.weights = num_groups, scaler, chunk_size, weights
        self.model, self.replicas = unwrapped(model)
        self.parameters = trainable(self.model)
        self.device = self.parameters[0].device
        if self.device.type == "mps":
            raise ValueError("norms are summed in fp64, which MPS lacks; move the model to the CPU or to CUDA")
        misuse.refuse_opacus(self.model, self.parameters)
        self.approximate = batch_norm == "approximate" and (not chunk_size or has_batch_norm_in_training(self.model))
        self.scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.device))
        self.batches: list[MicroBatch] = []

    def add(
        self,
        inputs: Any,
        targets: Any,
        loss: Loss | None = None,
        groups: Tensor | None = None,
        unpack: bool = False,
        forward: Callable[..., Any] | None = None,
    ) -> None:
        """`forward` is called in place of the model."""
        labels = labels_of(targets, groups, has_default_loss=loss is None)
        may_stay_on_device = self.weights is None and not self._cuts(labels)
        members = membership_of(labels, self.num_groups, may_stay_on_device)
        if loss is None:
            misuse.warn_if_multi_hot(targets, may_wait=self.num_groups is None and not labels.is_cpu)
        run = caller(self.model if forward is None else forward, inputs, unpack)
        work = Work(self.model, run, inputs, targets, self._scaled(loss or default_loss), self.parameters)
        if members.ignored is not None:
            work = _leaving_out(work, members.ignored)
        self.batches.append(MicroBatch(work, members))

    def direction(self) -> tuple[Gradient, Tensor]:
        """Σ_l w_l·g_l, and by group number the norm of the group's mean gradient."""
        with _uncompiled(), self.replicas.no_sync() if self.replicas else nullcontext():
            gradients, present, sizes, count = self._gathered()
            numbers = torch.from_numpy(present).to(self.device, non_blocking=True)
            if self.weights is None:
                direction, norms = gradients.sweep(self._to_unit_length)
            else:
                held, dtype = gradients.at_once(), self.parameters[0].dtype
                norms, chosen = held.norms, weights_from(self.weights, held, numbers, sizes, dtype, self.scale)
                direction = held.weighted_sum(chosen + 0 * norms)
        self._close(direction)
        means = norms / self.scale / sizes.to(self.device, non_blocking=True).clamp(min=1)
        return direction, means.new_zeros(count).index_copy_(0, numbers, means)

    def preview(self) -> None:
        """Gives the latest micro-batch its outputs before the step is complete, by a forward pass of its own."""
        batch = self.batches[-1]
        with _uncompiled():
            batch.losses, batch.logits = self._started(batch, may_run_again=True).outputs()

    def mean_loss(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Over their examples that are not ignored, or 0 without any."""
        if len(batches) == 1 and batches[0].members.ignored is None:
            return batches[0].losses.mean() / self.scale
        losses = torch.cat([batch.losses for batch in batches])
        counted = torch.cat([batch.members.sizes() for batch in batches]).sum().clamp(min=1)
        return upcast(losses).sum() / counted.to(losses.device, non_blocking=True) / self.scale

    def _cuts(self, examples: Tensor) -> bool:
        return self.chunk_size is not None and self.chunk_size < len(examples)

    def _scaled(self, loss: Loss) -> Loss:
        scale = self.scale
        return loss if self.scaler is None else lambda logits, targets: loss(logits, targets) * scale

    def _to_unit_length(self, norms: Tensor, places: Any) -> Tensor:
        # An overflow must reach `.grad` as NaN, for a scaler or a user to see, and not as a weight of zero.
        return unit_length(norms / self.scale) + 0 * norms

    def _started(self, batch: MicroBatch, may_run_again: bool) -> LocalBatch:
        if batch.local is None and self.chunk_size and self._cuts(batch.members.ids):
            batch.local = Chunked(batch.work, batch.members.ids.numpy(), self.chunk_size)
        elif batch.local is None:
            kind = Replayed if may_run_again else Whole
            batch.local = kind(batch.work, batch.members.for_engine(self.device), self.approximate)
        return batch.local

    def _gathered(self) -> tuple[LocalBatch | JointBatch, np.ndarray, Tensor, int]:
        """The groups' gradients, their numbers and sizes, and how many numbers there are."""
        if len(self.batches) == 1 and not self.replicas:
            members = self.batches[0].members
            return self._started(self.batches[0], may_run_again=False), members.numbers, members.sizes(), members.count
        count = max(batch.members.count for batch in self.batches)
        if self.replicas and self.num_groups is None:
            count = self.replicas.highest(count)
        sizes, holders = self._census(count)
        numbers, is_split = np.arange(count), np.ones(count, bool)
        if self.device.type == "cpu" or self.num_groups is None:  # otherwise the host must not wait to find out
            sizes, holders = sizes.cpu(), holders.cpu()
            numbers = np.flatnonzero(holders.numpy())
            sizes, is_split = sizes[numbers], holders.numpy()[numbers] > 1
            is_split |= bool(self.chunk_size) or self.approximate  # these cannot finish some groups apart from the rest
        batches = [(self._started(batch, True), numbers.searchsorted(batch.members.numbers)) for batch in self.batches]
        return JointBatch(batches, is_split, self.parameters, self.replicas, self.approximate), numbers, sizes, count

    def _census(self, count: int) -> tuple[Tensor, ...]:
        """By group number, over all processes: how many examples it has, and how many micro-batches hold it."""
        census = torch.zeros(2, count, dtype=torch.long, device=self.device)
        for batch in self.batches:
            numbers, sizes = torch.from_numpy(batch.members.numbers), batch.members.sizes()
            own = torch.stack([sizes, torch.ones_like(sizes)]).to(self.device, non_blocking=True)
            census.index_add_(1, numbers.to(self.device, non_blocking=True), own)
        return (self.replicas.all_reduce(census) if self.replicas else census).unbind()

    def _close(self, direction: Gradient) -> None:
        """Takes the micro-batches' outputs, and gives each parameter the kind of gradient that autograd would."""
        done = [self._started(batch, may_run_again=True) for batch in self.batches]
        for batch, local in zip(self.batches, done, strict=True):
            batch.losses, batch.logits = local.outputs()
            for parameter in local.sparse.intersection(direction):
                if not direction[parameter].is_sparse:
                    direction[parameter] = direction[parameter].to_sparse(1)
        if len(done) > 1 and not self.replicas:
            reached = set().union(*(local.reached for local in done if isinstance(local, Replayed)))
            for parameter in direction.keys() - reached:
                del direction[parameter]
        slowdown = next((local.slowdown for local in done if local.slowdown), None)
        if slowdown:
            misuse.warn(slowdown.message(self.model, 'batch_norm="approximate"'))


def check_options(num_groups: int | None, chunk_size: int | None, weights: Weighting | None, batch_norm: str) -> None:
    if num_groups is not None and num_groups < 1:
        raise ValueError(f"num_groups must be at least 1, not {num_groups}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    if batch_norm not in ("exact", "approximate"):
        raise ValueError(f"batch_norm must be 'exact' or 'approximate', not {batch_norm!r}")
    if weights is not None and not callable(weights):
        raise ValueError("weights must be a function of the groups, such as lambda groups: groups.norms ** -0.5")


def _leaving_out(work: Work, ignored: Tensor) -> Work:
    """The marks travel with the targets, so that chunks cut them too."""

    def loss(logits: Any, marked: tuple[Any, Tensor]) -> Tensor:
        targets, marks = marked
        losses = work.loss(logits, targets)
        if not isinstance(losses, Tensor) or losses.shape != marks.shape:
            return losses  # for the engine to refuse
        return losses.masked_fill(marks.to(losses.device, non_blocking=True), 0)

    return replace(work, targets=(work.targets, ignored), loss=loss)


def _uncompiled() -> AbstractContextManager[Any]:
    # Asking would import the compiler, which takes seconds; without it, nothing is compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
