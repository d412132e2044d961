"""How the user's model and loss are called."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import cross_entropy
from pcngd.library.misuse import BINARY_LOSS


def caller(model: Callable[..., Any], inputs: Any, unpack: bool) -> Callable[[Any], Any]:
    """A function of the inputs, or of some of their rows."""
    are_several = isinstance(inputs, Mapping | tuple | list)
    if unpack and not are_several:
        raise ValueError(f"unpack=True takes a dict or a tuple of inputs, not a {type(inputs).__name__}; leave it out")
    return partial(_unpacked if unpack else _packed, model) if are_several else model


def default_loss(output: Any, targets: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ValueError(f"the model returns a {type(output).__name__}, not logits; pass a loss= that takes it")
    if logits.ndim < 2 or logits.shape[1] == 1:
        raise ValueError(
            "the model returns one logit, whose softmax is always 1, so cross-entropy gives no gradient; "
            f"give it one logit for each class, or pass {BINARY_LOSS}"
        )
    targets = torch.as_tensor(targets, device=logits.device)
    if targets.shape == logits.shape and not targets.is_floating_point():
        raise ValueError(
            "the default loss takes one class for each example, or probabilities as floats; "
            f"for multi-hot targets, pass {BINARY_LOSS}"
        )
    return cross_entropy(logits, targets if targets.is_floating_point() else targets.long())


def _unpacked(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)


def _packed(model: Callable[..., Any], inputs: Any) -> Any:
    """Only a failure tells a model that takes a dict from one that takes its entries."""
    try:
        return model(inputs)
    except (TypeError, AttributeError, ValueError, LookupError) as error:
        if not _fit_unpacked(model, inputs):
            raise
        raise ValueError(
            f"the model failed on a {type(inputs).__name__} as its one argument, and its entries fit the model's "
            "arguments; pass unpack=True"
        ) from error


def _fit_unpacked(model: Callable[..., Any], inputs: Any) -> bool:
    try:
        _unpacked(inspect.signature(model.forward if isinstance(model, nn.Module) else model).bind, inputs)
    except TypeError:
        return False
    return True
