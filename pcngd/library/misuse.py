"""Calls that would train wrongly in silence. Those that someone may mean get a warning, not a refusal."""

import inspect
import warnings
from collections.abc import Sequence
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils.weak import WeakIdKeyDictionary

BINARY_LOSS = (
    "loss=lambda logits, y: F.binary_cross_entropy_with_logits("
    "logits.reshape(len(y), -1), y.reshape(len(y), -1).float(), reduction='none').sum(1)"
)
ROUNDED_SUM = 1.05  # probabilities in half precision can add up to this

# From a `.grad` that `backward` left to its version then. Clearing or changing it in place raises the version.
_left_behind = WeakIdKeyDictionary()


def warn(message: str) -> None:
    """At the line that called this package."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())]
    own = list(takewhile(lambda module: module.startswith("pcngd."), modules))
    warnings.warn(message, stacklevel=len(own) + 1)


def has_several_processes() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def refuse_opacus(model: nn.Module, parameters: Sequence[Tensor]) -> None:
    if hasattr(parameters[0], "_forward_counter") and getattr(model, "hooks_enabled", True):
        raise ValueError(
            "Opacus has wrapped this model, and a group's normalised gradient is not differentially private; "
            "to train without privacy, pass the wrapper's to_standard_module(), and use a plain optimizer"
        )


def warn_if_multi_hot(targets: Any, may_wait: bool) -> None:
    """For the default loss. `may_wait`: the host reads from the device anyway."""
    if not isinstance(targets, Tensor | np.ndarray) or targets.ndim != 2:
        return
    rows = torch.as_tensor(targets)
    is_readable = rows.is_cpu or (may_wait and not rows.is_meta)
    if is_readable and rows.is_floating_point() and bool((rows.sum(1) > ROUNDED_SUM).any()):
        warn(
            "some rows of the targets add up to more than 1, and the default loss is a softmax over one class; "
            f"for multi-hot targets, pass {BINARY_LOSS}. If you mean the softmax, pass it as loss=."
        )


def warn_if_lightning_will_clear_grad() -> None:
    """The model may be any part of the LightningModule, so only the stack can tell."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "training_step":
        frame = frame.f_back
    if frame and getattr(frame.f_locals.get("self"), "automatic_optimization", False):
        warn(
            "Lightning's automatic optimization clears .grad after training_step, so this direction is lost; "
            "return the loss of pcngd.integrations.lightning.per_class_loss instead"
        )


def warn_if_accumulating(parameters: Sequence[Tensor]) -> None:
    grad = _last_grad(parameters)
    if grad is None or _left_behind.get(grad) != grad._version:
        return
    if not grad.is_cpu or grad.any():  # clearing through `.data` leaves the version
        warn(
            ".grad still holds the direction of an earlier call, and normalised parts do not add up to a normalised "
            "batch; call zero_grad() between steps, and in place of accumulating pass the whole batch with chunk_size="
        )


def remember_grad(parameters: Sequence[Tensor]) -> None:
    grad = _last_grad(parameters)
    if grad is not None:
        _left_behind[grad] = grad._version


def _last_grad(parameters: Sequence[Tensor]) -> Tensor | None:
    """One stands for all. The head is the part that an optimizer is surest to hold."""
    return next((parameter.grad for parameter in reversed(parameters) if parameter.grad is not None), None)
