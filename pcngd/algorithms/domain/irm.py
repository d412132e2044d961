from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import integer, not_negative, one_of
from pcngd.config.options import option
from pcngd.errors import notice

if TYPE_CHECKING:
    from torch import Tensor


class IRM(Objective):
    """The mean of R_e + λ·(∂R_e(w·logits)/∂w at w = 1)². Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019."""

    irm_weight: float = option(100.0, "IRM: the penalty's weight λ after the warm-up", not_negative, tuned=True)
    irm_warmup: int = option(500, "IRM: the first steps, in which λ is 1", integer(0), tuned=True)
    irm_switch: str = option(
        "divide",
        "IRM, after the warm-up: divide the objective by λ, or reset the optimiser",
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
        w = logits.new_ones(len(logits), 1, requires_grad=True)  # one for each example, so one pass serves all domains
        losses = self.run.loss(w * logits, batch.targets)
        (slopes,) = torch.autograd.grad(losses.sum(), w, create_graph=True)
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
