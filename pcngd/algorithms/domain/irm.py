from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import integer, not_negative, one_of
from pcngd.config.options import option
from pcngd.errors import notice

if TYPE_CHECKING:
    from torch import Tensor


class IRM(Objective):
    """The mean of R_e + λ·(∂R_e(w·logits)/∂w at w = 1)².

    On a batch, the square is estimated by the product of two half-batches' derivatives.
    Arjovsky, Bottou, Gulrajani and Lopez-Paz, "Invariant Risk Minimization", 2019.

    Args:
        irm_weight: λ, after the warm-up.
        irm_warmup: The first steps, in which λ is 1.
        irm_switch: After the warm-up, `divide` divides the objective by a λ above 1, and `reset` resets the optimiser.

    Example:
        >>> irm = IRM(irm_weight=100.0, irm_warmup=500)
        >>> irm.weight(499), irm.weight(500), irm.scale(500)
        (1.0, 100.0, 0.01)
    """

    irm_weight: float = option(100.0, "the weight λ of IRM's penalty after the warm-up", not_negative, tuned=True)
    irm_warmup: int = option(500, "the number of IRM's warm-up steps, in which λ is 1", integer(0), tuned=True)
    irm_switch: str = option(
        "divide",
        "what IRM does when the warm-up ends: divide the objective by λ, or reset the optimiser",
        one_of(["divide", "reset"]),
    )

    fewest_examples = 2

    def start(self) -> None:
        self.penalties = self.run.counts * float("nan")
        if 0 < self.run.budget <= self.irm_warmup:
            notice(f"the run ends within --irm-warmup {self.irm_warmup}, so the penalty's weight stays 1.")

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        import torch

        logits = self.run.logits(batch.inputs)
        # A w for each example, so that one pass serves all domains.
        factors = logits.new_ones(len(logits), 1, requires_grad=True)
        losses = self.run.loss(factors * logits, batch.targets)
        (slopes,) = torch.autograd.grad(losses.sum(), factors, create_graph=True)
        if self.run.takes_whole_set:
            penalties = batch.means(slopes).square()
        else:  # a batch's own square would also penalise its variance
            penalties = torch.stack([part[::2].mean() * part[1::2].mean() for part in slopes.split(batch.sizes)])
        self.penalties = penalties.detach()
        return (batch.means(losses) + self.weight(step) * penalties).mean()

    def weight(self, step: int) -> float:
        return 1.0 if step < self.irm_warmup else self.irm_weight

    def scale(self, step: int) -> float:
        return 1 / max(1, self.weight(step)) if self.irm_switch == "divide" else 1.0

    def restarts_optimiser(self, step: int) -> bool:
        return self.irm_switch == "reset" and step == self.irm_warmup

    def measures(self) -> dict[str, Any]:
        return {"domains/penalty": self.penalties}
