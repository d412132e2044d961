from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import integer, not_negative
from pcngd.config.options import option

if TYPE_CHECKING:
    from torch import Tensor


class DANN(Objective):
    """ERM, while the last layer's inputs work against a classifier of their domain. Ganin et al., 2016.

    With D that classifier's loss, it descends D, and the network descends the mean of R_e − λ·D.
    """

    dann_weight: float = option(1.0, "DANN: the weight λ of the reversed gradient", not_negative, tuned=True)
    dann_ramp: int = option(1000, "DANN: the steps over which λ rises from 0", integer(0), tuned=True)
    dann_width: int = option(64, "DANN: the domain classifier's hidden layer", integer(1, 2**16), tuned=True)

    adapts_features = True
    with_one_domain = "is ERM"

    def start(self) -> None:
        from torch import nn

        width, domains = self.dann_width, len(self.run.counts)
        self.classifier = nn.Sequential(nn.Linear(self.run.feature_width, width), nn.ReLU(), nn.Linear(width, domains))
        self.recognised = self.run.counts * float("nan")

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        import torch

        logits, features = self.run.logits_and_features(batch.inputs)
        # The same values, with the gradient reversed and weighted.
        guesses = self.classifier(features.detach() - self.weight(step) * (features - features.detach()))
        domains = torch.cat([batch.targets.new_full((size,), number) for number, size in enumerate(batch.sizes)])
        self.recognised = batch.means((guesses.argmax(1) == domains).double())
        confusion = torch.nn.functional.cross_entropy(guesses, domains, reduction="none")
        return batch.means(self.run.loss(logits, batch.targets) + confusion).mean()

    def weight(self, step: int) -> float:
        return self.dann_weight * (step / self.dann_ramp if step < self.dann_ramp else 1)

    def measures(self) -> dict[str, Any]:
        return {"domains/recognised": self.recognised}
