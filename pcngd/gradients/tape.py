"""Records a forward pass: the calls that have a fast rule, and the autograd graph around them.

It watches torch's functions, not modules. So it puts nothing on the model, and a subclass with a
`forward` of its own, or a weight used outside its module, is seen for what it is.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from pcngd.gradients.layers import LAYERS
from pcngd.gradients.layers.call import Call


@dataclass(eq=False)
class Tap:
    """A recorded call, and the place in the graph where its output's gradient arrives."""

    call: Call
    edge: GradientEdge | Tensor
    shape: torch.Size  # of the output
    dtype: torch.dtype
    position: int  # among the calls of functions that have a rule
    source: Node | None  # what made the input
    input_version: int

    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.call.weight, self.call.bias) if tensor is not None and tensor.requires_grad]


class Tape(TorchFunctionMode):
    def __init__(self, parameters: Iterable[Tensor], examples: int) -> None:
        super().__init__()
        self.known = {id(parameter) for parameter in parameters}
        self.examples = examples
        self.taps: list[Tap] = []
        self.position = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and func in LAYERS:
            self.position += 1
            call = LAYERS[func](*args, **(kwargs or {})) if output.requires_grad else None
            if call is not None and self._covers(call, output):
                return self._tap(call, output)
        return output

    def _covers(self, call: Call, output: Tensor) -> bool:
        trained = [tensor for tensor in (call.weight, call.bias) if tensor is not None and tensor.requires_grad]
        return (
            bool(trained)
            and all(id(tensor) in self.known for tensor in trained)
            and type(output) is Tensor
            and call.input.layout is torch.strided
            and not (call.input.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(output))
            and output.numel() > 0
            and call.fits(self.examples)
        )

    def _tap(self, call: Call, output: Tensor) -> Tensor:
        assert output.grad_fn is not None
        call.look_at(output.grad_fn)
        if output._is_view():
            output = output.clone()  # an in-place activation would take a view's node out of the graph
        source = get_gradient_edge(call.input).node if call.input.requires_grad else None
        edge = get_gradient_edge(output)
        self.taps.append(Tap(call, edge, output.shape, output.dtype, self.position, source, call.input._version))
        return output


@dataclass(frozen=True)
class Graph:
    taps: list[Tap]  # those that the loss depends on
    other_uses: set[Tensor]  # the leaves that reach the loss outside any tap
    nodes: list[Node]  # outside the taps


def walk(losses: Tensor, taps: list[Tap]) -> Graph:
    """Follows the graph back from `losses`, stepping over the inside of each tap."""
    tap_at = {tap.edge.node: tap for tap in taps if isinstance(tap.edge, GradientEdge)}
    other_uses, nodes, seen, waiting = set(), [], set(), [losses.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node in tap_at:
            waiting.append(tap_at[node].source)
            continue
        nodes.append(node)
        if hasattr(node, "variable"):
            other_uses.add(node.variable)
        waiting.extend(earlier for earlier, _ in node.next_functions)
    return Graph([tap for node, tap in tap_at.items() if node in seen], other_uses, nodes)
