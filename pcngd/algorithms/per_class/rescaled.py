"""What PCNSGD+R needs besides its formula: each class's gradient on the whole set, and the cosine p_l with it."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil
from typing import TYPE_CHECKING, Any

from pcngd.algorithms.per_class import Rule
from pcngd.config.checks import fraction, integer, one_of
from pcngd.config.options import Only, option

if TYPE_CHECKING:
    from torch import Tensor

    from pcngd.data.samplers import Sampler
    from pcngd.gradients.batch import BatchGradients
    from pcngd.gradients.gradient import Gradient
    from pcngd.gradients.matrix import GradientMatrix
    from pcngd.gradients.weighting import GroupStatistics


class Rescaled(Rule):
    """A rule whose weights also depend on p_l, the cosine between a class's gradients on the batch and on the set.

    Args:
        batches: How batches are drawn.
        inverse: The weights under `--rescale inverse`, from the groups, their p_l and `--projection-floor`.
        product: The weights under `--rescale product`, from the groups and their p_l.
    """

    rescale: str = option(
        "inverse",
        "how PCNSGD+R weights a class: inverse divides by its cosine p_l, "
        "and product multiplies by the other classes' cosines, as the authors' code does",
        one_of(["inverse", "product"]),
    )
    refresh: int = option(1, "the number of steps for which PCNSGD+R reuses its whole-set gradients", integer(1))
    projection_floor: float = option(
        0.01,
        "the smallest size of the cosine p_l by which PCNSGD+R divides",
        fraction,
        only=Only("--rescale inverse", lambda run: run["rescale"] == "inverse"),
    )

    gradient_copies = 3  # the whole set's, the batch's, and the engine's parts of one of them
    unsaved = ("whole_set",)

    def __init__(
        self,
        batches: Sampler,
        inverse: Callable[[GroupStatistics, Tensor, float], Tensor],
        product: Callable[[GroupStatistics, Tensor], Tensor],
    ) -> None:
        super().__init__(batches)
        self.inverse = inverse
        self.product = product

    def start(self) -> None:
        self.whole_set: GradientMatrix | None = None
        self.taken_at: dict[str, Tensor] = {}  # the weights behind `whole_set`: K times smaller, for the checkpoint
        self.uses = 0
        self.latest = self.run.counts.double() * 0  # p_l, before the floor
        self.floored = self.latest.clone()  # the steps at which p_l was below the floor

    def direction(self, gradients: BatchGradients) -> Gradient:
        matrix = gradients.matrix()
        self.latest = matrix.cosines_with(self._whole_set())
        self.floored += self.latest.abs() < self.projection_floor
        self.uses += 1
        # A class without a gradient has no cosine, and must not stop the others.
        projections = self.latest.masked_fill(matrix.norms == 0, 1)

        def weighting(groups: GroupStatistics) -> Tensor:
            if self.rescale == "product":
                return self.product(groups, projections[groups.numbers])
            return self.inverse(groups, projections[groups.numbers], self.projection_floor)

        return matrix.weighted_sum(gradients.weights_of_rows(weighting, matrix))

    def measures(self) -> dict[str, Any]:
        if not self.uses:
            return {}
        if self.rescale == "product":
            return {"projection": self.latest}
        return {"projection": self.latest, "floor_rate": self.floored / self.uses}

    def cancels_class_weights(self) -> bool:
        return True

    def whole_set_passes(self, steps: int) -> int:
        return ceil(steps / self.refresh)

    def _whole_set(self) -> GradientMatrix:
        if self.uses % self.refresh == 0:
            self.whole_set = None  # makes room
            if self.refresh > 1:
                self.taken_at = self._copy_of_weights()
            self.whole_set = self.run.whole_set()
        elif self.whole_set is None:  # resumed between two refreshes
            current_weights = self._copy_of_weights()
            self.run.model.load_state_dict(self.taken_at)
            self.whole_set = self.run.whole_set()
            self.run.model.load_state_dict(current_weights)
        assert self.whole_set is not None
        return self.whole_set

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.run.model.state_dict().items()}
