"""The network's forward and backward passes through `torch.compile`.

Compiled code hides its layers from autograd. So their weights are detached, a zero that needs a
gradient is added to each one's output, and the gradient of that zero is the layer's δ.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pcngd.gradients import engine
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers import LAYERS
from pcngd.gradients.loop import Loss
from pcngd.gradients.tape import Tap

# Past torch's own limit of 8 shapes, it would go on uncompiled.
MOST_SHAPES = 256


class Compiled:
    """For a model whose every trainable parameter has a fast rule."""

    def __init__(self, model: nn.Module, shapes_vary: bool) -> None:
        torch._dynamo.config.recompile_limit = MOST_SHAPES
        import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]  # the engine keeps graphs
        self.model = model
        self.taps: dict[torch.Size, list[Tap]] = {}
        # On a GPU, batches of a few fixed shapes are replayed as CUDA graphs.
        mode = "reduce-overhead" if next(model.parameters()).is_cuda and not shapes_vary else None
        self.plain: Callable[[Tensor], Tensor] = torch.compile(model, mode=mode, dynamic=shapes_vary)
        self._shifted = torch.compile(self._run_shifted, mode=mode, dynamic=shapes_vary)

    def forward(self, inputs: Tensor, targets: Tensor, loss: Loss, groups: Groups) -> engine.Pass:
        if inputs.shape not in self.taps:
            self.taps[inputs.shape] = self._learn_taps(inputs, targets, loss, groups)
        known = self.taps[inputs.shape]
        zeros = {tap.position: tap.call.input.expand(tap.shape).detach().requires_grad_() for tap in known}
        with torch.enable_grad():
            logits, received = self._shifted(inputs, zeros)
            losses = loss(logits, targets)
        taps = [
            replace(tap, call=replace(tap.call, input=received[tap.position]), edge=zeros[tap.position])
            for tap in known
        ]
        # No graph leads to the weights, so there is no backward pass to fall back on when a Gram sum cancels.
        groups = replace(groups, can_branch=False)
        return engine.Pass(logits, losses, groups, taps, {p for tap in taps for p in tap.parameters()}, [])

    def _learn_taps(self, inputs: Tensor, targets: Tensor, loss: Loss, groups: Groups) -> list[Tap]:
        """From one uncompiled pass. Each call keeps a zero of its output's type in place of its input."""
        with torch.random.fork_rng([inputs.device] if inputs.is_cuda else []):
            eager = engine.forward(self.model, inputs, targets, loss, groups)
        assert not eager.slow
        zeros = [inputs.new_zeros((), dtype=tap.dtype) for tap in eager.taps]
        return [
            replace(tap, call=replace(tap.call, input=zero), edge=zero, source=None)
            for tap, zero in zip(eager.taps, zeros, strict=True)
        ]

    def _run_shifted(self, inputs: Tensor, zeros: dict[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        with _Shifts(zeros) as shifts:
            return self.model(inputs), shifts.received


class _Shifts(TorchFunctionMode):
    def __init__(self, zeros: dict[int, Tensor]) -> None:
        super().__init__()
        self.zeros, self.position = zeros, 0
        self.received: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in LAYERS:
            return func(*args, **kwargs)
        self.position += 1
        if self.position not in self.zeros:
            return func(*args, **kwargs)
        self.received[self.position] = args[0].detach()
        output = func(args[0], *map(_fixed, args[1:]), **{key: _fixed(value) for key, value in kwargs.items()})
        return output + self.zeros[self.position]


def _fixed(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
