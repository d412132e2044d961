"""Where ordinary backward passes cost less than tracing the graph: one group, or a few in a small perceptron."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from pcngd.gradients.gradient import Gradient, gradient_of, weighted_loss
from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.elementwise import ARITHMETIC, WITHOUT_WEIGHTS
from pcngd.gradients.layers.shapes import RESHAPES
from pcngd.gradients.operation import is_leaf, stem_of
from pcngd.gradients.parts import Part
from pcngd.gradients.precision import inner_products, upcast
from pcngd.gradients.saturation import without_saturation
from pcngd.gradients.slowdown import with_checkpointing_explained
from pcngd.gradients.terms import Squares
from pcngd.gradients.watch import Watch

# For each linear layer, in multiply-adds of its forward pass: the engine's fixed cost, and that of a backward pass.
ENGINE_OVERHEAD = 6e6
PASS_OVERHEAD = 6e5
# Beside its linear layers, the operations of a perceptron and its loss.
LIGHT = {*RESHAPES, *ARITHMETIC, *WITHOUT_WEIGHTS, "T", "NativeLayerNorm", "LogSoftmax", "NllLoss"}


def are_passes_cheaper(graph: Graph, watch: Watch, groups: Groups) -> bool:
    """Whether `FewGroups` beats the engine. It is exact for any model, so a wrong answer costs only time."""
    extra_passes = groups.count - 1
    if extra_passes * PASS_OVERHEAD > ENGINE_OVERHEAD or watch.hooked or watch.saw_nodes:
        return False
    saving = 0.0
    for node in graph.nodes:
        stem = stem_of(type(node))
        if stem in ("Addmm", "Mm"):
            rows = graph.shapes[node][0][0]
            multiply_adds = rows * prod(node._saved_mat2_sym_sizes or [ENGINE_OVERHEAD])  # type: ignore[attr-defined]
            saving += ENGINE_OVERHEAD - extra_passes * (PASS_OVERHEAD + multiply_adds)
        elif stem not in LIGHT and not is_leaf(node):
            return False
    return saving > 0 and bool(graph.parameters)


class OneGroup(Part):
    """All parameters, where all examples are of one group."""

    def __init__(self, parameters: Sequence[Tensor], losses: Tensor) -> None:
        self.parameters = parameters
        # The graph is kept, as on the other ways, for a cached weight that the next call uses again.
        self.gradient = gradient_of(losses, parameters, torch.ones_like(losses), keep_graph=True)

    def squares(self) -> list[Squares]:
        return [Squares(self.gradient.norm().square()[None])] if self.gradient else []

    def gram(self, without_ghosts: bool) -> Tensor | float:
        return 0.0  # the norm gives its one entry

    def stack(self, groups: range) -> Gradient:
        return Gradient((parameter, part[None]) for parameter, part in self.gradient.items())

    def weighted_sum(self, weights: Tensor) -> Gradient:
        total = Gradient()
        total.add(self.gradient, weights[0])
        return total


class FewGroups(Part):
    """All parameters, by a backward pass over the whole batch for each group. A row holds a group's gradient."""

    def __init__(self, parameters: Sequence[Tensor], losses: Tensor, groups: Groups) -> None:
        self.parameters = parameters
        members = torch.eye(groups.count, dtype=losses.dtype, device=losses.device).index_select(1, groups.ids)
        parts: list[Tensor] = []
        with without_saturation(losses), with_checkpointing_explained():
            for is_member in members.unbind():
                parts += torch.autograd.grad(weighted_loss(losses, is_member), parameters, retain_graph=True)
        self.rows = upcast(_flatten_dense_tensors(parts)).view(groups.count, -1)

    def squares(self) -> list[Squares]:
        return [Squares(self.rows.square().sum(1))]

    def gram(self, without_ghosts: bool) -> Tensor:
        return inner_products(self.rows)

    def stack(self, groups: range) -> Gradient:
        return Gradient.from_flat(self.rows[groups.start : groups.stop], self.parameters)

    def weighted_sum(self, weights: Tensor) -> Gradient:
        parts = _unflatten_dense_tensors(weights @ self.rows, self.parameters)
        return Gradient(zip(self.parameters, parts, strict=True))
