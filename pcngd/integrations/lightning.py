"""`per_class_loss`: in a `LightningModule`, the loss whose backward pass gives Σ_l g_l/‖g_l‖."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor

from pcngd.gradients.gradient import Gradient, Loss
from pcngd.library import misuse
from pcngd.library.calls import caller, default_loss
from pcngd.library.membership import IGNORED, labels_of
from pcngd.library.step import Step

__all__ = ["per_class_loss"]


def per_class_loss(
    module: LightningModule,
    inputs: Any,
    targets: Any,
    loss: Loss | None = None,
    groups: Tensor | None = None,
    *,
    forward: Callable[..., Any] | None = None,
    unpack: bool = False,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Runs `module(inputs)`. Returns the batch's mean loss, for `training_step` to return, and the detached logits.

    A step is normalised once, over all accumulated batches and all processes.

    Args:
        forward: is called in place of the module, such as `self.net`.
        loss, groups, unpack, options: as in `pcngd.backward`, but for `scaler`, which is Lightning's.
    """
    if not module.trainer.training:
        logits = caller(module if forward is None else forward, inputs, unpack)(inputs)
        return _plain_mean((loss or default_loss)(logits, targets), labels_of(targets, groups, loss is None)), logits
    step = _step_of(module, options)
    step.add(inputs, targets, loss, groups, unpack, forward)
    direction = Gradient()
    if module.trainer.fit_loop._should_accumulate():
        step.preview()
    else:
        del vars(module.trainer)[UNFINISHED]
        direction = step.direction()[0]
    if any(parameter._backward_hooks for parameter in direction):
        misuse.warn("a hook on a parameter acts on each group's gradient, and under Lightning again on their sum")
    # Lightning divides the loss by the number of batches and scales it. The direction is whole, and already scaled.
    factor = module.trainer.accumulate_grad_batches / step.scale
    value = step.mean_loss(step.batches[-1:]).requires_grad_()
    return WithGradient.apply(value, factor, list(direction.values()), *direction), step.batches[-1].logits


class WithGradient(torch.autograd.Function):
    """Gives a value any gradient. Lightning's own backward pass then fills `.grad`, after it has cleared it."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: Any, parts: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.factor = factor
        ctx.save_for_backward(*parts)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight = grad * ctx.factor
        return None, None, None, *(part * weight for part in ctx.saved_tensors)


UNFINISHED = "_pcngd_unfinished"  # the trainer holds it, so that it goes when the trainer does


@dataclass
class Unfinished:
    """The batches that have been accumulated for the coming step."""

    step: Step
    moment: tuple[int, int]  # the epoch and the number of steps taken
    batches: set[int] = field(default_factory=set)


def _step_of(module: LightningModule, options: dict[str, Any]) -> Step:
    trainer = module.trainer
    moment, batch = (trainer.current_epoch, trainer.global_step), trainer.fit_loop.batch_idx
    unfinished = vars(trainer).get(UNFINISHED)
    if unfinished is None or unfinished.moment != moment:
        unfinished = vars(trainer)[UNFINISHED] = Unfinished(_new_step(module, options), moment)
    if batch in unfinished.batches:
        raise ValueError(
            "with accumulate_grad_batches, per_class_loss takes one call in each training_step; "
            "join the calls' examples into one batch, or their losses into one loss="
        )
    unfinished.batches.add(batch)
    return unfinished.step


def _new_step(module: LightningModule, options: dict[str, Any]) -> Step:
    trainer = module.trainer
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
        raise ValueError("a class's norm needs whole parameters; use strategy='ddp', or one device")
    if options.get("chunk_size") and trainer.accumulate_grad_batches > 1:
        raise ValueError("chunk_size and accumulate_grad_batches do the same job; leave one of them out")
    return Step(trainer.model or module, scaler=getattr(trainer.precision_plugin, "scaler", None), **options)


def _plain_mean(losses: Tensor, labels: Tensor) -> Tensor:
    is_ignored = labels.to(losses.device) == IGNORED
    return losses.masked_fill(is_ignored, 0).sum() / (~is_ignored).sum().clamp(min=1)
