from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import not_negative
from pcngd.config.options import option

if TYPE_CHECKING:
    from torch import Tensor


class CORAL(Objective):
    """ERM + γ·the mean, over pairs of domains, of how far their features' means and covariances differ.

    Each difference is a mean of squares over the entries, and the features are the last linear layer's inputs.
    Sun and Saenko, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation", 2016.

    Args:
        coral_weight: γ.

    Example:
        >>> import torch
        >>> features = torch.tensor([[0.0], [2.0]])
        >>> CORAL().mismatch([features, features + 3])
        tensor(9.)
    """

    coral_weight: float = option(
        1.0, "the weight γ of CORAL's penalty on the mismatch between the domains' features", not_negative, tuned=True
    )

    fewest_examples = 2
    fewest_in_whole_set = 2
    adapts_features = True
    with_one_domain = "is ERM"

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        logits, features = self.run.logits_and_features(batch.inputs)
        risks = batch.means(self.run.loss(logits, batch.targets))
        return risks.mean() + self.coral_weight * self.mismatch(features.split(batch.sizes))

    def mismatch(self, features_by_domain: Sequence[Tensor]) -> Tensor | float:
        moments = [_moments(features) for features in features_by_domain]
        mismatches = [
            (mean - other_mean).square().mean() + (covariance - other_covariance).square().mean()
            for (mean, covariance), (other_mean, other_covariance) in combinations(moments, 2)
        ]
        return sum(mismatches) / max(1, len(mismatches))


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """torch.cov would make each step wait for the GPU."""
    mean = features.mean(0)
    centred = features - mean
    return mean, centred.T @ centred / (len(features) - 1)
