"""Every group's gradient of one tensor, held in whichever form is cheapest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from pcngd.gradients.groups import Groups
from pcngd.gradients.precision import inner_products, squared_norms

# Per-example gradients up to this size wait for the others, and are all added up by one call.
SMALL = 2**12


class Squares(NamedTuple):
    """By group."""

    values: Tensor  # the squared norms
    # For ghost norms, the sum of the absolute values of their terms. Far below it, a square has lost digits.
    mass: Tensor | None = None
    rounding: float = 0.0  # the relative error of each of the weighted sum's terms, where there is a mass


class Term(ABC):
    def materialise(self) -> None:  # noqa: B027
        """Does at once the work that lets the layer's input and its `grad_output` be freed."""

    def joined(self, others: Sequence["Term"]) -> "Term | None":
        """One term for the sum, where a tensor is used several times. None if they are too unlike."""
        return None

    @abstractmethod
    def squares(self) -> Squares: ...

    @abstractmethod
    def gram(self, without_ghosts: bool) -> Tensor:
        """The inner products of every two groups' gradients. Without ghost norms, they survive cancellation."""

    @abstractmethod
    def stack(self, groups: range) -> Tensor:
        """These groups' gradients, along a new first dimension."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σ_l weights[l]·g_l"""


class PerExample(Term):
    """From each example's gradient, flattened."""

    def __init__(self, rows: Tensor, shape: Sequence[int], groups: Groups) -> None:
        self.rows = rows
        self.shape = shape
        self.groups = groups
        self.is_added_up = False

    def materialise(self) -> None:
        if prod(self.shape) > SMALL:
            self._sums()

    def joined(self, others: Sequence[Term]) -> Term | None:
        rows = [other.rows for other in others if isinstance(other, PerExample)]
        if len(rows) < len(others):
            return None
        return PerExample(torch.stack([self.rows, *rows]).sum(0), self.shape, self.groups)

    def squares(self) -> Squares:
        return Squares(squared_norms(self._sums()))

    def gram(self, without_ghosts: bool) -> Tensor:
        return inner_products(self._sums())

    def stack(self, groups: range) -> Tensor:
        return self._sums()[groups.start : groups.stop].view(len(groups), *self.shape)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (weights.to(self.rows.dtype) @ self._sums()).view(self.shape)

    def _sums(self) -> Tensor:
        if not self.is_added_up:
            self.rows = self.groups.add_up(self.rows)
            self.is_added_up = True
        return self.rows
