"""A shortcut for a small perceptron, whose whole step takes less time than tracing its graph.

Where the graph is one chain of linear layers and entrywise functions, every row belongs to one example. A weight's
gradient is then δᵀa, and a group's is the same product with the other groups' rows of δ set to zero.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pcngd.gradients.gradient import Gradient
from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import Groups
from pcngd.gradients.operation import signed, stem_of
from pcngd.gradients.parts import Part
from pcngd.gradients.precision import inner_products, upcast
from pcngd.gradients.saturation import without_saturation
from pcngd.gradients.terms import Squares
from pcngd.gradients.watch import Watch

# The trace's fixed cost for each layer, in multiply-adds. The shortcut instead repeats each product for each group.
TRACING_COST = 7e6


class Layer(NamedTuple):
    node: Any
    input_name: str  # under which autograd saved the layer's input
    weight: Tensor | None  # None if it is frozen
    bias: Tensor | None


def layers_of_perceptron(graph: Graph, watch: Watch, groups: Groups) -> list[Layer]:
    """The linear layers, or none if the graph is anything but a small perceptron without hooks."""
    examples = len(groups.ids_on_host)
    layers = _chain_of_layers(graph, examples)
    parameters = _parameters_of(layers)
    if not parameters or len(set(map(id, parameters))) < len(parameters):
        return []
    has_hooks = watch.hooked or any(parameter._backward_hooks for parameter in parameters)
    if has_hooks or any(map(watch.has_own_hooks, graph.nodes)):
        return []
    repeated = (groups.count - 1) * examples * sum(parameter.numel() for parameter in parameters)
    return layers if repeated < TRACING_COST * len(layers) else []


class Perceptron(Part):
    """All its parameters. A row holds a group's whole gradient."""

    def __init__(self, layers: list[Layer], losses: Tensor, groups: Groups) -> None:
        self.parameters = _parameters_of(layers)
        outputs: Any = [GradientEdge(layer.node, 0) for layer in layers]
        with torch.enable_grad(), without_saturation(losses):
            grad_outputs = torch.autograd.grad(losses.sum(), outputs, retain_graph=True)
        is_member = groups.ids.view(-1, 1, 1) == torch.arange(groups.count, device=losses.device).view(-1, 1)
        columns = []
        for layer, grad_output in zip(layers, grad_outputs, strict=True):
            by_group = upcast(grad_output).unsqueeze(1) * is_member  # (example, group, output)
            if layer.weight is not None:
                inputs = upcast(getattr(layer.node, f"_saved_{layer.input_name}").to_dense())
                columns.append(by_group.flatten(1).t().mm(inputs).view(groups.count, -1))
            if layer.bias is not None:
                columns.append(by_group.sum(0))
        self.rows = torch.cat(columns, dim=1)

    def squares(self) -> list[Squares]:
        return [Squares(self.rows.square().sum(1))]

    def gram(self, without_ghosts: bool) -> Tensor:
        return inner_products(self.rows)

    def stack(self, groups: range) -> Gradient:
        return Gradient.from_flat(self.rows[groups.start : groups.stop], self.parameters)

    def weighted_sum(self, weights: Tensor) -> Gradient:
        return Gradient.from_flat(weights @ self.rows, self.parameters)


def _stem(node: Any) -> str | None:
    return stem_of(type(node))  # type: ignore[arg-type]


def _parameters_of(layers: Sequence[Layer]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias) if tensor is not None]


def _chain_of_layers(graph: Graph, examples: int) -> list[Layer]:
    """Walks from the losses to the inputs. At each node, an example's entries lie together, in the batch's order."""
    layers: list[Layer] = []
    node: Any = graph.root[0]
    while node is not None and graph.edges[node]:
        stem = _stem(node)
        makers = [maker for maker, _ in graph.edges[node]]
        if stem in ("Addmm", "Mm"):
            layer = _linear_layer(node, makers, graph, examples)
            if layer is None:
                return []
            layers.append(layer)
            node = makers[-2]
        elif not any(makers[1:]) and (graph.keeps_order(node) or _is_loss_by_row(node, graph, examples)):
            node = makers[0]
        else:
            return []
    return [] if node in graph.parameters else layers


def _is_loss_by_row(node: Any, graph: Graph, examples: int) -> bool:
    stem = _stem(node)
    if stem not in ("NllLoss", "LogSoftmax", "Softmax"):
        return False
    shape = graph.shapes[node][0]
    return shape[:1] == [examples] and (stem == "NllLoss" or signed(node._saved_dim) % len(shape) > 0)


def _linear_layer(node: Any, makers: list[Any], graph: Graph, examples: int) -> Layer | None:
    """None unless the node is what `nn.Linear` makes of one row for each example."""
    has_bias = len(makers) == 3
    bias_leaf: Any = makers[0] if has_bias else None
    weight_leaf = makers[-1]
    if weight_leaf is not None:
        if _stem(weight_leaf) != "T":
            return None
        weight_leaf = graph.edges[weight_leaf][0][0]
    if any(leaf is not None and leaf not in graph.parameters for leaf in (weight_leaf, bias_leaf)):
        return None
    input_name = "mat1" if has_bias else "self"
    layer = Layer(node, input_name, graph.parameters.get(weight_leaf), graph.parameters.get(bias_leaf))
    rows, outputs = graph.shapes[node][0]
    is_scaled = has_bias and (node._saved_alpha != 1 or node._saved_beta != 1)
    is_checkpointed = getattr(node, f"_raw_saved_{layer.input_name}").unpack_hook is not None
    if rows != examples or is_scaled or is_checkpointed or (layer.bias is not None and layer.bias.shape != (outputs,)):
        return None
    return layer
