"""Matrix products: `nn.Linear`, `addmm`, `matmul`, `einsum` and the projections of attention all end in these."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.costs import matrix_products
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.elementwise import broadcast, scaled
from pcngd.gradients.layers.shapes import TRANSPOSES, permutation_of
from pcngd.gradients.operation import Axis, Flow, Operation, Rule, SharedUse, stem_of
from pcngd.gradients.precision import upcast
from pcngd.gradients.products import Factors, Product
from pcngd.gradients.terms import PerExample, Term


class LinearFactors(Factors):
    def __init__(self, inputs: Tensor, grad_outputs: Tensor, shape: Sequence[int]) -> None:
        """Both are (example, position, feature). `shape` is the weight's, with the output's features first."""
        self.inputs = inputs
        self.grad_outputs = grad_outputs
        self.shape = shape
        self.positions = inputs.shape[1]
        self.fan_in = inputs.shape[2]
        self.fan_out = grad_outputs.shape[2]

    def to_weight(self, gradients: Tensor) -> Tensor:
        return gradients.view(*gradients.shape[:-2], *self.shape)

    def joined(self, others: Sequence[Factors]) -> Factors | None:
        """More uses of a weight, as in a recurrent layer, are more positions."""
        if not all(isinstance(other, LinearFactors) and other.fan_in == self.fan_in for other in others):
            return None
        uses = [self, *others]
        inputs = torch.cat([use.inputs for use in uses], dim=1)
        return LinearFactors(inputs, torch.cat([use.grad_outputs for use in uses], dim=1), self.shape)


def product(names: tuple[str, str], op: Operation, index: int, has_alpha: bool = False) -> Flow:
    """left @ right, of matrices or stacks of them. `names` are those under which autograd saved the two."""
    ndim = len(op.shape)
    dim = op.axis.dim
    is_left = index == has_alpha
    if dim != ndim - 2 + is_left:
        return op.along(index, dim)
    if op.is_complex():
        return None
    edge = op.before_casts(op.edges[index])
    is_transposed = False
    if ndim == 2 and stem_of(type(edge[0])) in TRANSPOSES and edge[0] not in op.watch.hooked:
        is_transposed = permutation_of(edge[0], 2) == [1, 0]
        edge = op.before_casts(edge[0].next_functions[0])  # type: ignore[arg-type]
    shape = op.shapes[edge[0]][edge[1]]
    axis = op.axis

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        other = saved[names[is_left]].to_dense()
        grad = scaled(grad, saved["alpha"]) if has_alpha else grad
        inputs, grad_outputs = (axis.by_example(values, len(groups.ids)) for values in (other, grad))
        if is_left == is_transposed:  # the weight has its inputs first, and Σ a δᵀ is the same kind of sum
            inputs, grad_outputs = grad_outputs, inputs
        if ndim == 3 and shape[0] > 1:
            inputs, grad_outputs = (values.transpose(1, 2).flatten(0, 1) for values in (inputs, grad_outputs))
            rows = matrix_products(grad_outputs.mT, inputs)  # one for each example and each matrix of the stack
            return PerExample(rows.reshape(len(groups.ids), -1), shape, groups)
        return Product(LinearFactors(inputs.flatten(2), grad_outputs.flatten(2), shape), groups)

    return SharedUse(edge, term)


def product_with_bias(names: tuple[str, str], op: Operation, index: int) -> Flow:
    if index == 0:
        return broadcast(op, 0, lambda grad, saved: scaled(grad, saved["beta"]))
    return product(names, op, index, has_alpha=True)


def matrix_times_vector(op: Operation, index: int) -> Flow:
    if index == 0:
        return op.along(0, 0)
    shape = op.input_shape(1)
    axis = Axis(0, op.axis.run)

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        rows = axis.by_example(upcast(saved["self"].to_dense()) * grad[:, None], len(groups.ids))
        return PerExample(rows.sum(1), shape, groups)

    return None if op.is_complex() else op.shared(1, term)


RULES: dict[str, Rule] = {
    "Mm": partial(product, ("self", "mat2")),
    "Bmm": partial(product, ("self", "mat2")),
    "Addmm": partial(product_with_bias, ("mat1", "mat2")),
    "Baddbmm": partial(product_with_bias, ("batch1", "batch2")),
    "Mv": matrix_times_vector,
}
