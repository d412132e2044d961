from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import not_negative
from pcngd.config.options import option

if TYPE_CHECKING:
    from torch import Tensor


class GroupDRO(Objective):
    """Σ q_e·R_e, after q_e ← q_e·exp(η·R_e), normalised. Sagawa, Koh, Hashimoto and Liang, 2020."""

    dro_rate: float = option(0.01, "GroupDRO: the step size of the domains' weights", not_negative, tuned=True)

    with_one_domain = "is ERM"

    def start(self) -> None:
        self.log_q = self.run.counts * 0  # q itself would underflow

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        risks = self.risks(batch)
        self.log_q = (self.log_q + self.dro_rate * risks.detach()).log_softmax(0)
        return (self.log_q.exp() * risks).sum()

    def measures(self) -> dict[str, Any]:
        return {"domains/weight": self.log_q.softmax(0)}
