"""One batch of a step: how it goes through the model and the loss, and what comes back besides the gradients."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients import engine
from pcngd.gradients.gradient import Loss
from pcngd.gradients.groups import groups_on_host
from pcngd.gradients.pieces import Piece
from pcngd.gradients.precision import upcast
from pcngd.gradients.replay import Snapshot
from pcngd.library.losses import LossWatch, default_loss
from pcngd.library.membership import IGNORED, Membership
from pcngd.library.nested import map_tensors


@dataclass(frozen=True)
class Work:
    """The arguments of one call."""

    model: nn.Module
    parameters: list[Tensor]  # the trainable ones
    run: Callable[[Any], Any]  # the model on its inputs
    inputs: Any
    targets: Any
    loss: Loss | None
    members: Membership
    groups_are_targets: bool
    scale: Tensor | None = None  # a GradScaler's factor on the losses
    approximate: bool = False


class MicroBatch:
    """A batch that takes one forward pass."""

    losses: Tensor  # of each example, scaled; these two are set once the batch has run
    logits: Any

    def __init__(self, work: Work) -> None:
        self.work = work
        self.loss_watch = LossWatch()
        self.slowdown: engine.Slowdown | None = None
        self.reached: set[Tensor] = set()  # the parameters on which the loss depends
        self.sparse: set[Tensor] = set()  # those to which autograd would give a sparse gradient
        self._before_preview: Snapshot | None = None

    def pieces(self, places: Sequence[int]) -> list[Piece]:
        """`places` are those of its groups in the step."""
        return [Piece(places, self._compute)]

    def finish(self) -> None:
        """Is called when all its pieces have been computed."""

    @torch.no_grad()
    def preview(self) -> None:
        """Sets `losses` and `logits` by a forward pass of its own, which the pass for the gradients will repeat."""
        self._before_preview = Snapshot(self.work.parameters[0], self.work.model.buffers())
        self.evaluate()

    def evaluate(self) -> None:
        """Sets `losses` and `logits` by an ordinary forward pass."""
        work = self.work
        self.logits = work.run(work.inputs)
        losses = self.losses_of(self.logits, (work.targets, work.members.ignored))
        self.losses = losses.expand(len(work.members.ids))  # a loss that is only evaluated may be a mean already

    def losses_of(self, logits: Any, marked_targets: tuple[Any, Tensor | None]) -> Tensor:
        """The marks of the ignored examples travel with the targets, so that chunks cut both."""
        targets, ignored = marked_targets
        if self.work.loss is None:
            losses = default_loss(logits, targets)
        else:
            with self.loss_watch:
                losses = self.work.loss(logits, targets)
        if not isinstance(losses, Tensor):
            return losses  # for the engine to refuse
        if ignored is not None and losses.shape == ignored.shape:
            losses = losses.masked_fill(ignored.to(losses.device, non_blocking=True), 0)
        if self.work.scale is not None:
            losses = losses * self.work.scale
        return losses

    def counted_examples(self) -> Tensor | int:
        """How many examples are ignored neither by their group nor by the loss."""
        work = self.work
        counted = int(work.members.sizes.sum())
        ignore_index = self.loss_watch.ignore_index
        if work.loss is None and not work.groups_are_targets:
            ignore_index = IGNORED
        if ignore_index is None or not isinstance(work.targets, Tensor) or work.targets.numel() != len(self.losses):
            return counted
        is_left_out = (work.targets.flatten().to(self.losses.device) == ignore_index) & (self.losses == 0)
        if work.members.ignored is not None:
            is_left_out &= ~work.members.ignored.to(self.losses.device, non_blocking=True)
        return counted - is_left_out.sum()

    def refuse_outside_tensors(self, engine_pass: engine.Pass) -> None:
        """Inputs and targets may require a gradient, as they do for a gradient penalty."""
        outside = set(engine_pass.outside)
        if outside:
            map_tensors(outside.discard, (self.work.inputs, self.work.targets))
        if outside:
            raise ValueError(
                f"the loss depends on a tensor of shape {tuple(outside.pop().shape)} that requires a gradient and "
                "would get none, since it is no parameter of the model; to train it, make it an nn.Parameter of the "
                "model. Otherwise detach it, pass it among the inputs, or create it inside the model or the loss"
            )

    def _compute(self) -> engine.Pass:
        work = self.work
        groups = groups_on_host(work.members.ids, work.parameters[0].device)
        marked_targets = (work.targets, work.members.ignored)
        with self._before_preview.restored() if self._before_preview else nullcontext():
            engine_pass = engine.forward(
                work.run,
                work.inputs,
                marked_targets,
                self.losses_of,
                groups,
                work.parameters,
                approximate=work.approximate,
            )
        self.refuse_outside_tensors(engine_pass)
        self.losses = engine_pass.losses.detach()
        self.logits = map_tensors(Tensor.detach, engine_pass.logits)
        self.slowdown = engine_pass.slowdown
        self.reached = engine_pass.reached
        self.sparse = engine_pass.sparse()
        return engine_pass


def mean_loss(batches: Sequence[MicroBatch]) -> Tensor:
    """Over these batches' examples that are not ignored, or 0 without any."""
    total = reduce(torch.add, [upcast(batch.losses).sum() for batch in batches])
    if batches[0].work.scale is not None:
        total = total / batches[0].work.scale
    counted = sum(batch.counted_examples() for batch in batches)
    return total / (counted + (counted == 0))
