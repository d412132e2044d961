from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING, Any

from pcngd.algorithms.per_class import Rule
from pcngd.config.checks import fraction, integer
from pcngd.config.options import option

if TYPE_CHECKING:
    from torch import Tensor

    from pcngd.gradients.batch import BatchGradients
    from pcngd.gradients.gradient import Gradient
    from pcngd.gradients.matrix import GradientMatrix


class Rescaled(Rule):
    """PCNSGD+R: d = Σ g_l / (p_l‖g_l‖), where p_l is the cosine between g_l and the whole class's gradient G_l."""

    refresh: int = option(1, "PCNSGD+R: reuse the whole-set gradients for this many steps", integer(1))
    projection_floor: float = option(0.01, "PCNSGD+R: the smallest size of p_l", fraction)

    gradient_copies = 3  # the whole set's, the batch's, and the engine's parts of one of them
    unsaved = ("whole_set",)

    def start(self) -> None:
        self.whole_set: GradientMatrix | None = None
        self.taken_at: dict[str, Tensor] = {}  # the weights behind `whole_set`: K times smaller, for the checkpoint
        self.uses = 0
        self.latest = self.run.counts.double() * 0  # p_l, before the floor
        self.floored = self.latest.clone()  # the steps at which the floor acted

    def direction(self, gradients: BatchGradients) -> Gradient:
        from pcngd.gradients.weighting import unit_length

        batch, floor = gradients.matrix(), self.projection_floor
        self.latest = batch.cosines_with(self._whole_set())
        self.floored += self.latest.abs() < floor
        self.uses += 1
        projections = self.latest.clamp(max=-floor).where(self.latest < 0, self.latest.clamp(min=floor))
        return batch.weighted_sum(unit_length(batch.norms) / projections)

    def measures(self) -> dict[str, Any]:
        return {"projection": self.latest, "floor_rate": self.floored / self.uses} if self.uses else {}

    def cancels_class_weights(self) -> bool:
        return True

    def whole_set_passes(self, steps: int) -> int:
        return ceil(steps / self.refresh)

    def _whole_set(self) -> GradientMatrix:
        if self.uses % self.refresh == 0:
            self.whole_set = None  # makes room
            self.taken_at = self._copy_of_weights() if self.refresh > 1 else {}
            self.whole_set = self.run.whole_set()
        elif self.whole_set is None:  # resumed between two refreshes
            now = self._copy_of_weights()
            self.run.model.load_state_dict(self.taken_at)
            self.whole_set = self.run.whole_set()
            self.run.model.load_state_dict(now)
        assert self.whole_set is not None
        return self.whole_set

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.run.model.state_dict().items()}
