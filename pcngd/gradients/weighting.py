"""From the groups' gradients g_l to the weights w_l of the direction Σ_l w_l·g_l."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from pcngd.gradients.gradient import Gradient

SMALLEST_NORM = 1e-12


class GroupGradients(Protocol):
    @property
    def norms(self) -> Tensor: ...

    def gram(self) -> Tensor: ...

    def weighted_sum(self, weights: Tensor) -> Gradient: ...


class GroupStatistics:
    """What a weighting function knows of a batch's groups, when it chooses the weights w_l of d = Σ_l w_l·g_l.

    g_l is the gradient of the summed loss of group l, over all trainable parameters. Only the groups that are present
    in the batch appear, in rising order of their numbers, and the function returns one weight for each. The weights
    1 / ‖g_l‖ give the per-class normalisation of Francazi, Baity-Jesi and Lucchi, ICML 2023 (arXiv 2207.00391).

    Attributes:
        numbers: each group's number. Use them to index a tensor that has an entry for every class.
        sizes: how many examples each group has in the batch.
        norms: each group's ‖g_l‖.
        gram: the matrix of the inner products ⟨g_l, g_m⟩. It is computed only if you read it.

    Example:
        >>> import pcngd
        >>> def tempered(groups):
        ...     print(groups.numbers.tolist(), groups.sizes.tolist(), groups.gram.shape)
        ...     return groups.norms**-0.5
        >>> targets = torch.tensor([2, 0, 0, 0, 2])
        >>> result = pcngd.backward(torch.nn.Linear(4, 3), torch.randn(5, 4), targets, weights=tempered)
        [0, 2] [3, 2] torch.Size([2, 2])
    """

    def __init__(self, numbers: Tensor, sizes: Tensor, norms: Tensor, gram: Callable[[], Tensor]) -> None:
        self.numbers = numbers
        self.sizes = sizes
        self.norms = norms
        self._gram = gram

    @cached_property
    def gram(self) -> Tensor:
        return self._gram()


Weighting = Callable[[GroupStatistics], Any]
# For groups that come a few at a time: from their norms, and their places among all groups, to their weights.
Weigh = Callable[[Tensor, slice | Tensor], Tensor]


def inverse_norms(norms: Tensor, places: slice | Tensor | None = None) -> Tensor:
    """1 / ‖g_l‖, for `pcngd.backward` and `normalised_sum`. The runner's rules call `CodeBlocks.unit_norm` instead."""
    return norms.clamp(min=SMALLEST_NORM).reciprocal()


def weights_from(
    weighting: Weighting,
    gradients: GroupGradients,
    rows: Tensor,
    numbers: Tensor,
    sizes: Tensor,
    dtype: torch.dtype,
    scale: Any = 1,
) -> Tensor:
    """Calls a weighting, and returns a weight for each of `gradients`' groups.

    It sees only the groups at the indices `rows`, which have these `numbers` and `sizes`. The others get 0.
    `scale` is a factor that the losses were multiplied by, and that the weighting must not see.
    """
    order = numbers.argsort()
    rows = rows[order]
    dtype = torch.promote_types(dtype, torch.float32)
    statistics = GroupStatistics(
        numbers[order],
        sizes[order],
        (gradients.norms[rows] / scale).to(dtype),
        lambda: (gradients.gram()[rows][:, rows] / scale / scale).to(dtype),
    )
    chosen = torch.as_tensor(weighting(statistics), dtype=torch.float64, device=rows.device).detach()
    if chosen.shape != rows.shape:
        raise ValueError(
            f"weights must return one value for each of the {len(rows)} groups that are present, "
            f"not shape {tuple(chosen.shape)}; to weigh by group number, index with groups.numbers"
        )
    weights = torch.zeros_like(gradients.norms).index_copy_(0, rows, chosen)
    return weights.masked_fill_(gradients.norms == 0, 0)  # a zero gradient adds nothing, even at an infinite weight


def same_draws_afterwards(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
