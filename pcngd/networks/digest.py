"""Digests of a network, and of stored weights."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pcngd.gradients.independence import trial
from pcngd.store.names import short_digest

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))


def network_digest(model: nn.Module, shape: tuple[int, ...]) -> str:
    """Of what a new network does: its layers' calls in training, and the spread of its weights to two digits.

    So it outlasts a tidying of the code, ours or the user's.
    """
    tensors = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
    spreads = [(name, *tensor.shape, _spread(tensor)) for name, tensor in tensors.items()]
    is_trained = [parameter.requires_grad for parameter in model.parameters()]
    # A network that cannot take these inputs is refused, with the cause, when it meets the real ones.
    with suppress(RuntimeError, AssertionError, ValueError), trial(model), _Calls() as recorder:
        model(torch.linspace(-1, 1, 2 * math.prod(shape)).view(2, *shape))
    return short_digest([spreads, is_trained, recorder.calls])


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    return short_digest([hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in weights.values()])


def _spread(tensor: Tensor) -> str:
    return f"{tensor.double().square().mean().sqrt():.2g}"


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if isinstance(output, Tensor | tuple) and not isinstance(output, torch.Size):
            self.calls.append([getattr(func, "__name__", ""), _outline([*args, *kwargs.values()])])
        return output


def _outline(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_outline(entry) for entry in value]
    if isinstance(value, Tensor):
        return list(value.shape)
    return value if isinstance(value, PLAIN) else None
