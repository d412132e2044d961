"""The default loss, and what a user's own loss does with class weights and ignored targets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pcngd.gradients.gradient import cross_entropy

BINARY_LOSS = (
    "loss=lambda logits, y: F.binary_cross_entropy_with_logits("
    "logits.reshape(len(y), -1), y.reshape(len(y), -1).float(), reduction='none').sum(1)"
)
SOFTMAX_LOSS = "loss=torch.nn.CrossEntropyLoss(reduction='none')"
ROUNDED_SUM = 1.05  # probabilities in half precision can add up to this


def default_loss(output: Any, targets: Any) -> Tensor:
    """The cross-entropy of each example. The targets are classes, or rows of probabilities."""
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ValueError(f"the model returns a {type(output).__name__}, not logits; pass a loss= that takes it")
    shape = logits.shape
    if len(shape) < 2 or shape[1] == 1:
        raise ValueError(
            "the model returns one logit, whose softmax is always 1, so cross-entropy gives no gradient; "
            f"give it one logit for each class, or pass {BINARY_LOSS}"
        )
    targets = torch.as_tensor(targets, device=logits.device)
    targets_shape = targets.shape
    if targets_shape == shape:
        _refuse_multi_hot(targets)
        return cross_entropy(logits, targets)
    if len(shape) == 2 and targets_shape == (shape[0], 1):
        targets = targets[:, 0]
        targets_shape = shape[:1]
    if targets.is_floating_point() or targets_shape != shape[:1] + shape[2:]:
        raise ValueError(
            f"the default loss takes one integer class for each example, or a row of probabilities, and not targets "
            f"of shape {tuple(targets_shape)} and type {targets.dtype} for logits of shape {tuple(shape)}; "
            "convert the targets, or pass a loss= that takes them"
        )
    return cross_entropy(logits, targets.long())


def _refuse_multi_hot(targets: Tensor) -> None:
    if not targets.is_floating_point():
        raise ValueError(
            "the default loss takes one class for each example, or probabilities as floats; "
            f"for multi-hot targets, pass {BINARY_LOSS}"
        )
    if not targets.is_meta and (targets.sum(1) > ROUNDED_SUM).any():
        raise ValueError(
            "some rows of the targets add up to more than 1, and the default loss is a softmax over one class; "
            f"for multi-hot targets, pass {BINARY_LOSS}. If you mean the softmax, pass {SOFTMAX_LOSS}"
        )


class LossWatch(TorchFunctionMode):
    """Notes the options with which a user's loss calls torch's, be it a module, a partial function or a lambda."""

    def __init__(self) -> None:
        super().__init__()
        self.has_class_weights = False
        self.ignore_index: int | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):  # they hand all their options on by name
            self.has_class_weights |= kwargs["weight"] is not None
            self.ignore_index = kwargs["ignore_index"]
        elif func is F.binary_cross_entropy_with_logits:
            self.has_class_weights |= kwargs["pos_weight"] is not None
        return func(*args, **kwargs)
