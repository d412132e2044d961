"""The test that a backward pass keeps the examples apart: scale each group's loss, and see which rows follow."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from pcngd.gradients.groups import Groups
from pcngd.gradients.precision import rounding

Gradients = Sequence[Tensor | None]  # of a node's outputs, or of its inputs


class Scaling:
    """`dtypes` are those in which the backward pass computes."""

    def __init__(self, losses: Tensor, groups: Groups, dtypes: Collection[torch.dtype]) -> None:
        self.losses = losses
        self.groups = groups
        self.has_fp16 = torch.float16 in dtypes
        if losses.is_cpu and not self.has_fp16:  # a CPU repeats its sums exactly
            dtypes = [torch.promote_types(dtype, torch.float32) for dtype in dtypes]
        # A GPU adds in any order, and the least precise step then decides how far two passes differ.
        self.tolerance = max(1e-12, *(4 * rounding(dtype, losses.device) for dtype in dtypes))
        # Gradients this small have lost digits to underflow.
        self.negligible = torch.finfo(torch.float16).tiny if self.has_fp16 else 1e-30

    def rounds(self) -> Iterator[Tensor]:
        """Each example's group's factor, in as many rounds as it takes for every two groups to differ in one.

        Powers of two add no rounding. 0 exposes code that counts entries, and 1 would hide code that normalises.
        """
        exponents = [-1, 1] if self.has_fp16 else [exponent for exponent in range(-8, 9) if exponent]
        powers = [sign * 2.0**exponent for sign in (1, -1) for exponent in exponents]
        levels = self.losses.new_tensor([0, *powers])
        digit = 1
        while digit < self.groups.count:
            yield levels[self.groups.ids // digit % len(levels)]
            digit *= len(levels)

    def holds(self, before: Tensor | None, after: Tensor | None, factors: Tensor, stride: int) -> Tensor:
        """Whether each example's entries of a gradient with this stride have grown by its factor."""
        if before is None or after is None:
            return self.losses.new_tensor(before is after, dtype=torch.bool)
        by_example = (-1, len(factors), stride)
        expected = before.reshape(by_example) * factors.to(before.dtype)[:, None]
        errors = _largest_by_example(after.to_dense().reshape(by_example) - expected)
        return (errors <= self.tolerance * _largest_by_example(expected) + self.negligible * factors.abs()).all()

    def is_unchanged(self, before: Tensor | None, after: Tensor | None) -> bool:
        if before is None or not before.numel():
            return True
        return bool(self.holds(before, after, self.losses.new_ones(1), before.numel()))


def _largest_by_example(values: Tensor) -> Tensor:
    # What is not finite says nothing: it is either masked further back, or makes the direction NaN on any path.
    return values.abs().nan_to_num_(0, 0).amax((0, 2))
