"""The classes' whole-set gradients G_l, against which PCNSGD+R projects a batch's."""

from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.batch import Batch, BatchGradients, Method
from pcngd.gradients.matrix import GradientMatrix
from pcngd.runs.settings import Settings
from pcngd.training.network import evaluating


class WholeSet:
    def __init__(self, model: nn.Module, batch: Batch, method: Method, settings: Settings) -> None:
        self.model, self.batch, self.method, self.settings = model, batch, method, settings
        self.gradients: GradientMatrix | None = None
        self.taken_at: dict[str, Tensor] = {}  # the weights behind `gradients`: K times smaller, for the checkpoint
        self.uses = 0
        self.latest = batch.numbers.new_zeros(batch.count, dtype=torch.float64)  # p_l, before the floor
        self.floored = torch.zeros_like(self.latest)  # steps at which the floor acted

    def projections(self, batch: GradientMatrix) -> Tensor:
        """p_l, with its sign, and no smaller in size than the floor."""
        if self.uses % self.settings.refresh == 0:
            self.gradients = None  # makes room
            self.taken_at = self._weights() if self.settings.refresh > 1 else {}
            self.gradients = self._compute()
        elif self.gradients is None:  # resumed between two refreshes
            now = self._weights()
            self._set_weights(self.taken_at)
            self.gradients = self._compute()
            self._set_weights(now)
        self.uses += 1
        self.latest = batch.cosines_with(self.gradients)
        floor = self.settings.projection_floor
        self.floored += self.latest.abs() < floor
        return torch.where(self.latest < 0, self.latest.clamp(max=-floor), self.latest.clamp(min=floor))

    def state(self) -> dict[str, Any]:
        return {"taken_at": self.taken_at, "uses": self.uses, "latest": self.latest, "floored": self.floored}

    def restore(self, state: dict[str, Any]) -> None:
        self.taken_at, self.uses = state["taken_at"], state["uses"]
        self.latest.copy_(state["latest"])
        self.floored.copy_(state["floored"])

    def _compute(self) -> GradientMatrix:
        with evaluating(self.model):
            return BatchGradients(self.model, self.batch, self.method).matrix()

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def _set_weights(self, weights: dict[str, Tensor]) -> None:
        self.model.load_state_dict(weights)
        torch.clear_autocast_cache()
