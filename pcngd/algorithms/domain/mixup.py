from __future__ import annotations

from typing import TYPE_CHECKING

from pcngd.algorithms.domain import DomainBatch, Objective
from pcngd.config.checks import positive
from pcngd.config.options import option

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class Mixup(Objective):
    """The loss on λ·x_i + (1 − λ)·x_j, with the labels mixed alike, where i and j come from different domains.

    Zhang, Cissé, Dauphin and Lopez-Paz, "mixup: Beyond Empirical Risk Minimization", 2018.

    Args:
        mixup_alpha: λ is drawn from Beta(alpha, alpha). A small alpha leaves most examples nearly unmixed.

    Example:
        >>> import types
        >>> mixup = Mixup()
        >>> mixup.run = types.SimpleNamespace(seed=0)
        >>> partners, shares = mixup.draw(sizes=(1, 1), step=0)
        >>> partners.tolist()
        [1, 0]
    """

    mixup_alpha: float = option(
        0.2, "the algorithm Mixup draws its share λ from Beta(X, X), so a larger X mixes more", positive, tuned=True
    )

    with_one_domain = "mixes examples within it"

    def value(self, batch: DomainBatch, step: int) -> Tensor:
        import torch

        drawn_partners, drawn_shares = self.draw(batch.sizes, step)
        partners = torch.from_numpy(drawn_partners).to(batch.inputs.device, non_blocking=True)
        shares = torch.from_numpy(drawn_shares).to(batch.inputs, non_blocking=True)
        shares_of_inputs = shares.view(-1, *[1] * (batch.inputs.ndim - 1))
        logits = self.run.logits(torch.lerp(batch.inputs[partners], batch.inputs, shares_of_inputs))
        losses = self.run.loss(logits, batch.targets)
        partners_losses = self.run.loss(logits, batch.targets[partners])
        return batch.means(shares * losses + (1 - shares) * partners_losses).mean()

    def draw(self, sizes: tuple[int, ...], step: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's partner and λ. The domains form a random ring, and each mixes with the next, at a λ of its own."""
        import numpy as np

        from pcngd.seeds import DOMAIN_DRAWS

        rng = np.random.default_rng([self.run.seed, DOMAIN_DRAWS, step])
        ring = rng.permutation(len(sizes))
        following = np.roll(ring, -1)[np.argsort(ring)]
        starts = np.cumsum([0, *sizes])
        partners = [
            starts[other] + np.resize(rng.permutation(sizes[other]), size)
            for size, other in zip(sizes, following, strict=True)
        ]
        shares = rng.beta(self.mixup_alpha, self.mixup_alpha, len(sizes))
        return np.concatenate(partners), np.repeat(shares, sizes)
