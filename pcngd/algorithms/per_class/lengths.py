"""What BISECTION needs besides its formula: the length of any weighted sum of the classes' gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pcngd.algorithms.per_class import Rule

if TYPE_CHECKING:
    from torch import Tensor

    from pcngd.data.samplers import Sampler
    from pcngd.gradients.batch import BatchGradients
    from pcngd.gradients.gradient import Gradient
    from pcngd.gradients.weighting import GroupStatistics


class WithLengths(Rule):
    """A rule whose weights come from `formula(groups, length)`, where `length(w)` is ‖Σ_l w_l·g_l‖.

    The sums are really formed. Unit gradients nearly cancel, and a length from `groups.gram` then loses all its digits.
    """

    gradient_copies = 2  # the classes' gradients, and the engine's parts of them

    def __init__(self, batches: Sampler, formula: Callable[..., Tensor]) -> None:
        super().__init__(batches)
        self.formula = formula

    def direction(self, gradients: BatchGradients) -> Gradient:
        matrix = gradients.matrix()

        def length(weights: Tensor) -> Tensor:
            return matrix.weighted_sum(gradients.weights_of_rows(lambda groups: weights, matrix)).norm()

        def weighting(groups: GroupStatistics) -> Tensor:
            return self.formula(groups, length)

        return matrix.weighted_sum(gradients.weights_of_rows(weighting, matrix))
