"""Differential privacy for whole clients (McMahan et al., 2018), and what an update reveals without it.

The ε holds if one client can move the sum of the updates by at most --clip, and if nothing else that reaches the model
depends on the clients' data. The options that would break this are refused in `ClientOptions`, and the data here.
"""

import os
import warnings

import numpy as np
import torch
from torch import Tensor

from pcngd.algorithms.federated.options import no_epsilon
from pcngd.data.prepare import Data
from pcngd.errors import BadInput
from pcngd.gradients.gradient import Loss
from pcngd.gradients.matrix import row_products
from pcngd.training.clients.population import Population

ORDERS = [*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512]


class Accountant:
    """Opacus's Rényi accountant, for clients that are each drawn with chance `rate`."""

    def __init__(self, rate: float, noise: float, delta: float) -> None:
        try:
            from opacus.accountants.analysis import rdp
        except ImportError:
            raise BadInput("--noise needs Opacus, which is not installed; run `pip install opacus`.") from None
        self.privacy_spent = rdp.get_privacy_spent
        self.delta = delta
        self.each_round = rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=ORDERS)

    def epsilon(self, rounds: int) -> float:
        if rounds == 0:
            return 0.0
        with warnings.catch_warnings(action="ignore"):  # that the best order is an end of the list: ε still holds
            epsilon, _ = self.privacy_spent(orders=ORDERS, rdp=rounds * self.each_round, delta=self.delta)
        return max(0.0, float(epsilon))


def check_inputs_and_classes_are_public(data: Data, clients: Population, named_classes: tuple[str, ...]) -> None:
    """The network's input and output layers must not show what one client holds."""
    if "table" in data.preprocessing:
        raise no_epsilon(
            "a table's means, deviations and categories are computed from all clients' rows",
            "encode the columns with public constants, and save them as floats in .npz files",
        )
    is_known = np.count_nonzero(clients.counts, axis=0) > 1
    if data.holders is None:  # the server holds the test examples
        is_known[data.splits["test"].labels] = True
    for name, known in zip(data.names, is_known, strict=True):
        if not known and name.casefold().replace(" ", "") not in named_classes:
            raise no_epsilon(
                f"one client alone holds the class {name!r}, and the network's outputs would show that",
                "list the classes by name with --classes, if they are public",
            )


def check_loss_ignores_counts(loss: Loss, name: str, classes: int, like: Tensor) -> None:
    """The loss was made with NaN for each class count, so one that reads them gives NaN."""
    targets = torch.arange(classes, device=like.device)
    if loss(like.new_zeros(classes, classes), targets).isnan().any():
        raise no_epsilon(
            f"--loss {name} uses the class counts of all clients",
            "use a loss that does not, and balance each client's classes with --local-rule SGD+O or PCNSGD+O",
        )


def secret_noise(like: Tensor) -> Tensor:
    """Standard normal, from the system's cryptographic source: torch's generator has only 2³² seeds to try."""
    random_bits = np.frombuffer(os.urandom(8 * like.numel()), np.uint64)
    uniform = ((random_bits >> 12) + 0.5) / 2**52
    normal: Tensor = torch.special.ndtri(torch.from_numpy(uniform))
    return normal.view(like.shape).to(like)


def seeded_noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, dtype=like.dtype).to(like.device)


def clipped(vectors: Tensor, clients: list[int], bound: float) -> Tensor:
    """All the rows that one client sends have, together, a norm of at most `bound`. `clients` names each row's."""
    senders = torch.from_numpy(np.unique(clients, return_inverse=True)[1]).to(vectors.device)
    squares = row_products(vectors, vectors)
    norms = torch.zeros_like(squares).index_add_(0, senders, squares).sqrt()
    factors = (bound / norms[senders]).clamp(max=1)
    return vectors * factors.to(vectors.dtype)[:, None]


def reconstruct(weight_change: Tensor, bias_change: Tensor) -> Tensor:
    """The input behind a linear layer's update from one example: each row is the input times its bias's change."""
    return bias_change @ weight_change / (bias_change @ bias_change)
