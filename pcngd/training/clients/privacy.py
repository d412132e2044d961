"""Differential privacy for whole clients (McMahan et al., 2018), and what an update reveals without it."""

import os
import warnings

import numpy as np
import torch
from torch import Tensor

from pcngd.errors import BadInput
from pcngd.gradients.matrix import row_products

ORDERS = [*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512]


class Accountant:
    """Opacus's Rényi accountant, for clients that are each drawn with chance `rate`."""

    def __init__(self, rate: float, noise: float, delta: float) -> None:
        try:
            from opacus.accountants.analysis import rdp
        except ImportError:
            raise BadInput("--noise needs Opacus, which is not installed; run `pip install opacus`.") from None
        self.spent, self.delta = rdp.get_privacy_spent, delta
        self.each_round = rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=ORDERS)

    def epsilon(self, rounds: int) -> float:
        with warnings.catch_warnings(action="ignore"):  # that the best order is an end of the list: ε still holds
            epsilon, _ = self.spent(orders=ORDERS, rdp=rounds * self.each_round, delta=self.delta)
        return max(0.0, float(epsilon)) if rounds else 0.0


def gaussian_noise(like: Tensor, seed: int | None) -> Tensor:
    """Without a seed, from the system's cryptographic source: torch's generator has only 2³² seeds to try."""
    if seed is not None:
        return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), dtype=like.dtype).to(like.device)
    uniform = ((np.frombuffer(os.urandom(8 * like.numel()), np.uint64) >> 12) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform)).view(like.shape).to(like)  # type: ignore[no-any-return]


def clipped(vectors: Tensor, senders: Tensor, most: float) -> Tensor:
    """All that one sender sends has a norm of at most `most`. `senders` numbers each row's, from 0."""
    squares = row_products(vectors, vectors)
    norms = torch.zeros_like(squares).index_add_(0, senders, squares).sqrt()
    return vectors * (most / norms[senders]).clamp(max=1).to(vectors.dtype)[:, None]


def reconstruct(weight_change: Tensor, bias_change: Tensor) -> Tensor:
    """The input behind a linear layer's update from one example: each row is the input times its bias's change."""
    return bias_change @ weight_change / (bias_change @ bias_change)
