from __future__ import annotations

from typing import TYPE_CHECKING

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import positive
from pcngd.config.options import option

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class Mixup(Objective):
    """The loss on λ·x_i + (1 − λ)·x_j, with labels mixed alike. Zhang, Cissé, Dauphin and Lopez-Paz, 2018."""

    mixup_alpha: float = option(0.2, "Mixup: λ is drawn from Beta(alpha, alpha)", positive, tuned=True)

    with_one_domain = "mixes examples within it"

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        import torch

        drawn, device = self.draw(batch.sizes, step), batch.inputs.device
        partners, own = (torch.from_numpy(values).to(device, non_blocking=True) for values in drawn)
        own = own.to(batch.inputs.dtype)
        mixed = torch.lerp(batch.inputs[partners], batch.inputs, own.view(-1, *[1] * (batch.inputs.ndim - 1)))
        logits, loss = self.run.logits(mixed), self.run.loss
        return batch.means(own * loss(logits, batch.targets) + (1 - own) * loss(logits, batch.targets[partners])).mean()

    def draw(self, sizes: tuple[int, ...], step: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's partner and λ. The domains form a random ring, and each mixes with the next, at a λ of its own."""
        import numpy as np

        from pcngd.seeds import DOMAIN_DRAWS

        rng = np.random.default_rng([self.run.seed, DOMAIN_DRAWS, step])
        ring, starts = rng.permutation(len(sizes)), np.cumsum([0, *sizes])
        following = np.roll(ring, -1)[np.argsort(ring)]
        partners = [
            starts[other] + np.resize(rng.permutation(sizes[other]), size)
            for size, other in zip(sizes, following, strict=True)
        ]
        return np.concatenate(partners), np.repeat(rng.beta(self.mixup_alpha, self.mixup_alpha, len(sizes)), sizes)
