"""Applies a rule's direction: x ← x − η·d, unless an entry of OPTIMIZERS does something else with it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pcngd.config.training import TrainingOptions
from pcngd.errors import BadInput, blamed_on
from pcngd.gradients.gradient import Gradient


def within_range(rate: float, dtype: torch.dtype) -> float:
    """A rate near the end of fp32 (Adam multiplies it by 10) is an error in torch; as infinity, it diverges."""
    return rate if rate <= torch.finfo(dtype).max / 16 else math.inf


class Optimiser:
    def __init__(self, parameters: list[Tensor], options: TrainingOptions) -> None:
        entry = options.optimizer_entry
        build = entry.bound(entry.definition, momentum=options.momentum, weight_decay=options.weight_decay)
        with blamed_on(f"OPTIMIZERS[{entry.name!r}]", "from (parameters, lr) to a torch optimiser"):
            inner = build(parameters, options.LR)
        if not isinstance(inner, torch.optim.Optimizer | None):
            raise BadInput(f"OPTIMIZERS[{entry.name!r}] gives a {type(inner).__name__}; return a torch optimiser.")
        if isinstance(inner, torch.optim.LBFGS):
            raise BadInput(f"OPTIMIZERS[{entry.name!r}] needs a closure, and a rule gives a direction; use another.")
        self.parameters = parameters
        self.inner = inner  # None: plain descent
        self._groups = inner.param_groups if inner else []
        self._rate_factors = [group["lr"] / options.LR for group in self._groups]
        self._decays = [group.get("weight_decay", 0) for group in self._groups]
        # An entry that does not take the weight decay still gets it, as a part of the direction.
        self._added_decay = 0.0 if entry.takes("weight_decay") else options.weight_decay
        self._loss_scale = 1.0

    @torch.no_grad()
    def step(self, direction: Mapping[Tensor, Tensor], rate: float) -> None:
        rate = within_range(rate, self.parameters[0].dtype)
        if self._added_decay:
            decay = self._added_decay * self._loss_scale
            direction = {parameter: part.add(parameter, alpha=decay) for parameter, part in direction.items()}
        if self.inner is None:
            torch._foreach_add_(list(direction), list(direction.values()), alpha=-rate)
            return
        Gradient(direction).add_to_grad()
        for group, factor in zip(self.inner.param_groups, self._rate_factors, strict=True):
            group["lr"] = rate * factor
        self.inner.step()
        self.inner.zero_grad()

    def scale_weight_decay(self, scale: float) -> None:
        """For an objective that scales its whole loss, of which the weight decay is a part unless it is decoupled."""
        self._loss_scale = scale
        if self.inner is None:
            return
        for group, decay in zip(self.inner.param_groups, self._decays, strict=True):
            if not group.get("decoupled_weight_decay"):
                group["weight_decay"] = decay * scale

    def forget(self) -> None:
        if self.inner is not None:
            self.inner.state.clear()

    def state(self) -> dict[str, Any]:
        return {} if self.inner is None else self.inner.state_dict()

    def restore(self, state: dict[str, Any]) -> None:
        if self.inner is not None:
            self.inner.load_state_dict(state)
