"""Every group's gradient at once, one to a row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pcngd.gradients.gradient import Gradient
from pcngd.gradients.precision import full_precision, upcast

# Sums run over this many columns in the rows' precision, and from there on in fp64.
COLUMNS_AT_ONCE = 2**14


class GradientMatrix:
    def __init__(self, rows: Tensor, parameters: Sequence[Tensor]) -> None:
        self.rows = rows
        self.parameters = parameters
        self.norms = row_products(rows, rows).sqrt()

    def weighted_sum(self, weights: Tensor) -> Gradient:
        with full_precision(self.rows):
            return Gradient.from_flat(weights.to(self.rows.dtype) @ self.rows, self.parameters)

    def gram(self) -> Tensor:
        with full_precision(self.rows):
            return self.rows @ self.rows.T

    def cosines_with(self, other: "GradientMatrix") -> Tensor:
        """Between each group's two gradients; 0 where one of them is zero."""
        lengths = (self.norms * other.norms).clamp(min=torch.finfo(torch.float64).tiny)
        return (row_products(self.rows, other.rows) / lengths).clamp(-1, 1)


def zero_matrix(rows: int, parameters: Sequence[Tensor]) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Room for some groups' gradients, and each parameter's columns of it."""
    widths = [parameter.numel() for parameter in parameters]
    matrix = upcast(parameters[0].new_zeros(0)).new_zeros(rows, sum(widths))
    return matrix, dict(zip(parameters, matrix.split(widths, dim=1), strict=True))


def cosine_matrix(rows: Tensor) -> Tensor:
    """Between every two rows; NaN for a zero row."""
    products = torch.stack([(wide := part.double()) @ wide.T for part in rows.split(16 * COLUMNS_AT_ONCE, 1)]).sum(0)
    lengths = products.diagonal().sqrt()
    return (products / lengths / lengths[:, None]).clamp(-1, 1)


def row_products(first: Tensor, second: Tensor) -> Tensor:
    width = COLUMNS_AT_ONCE if first.is_cpu else 256 * COLUMNS_AT_ONCE
    parts = zip(first.split(width, 1), second.split(width, 1), strict=True)
    return torch.stack([(left * right).sum(1) for left, right in parts]).double().sum(0)
