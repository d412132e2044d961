from __future__ import annotations

from typing import TYPE_CHECKING

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import integer, not_negative
from pcngd.config.options import option
from pcngd.errors import notice

if TYPE_CHECKING:
    from torch import Tensor


class VREx(Objective):
    """The mean of R_e + λ·their variance. As in IRM, the whole is divided by a λ above 1.

    Krueger et al., "Out-of-Distribution Generalization via Risk Extrapolation (REx)", 2021.

    Args:
        vrex_weight: λ, after the warm-up.
        vrex_warmup: The first steps, in which λ is 1.

    Example:
        >>> [VREx(vrex_weight=10.0, vrex_warmup=500).weight(step) for step in (499, 500)]
        [1.0, 10.0]
    """

    vrex_weight: float = option(
        100.0, "the weight λ of VREx's penalty on the variance of the domains' losses", not_negative, tuned=True
    )
    vrex_warmup: int = option(500, "the number of VREx's warm-up steps, in which λ is 1", integer(0), tuned=True)

    with_one_domain = "is ERM"

    def start(self) -> None:
        if 0 < self.run.budget <= self.vrex_warmup:
            notice(f"the run ends within --vrex-warmup {self.vrex_warmup}, so the variance's weight stays 1.")

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        risks = self.risks(batch)
        return risks.mean() + self.weight(step) * risks.var(correction=0)

    def weight(self, step: int) -> float:
        return 1.0 if step < self.vrex_warmup else self.vrex_weight

    def scale(self, step: int) -> float:
        return 1 / max(1, self.weight(step)) if len(self.run.counts) > 1 else 1.0
