from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import not_negative
from pcngd.config.options import option

if TYPE_CHECKING:
    from torch import Tensor


class GroupDRO(Objective):
    """Σ q_e·R_e, after q_e ← q_e·exp(η·R_e), normalised. So the domains with the highest loss gain weight.

    Sagawa, Koh, Hashimoto and Liang, "Distributionally Robust Neural Networks for Group Shifts", 2020.

    Args:
        dro_rate: η. At 0 it is ERM.

    Example:
        >>> import torch, types
        >>> dro = GroupDRO(dro_rate=1.0)
        >>> dro.run = types.SimpleNamespace(counts=torch.ones(2), logits=lambda x: x, loss=lambda logits, y: logits)
        >>> dro.start()
        >>> _ = dro.value(DomainBatch(torch.tensor([1.0, 3.0]), torch.zeros(2), sizes=(1, 1)), step=0)
        >>> dro.measures()
        {'domains/weight': tensor([0.1192, 0.8808])}
    """

    dro_rate: float = option(
        0.01,
        "the step size with which GroupDRO moves weight to the domains with the highest loss",
        not_negative,
        tuned=True,
    )

    with_one_domain = "is ERM"

    def start(self) -> None:
        self.log_q = self.run.counts * 0  # q itself would underflow

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        risks = self.risks(batch)
        self.log_q = (self.log_q + self.dro_rate * risks.detach()).log_softmax(0)
        return (self.log_q.exp() * risks).sum()

    def measures(self) -> dict[str, Any]:
        return {"domains/weight": self.log_q.softmax(0)}
