from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import integer, not_negative
from pcngd.config.options import option

if TYPE_CHECKING:
    from torch import Tensor


class DANN(Objective):
    """ERM, while the last layer's inputs work against a classifier of their domain.

    With D that classifier's loss, it descends D, and the network descends the mean of R_e − λ·D.
    Ganin et al., "Domain-Adversarial Training of Neural Networks", 2016.

    Args:
        dann_weight: λ, once it has risen.
        dann_ramp: The steps over which λ rises from 0.
        dann_width: The units in the classifier's one hidden layer.

    Example:
        >>> [DANN(dann_weight=2, dann_ramp=100).weight(step) for step in (0, 50, 500)]
        [0.0, 1.0, 2.0]
    """

    dann_weight: float = option(1.0, "the weight λ of DANN's reversed gradient", not_negative, tuned=True)
    dann_ramp: int = option(1000, "the number of steps over which DANN's λ rises from 0", integer(0), tuned=True)
    dann_width: int = option(
        64, "the number of hidden units in DANN's domain classifier", integer(1, 2**16), tuned=True
    )

    adapts_features = True
    with_one_domain = "is ERM"

    def start(self) -> None:
        from torch import nn

        self.classifier = nn.Sequential(
            nn.Linear(self.run.feature_width, self.dann_width),
            nn.ReLU(),
            nn.Linear(self.dann_width, len(self.run.counts)),
        )
        self.recognised = self.run.counts * float("nan")

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        import torch

        logits, features = self.run.logits_and_features(batch.inputs)
        # The same values, with the gradient reversed and weighted.
        reversed_features = features.detach() - self.weight(step) * (features - features.detach())
        guesses = self.classifier(reversed_features)
        domains = torch.cat([batch.targets.new_full((size,), number) for number, size in enumerate(batch.sizes)])
        self.recognised = batch.means((guesses.argmax(1) == domains).double())
        confusion = torch.nn.functional.cross_entropy(guesses, domains, reduction="none")
        return batch.means(self.run.loss(logits, batch.targets) + confusion).mean()

    def weight(self, step: int) -> float:
        if step < self.dann_ramp:
            return self.dann_weight * (step / self.dann_ramp)
        return float(self.dann_weight)

    def measures(self) -> dict[str, Any]:
        return {"domains/recognised": self.recognised}
