"""`per_class_loss`: in a `LightningModule`, the loss whose backward pass gives Σ_l g_l/‖g_l‖."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor

from pcngd.gradients.gradient import Gradient, Loss
from pcngd.library import misuse
from pcngd.library.calls import caller, uncompiled
from pcngd.library.membership import labels_of, membership_of
from pcngd.library.micro_batch import MicroBatch, Work, mean_loss
from pcngd.library.step import Step

__all__ = ["per_class_loss"]

# The trainer holds these attributes, so that they go when it does.
UNFINISHED = "_pcngd_unfinished"
LAST_BACKWARD_PASS = "_pcngd_last_backward_pass"


@uncompiled
def per_class_loss(
    module: LightningModule,
    inputs: Any,
    targets: Any,
    loss: Loss | None = None,
    groups: Tensor | None = None,
    *,
    forward: Callable[..., Any] | None = None,
    unpack: bool = False,
    accumulate: bool = False,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Runs the module, and returns a loss whose backward pass gives the sum of the classes' normalised gradients.

    Call it in `training_step`, in place of the forward pass and the loss, and return its loss. The optimizer then
    steps along

        d = Σ_l g_l / ‖g_l‖,

    where g_l is the gradient of class l's summed loss over all accumulated batches and all processes (Francazi,
    Baity-Jesi and Lucchi, ICML 2023, arXiv 2207.00391). In a validation or test step, it gives the plain mean loss.

    Args:
        module: the `LightningModule`, which is `self` in `training_step`. It is called as `module(inputs)`.
        inputs: what the module takes.
        targets: what the loss takes. For the default loss, that is each example's class.
        loss: `loss(logits, targets)` must return one value for each example. The default is cross-entropy.
        groups: one integer for each example, if the groups to normalise are not the targets.
        forward: is called in place of the module, such as `self.net`.
        unpack: True calls `module(**inputs)` for a dict, or `module(*inputs)` for a tuple or a list.
        accumulate: True allows adding d to the direction of another call. That is refused by default, because two
            normalised halves do not add up to a normalised batch. `accumulate_grad_batches` does not need it.
        options: `num_groups`, `chunk_size`, `weights`, `batch_norm` and `synchronise`, as in `pcngd.backward`.

    Returns:
        The batch's mean loss, and the module's output, which is detached from the autograd graph.

    Example:
        >>> import lightning, torch, pcngd
        >>> from pcngd.integrations.lightning import per_class_loss
        >>> class Classifier(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = torch.nn.Linear(4, 2)
        ...
        ...     def training_step(self, batch):
        ...         inputs, targets = batch
        ...         loss, logits = per_class_loss(self, inputs, targets, forward=self.net)
        ...         return loss
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> labels = [0] * 9 + [1] * 3
        >>> examples = [(torch.randn(4), label) for label in labels]
        >>> loader = torch.utils.data.DataLoader(examples, batch_sampler=pcngd.ClassBatchSampler(labels, 4))
        >>> trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        >>> trainer.fit(Classifier(), loader)
        >>> trainer.global_step
        3
    """
    trainer = module.trainer
    if not trainer.training:
        run = caller(module if forward is None else forward, inputs, unpack)
        members = membership_of(labels_of(targets, groups, loss), num_groups=None)
        batch = MicroBatch(Work(module, [], run, inputs, targets, loss, members, groups_are_targets=groups is None))
        batch.evaluate()
        return mean_loss([batch]), batch.logits
    step = _step_of(module, options)
    batch = step.add(inputs, targets, loss, groups, unpack, forward)
    if trainer.fit_loop._should_accumulate():
        batch.preview()
        direction = Gradient()
    else:
        del vars(trainer)[UNFINISHED]
        direction, _ = step.direction()
    # Lightning divides the loss by the number of batches and scales it. The direction is whole, and already scaled.
    factor = step.unscaled(trainer.accumulate_grad_batches)
    batch_loss = WithGradient.apply(mean_loss([batch]).requires_grad_(), factor, list(direction.values()), *direction)
    if direction and not accumulate:
        batch_loss.register_hook(partial(_refuse_to_accumulate, trainer, list(direction)))
    return batch_loss, batch.logits


class WithGradient(torch.autograd.Function):
    """Gives a value any gradient. Lightning's own backward pass then fills `.grad`, after it has cleared it."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: Any, parts: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.factor = factor
        ctx.parameters = parameters
        ctx.save_for_backward(*parts)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight = grad * ctx.factor
        direction = Gradient(zip(ctx.parameters, (part * weight for part in ctx.saved_tensors), strict=True))
        # A hook on a parameter has acted on each group's gradient, and must not act on their sum again.
        hooked = Gradient((parameter, part) for parameter, part in direction.items() if parameter._backward_hooks)
        hooked.add_to_grad()
        direction.update((parameter, torch.zeros_like(part)) for parameter, part in hooked.items())
        return None, None, None, *direction.values()


def _refuse_to_accumulate(trainer: Trainer, parameters: list[Tensor], grad: Tensor) -> None:
    """Runs in the backward pass, since `.grad` may be cleared between the call and then."""
    backward_pass = torch._C._current_graph_task_id()
    earlier_pass, earlier_parameters = vars(trainer).get(LAST_BACKWARD_PASS, (None, ()))
    if earlier_pass == backward_pass and set(parameters).intersection(earlier_parameters):
        raise ValueError(
            "this loss is the sum of two calls of per_class_loss, and normalised parts do not add up to a normalised "
            "batch; join their examples into one batch, or their losses into one loss=. To add the two directions on "
            "purpose, pass accumulate=True to both"
        )
    vars(trainer)[LAST_BACKWARD_PASS] = (backward_pass, parameters)
    misuse.refuse_to_accumulate(parameters)
    torch.autograd.Variable._execution_engine.queue_callback(partial(misuse.remember_grad, parameters))


@dataclass
class Unfinished:
    """The batches that have been accumulated for the coming step."""

    step: Step
    moment: tuple[int, int]  # the epoch and the number of steps taken
    batch_indices: set[int] = field(default_factory=set)


def _step_of(module: LightningModule, options: dict[str, Any]) -> Step:
    trainer = module.trainer
    moment = (trainer.current_epoch, trainer.global_step)
    unfinished = vars(trainer).get(UNFINISHED)
    if unfinished is None or unfinished.moment != moment:
        unfinished = Unfinished(_new_step(module, options), moment)
        vars(trainer)[UNFINISHED] = unfinished
    if trainer.fit_loop.batch_idx in unfinished.batch_indices:
        raise ValueError(
            "with accumulate_grad_batches, per_class_loss takes one call in each training_step; "
            "join the calls' examples into one batch, or their losses into one loss="
        )
    unfinished.batch_indices.add(trainer.fit_loop.batch_idx)
    return unfinished.step


def _new_step(module: LightningModule, options: dict[str, Any]) -> Step:
    trainer = module.trainer
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
        raise ValueError("a class's norm needs whole parameters; use strategy='ddp', or one device")
    if options.get("chunk_size") and trainer.accumulate_grad_batches > 1:
        raise ValueError("chunk_size and accumulate_grad_batches do the same job; leave one of them out")
    return Step(trainer.model or module, scaler=getattr(trainer.precision_plugin, "scaler", None), **options)
