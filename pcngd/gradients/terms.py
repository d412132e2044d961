"""Every group's gradient of one tensor, held in whichever form is cheapest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from pcngd.gradients.groups import Groups
from pcngd.gradients.precision import squared_norms

# Per-example gradients up to this size wait for the others, and are all added up by one call.
SMALL = 2**12


class Squares(NamedTuple):
    """By group."""

    values: Tensor  # the squared norms
    # For ghost norms, what the squares would be if no two products overlapped. Far below it, they have lost digits.
    mass: Tensor | None = None


class Term(ABC):
    def materialise(self) -> None:  # noqa: B027
        """Does at once the work that lets the layer's input and its `grad_output` be freed."""

    def joined(self, others: Sequence["Term"]) -> "Term | None":
        """One term for the sum, where a tensor is used several times. None if they are too unlike."""
        return None

    @abstractmethod
    def squares(self) -> Squares: ...

    @abstractmethod
    def stack(self, groups: range) -> Tensor:
        """These groups' gradients, along a new first dimension."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σ_l weights[l]·g_l"""


class PerExample(Term):
    """From each example's gradient, flattened."""

    def __init__(self, rows: Tensor, shape: Sequence[int], groups: Groups) -> None:
        self.rows, self.shape, self.groups = rows, shape, groups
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

    def stack(self, groups: range) -> Tensor:
        return self._sums()[groups.start : groups.stop].view(len(groups), *self.shape)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (weights.to(self.rows.dtype) @ self._sums()).view(self.shape)

    def _sums(self) -> Tensor:
        if not self.is_added_up:
            self.rows, self.is_added_up = self.groups.add_up(self.rows), True
        return self.rows


class Sum(Term):
    """Of unlike uses of one tensor. Their gradients overlap, so they are materialised and added."""

    def __init__(self, terms: Sequence[Term], groups: Groups) -> None:
        self.terms, self.groups = terms, groups

    def squares(self) -> Squares:
        groups = range(self.groups.count)
        return Squares(torch.cat([squared_norms(self.stack(groups[one : one + 1])) for one in groups]))

    def stack(self, groups: range) -> Tensor:
        return reduce(torch.add, (term.stack(groups) for term in self.terms))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return reduce(torch.add, (term.weighted_sum(weights) for term in self.terms))
