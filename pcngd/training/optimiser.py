"""Applies a rule's direction: x ← x − η·d, unless an option asks for more."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pcngd.config.training import TrainingOptions
from pcngd.gradients.gradient import Gradient


def schedule_factor(schedule: str, step: int, horizon: int) -> float:
    """What multiplies LR after `step` completed steps."""
    done = step / max(1, horizon)
    if schedule == "cosine":
        return (1 + math.cos(math.pi * min(done, 1))) / 2
    if schedule == "inverse":
        return 1 / (1 + done)
    if schedule == "step":
        # The long-tail recipe over 200 epochs: 5 of warm-up, then ÷100 at 160 and at 180.
        warm_up = min(1, (step + 1) / max(1, horizon / 40))
        return warm_up * (1 if done < 0.8 else 1e-2 if done < 0.9 else 1e-4)
    return 1.0


def within_range(rate: float, dtype: torch.dtype) -> float:
    """A rate near the end of fp32 (Adam multiplies it by 10) is an error in torch; as infinity, it diverges."""
    return rate if rate <= torch.finfo(dtype).max / 16 else math.inf


class Optimiser:
    def __init__(self, parameters: list[Tensor], options: TrainingOptions) -> None:
        self.parameters = parameters
        # Only where it is needed: torch.optim imports the compiler, which takes seconds.
        self.inner: torch.optim.Optimizer | None = None
        if options.optimizer == "adam":
            self.inner = torch.optim.Adam(parameters, options.LR, weight_decay=options.weight_decay)
        elif options.momentum or options.weight_decay:
            self.inner = torch.optim.SGD(parameters, options.LR, options.momentum, weight_decay=options.weight_decay)

    @torch.no_grad()
    def step(self, direction: Mapping[Tensor, Tensor], rate: float) -> None:
        rate = within_range(rate, self.parameters[0].dtype)
        if self.inner is None:
            torch._foreach_add_(list(direction), list(direction.values()), alpha=-rate)
            return
        Gradient(direction).add_to_grad()
        self.inner.param_groups[0]["lr"] = rate
        self.inner.step()
        self.inner.zero_grad()

    def set_weight_decay(self, decay: float) -> None:
        if self.inner is not None:
            self.inner.param_groups[0]["weight_decay"] = decay

    def forget(self) -> None:
        if self.inner is not None:
            self.inner.state.clear()

    def state(self) -> dict[str, Any]:
        return {} if self.inner is None else self.inner.state_dict()

    def restore(self, state: dict[str, Any]) -> None:
        if self.inner is not None:
            self.inner.load_state_dict(state)
