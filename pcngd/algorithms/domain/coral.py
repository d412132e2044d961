from __future__ import annotations

from itertools import combinations
from typing import TYPE_CHECKING

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import not_negative
from pcngd.config.options import option

if TYPE_CHECKING:
    from torch import Tensor


class CORAL(Objective):
    """ERM + γ·the mean, over pairs of domains, of how far their features' means and covariances differ.

    Each difference is a mean of squares over the entries. Sun and Saenko, 2016.
    """

    coral_weight: float = option(1.0, "CORAL: the weight γ of the features' mismatch", not_negative, tuned=True)

    fewest_examples = fewest_in_whole_set = 2
    adapts_features = True
    with_one_domain = "is ERM"

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        logits, features = self.run.logits_and_features(batch.inputs)
        moments = [_moments(own) for own in features.split(batch.sizes)]
        mismatches = [
            (mean - other_mean).square().mean() + (covariance - other_covariance).square().mean()
            for (mean, covariance), (other_mean, other_covariance) in combinations(moments, 2)
        ]
        risks = batch.means(self.run.loss(logits, batch.targets))
        return risks.mean() + self.coral_weight * sum(mismatches) / max(1, len(mismatches))


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """torch.cov would make each step wait for the GPU."""
    mean = features.mean(0)
    centred = features - mean
    return mean, centred.T @ centred / (len(features) - 1)
