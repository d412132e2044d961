"""From the classes' gradients g_l to the direction d of a step, x ← x − η·d."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pcngd.gradients.batch import BatchGradients
    from pcngd.gradients.gradient import Gradient
    from pcngd.training.whole_set import WholeSet

Combine = Callable[["BatchGradients", "WholeSet"], "Gradient"]


def mean(batch: BatchGradients, whole_set: WholeSet) -> Gradient:
    """Σ g_l / b"""
    return batch.total(1 / batch.size)


def unit_norm(batch: BatchGradients, whole_set: WholeSet) -> Gradient:
    """Σ g_l / ‖g_l‖"""
    return batch.normalised_sum()


def unit_projection(batch: BatchGradients, whole_set: WholeSet) -> Gradient:
    """Σ g_l / (p_l ‖g_l‖), with p_l the cosine between g_l and the class's whole-set gradient."""
    from pcngd.gradients.weighting import unit_length

    gradients = batch.matrix()
    return gradients.weighted_sum(unit_length(gradients.norms) / whole_set.projections(gradients))
