"""The network's forward and backward passes through `torch.compile`.

Compiled code hides its layers from autograd. So their weights are detached, a zero that needs a
gradient is added to each one's output, and the gradient of that zero is the layer's `grad_output`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pcngd.gradients import engine
from pcngd.gradients.backward_pass import Scaling
from pcngd.gradients.gradient import Loss, trainable
from pcngd.gradients.graph import Graph, Trace
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.convolution import Geometry, weight_term
from pcngd.gradients.layers.elementwise import per_example
from pcngd.gradients.layers.embedding import ids_along, lookups
from pcngd.gradients.layers.linear import LinearFactors
from pcngd.gradients.operation import Axis, is_leaf, stem_of
from pcngd.gradients.parts import direct_parts
from pcngd.gradients.precision import full_precision, upcast
from pcngd.gradients.products import Product
from pcngd.gradients.saturation import without_saturation
from pcngd.gradients.terms import PerExample, Sum, Term
from pcngd.gradients.watch import Watch
from pcngd.gradients.weighting import same_draws_afterwards

# Past torch's own limit of 8 shapes, it would go on uncompiled.
MAX_SHAPES = 256
# The names of each function's arguments, as far as its rule reads them.
CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
LAYERS: dict[Callable[..., Any], tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    F.conv1d: CONVOLUTION,
    F.conv2d: CONVOLUTION,
    F.embedding: ("input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"),
    F.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    F.layer_norm: ("input", "normalized_shape", "weight", "bias", "eps"),
    F.batch_norm: ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
}


class CannotCompile(ValueError):
    pass


@dataclass(frozen=True)
class Call:
    """A layer's call in an uncompiled pass, without its input."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    zero: Tensor  # of the output's shape, with no memory behind it


class Compiled:
    def __init__(self, model: nn.Module, shapes_vary: bool) -> None:
        torch._dynamo.config.recompile_limit = MAX_SHAPES
        import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]  # graphs are kept
        self.model, self.parameters = model, trainable(model)
        self.known: dict[torch.Size, tuple[list[Call], bool]] = {}
        # On a GPU, batches of a few fixed shapes are replayed as CUDA graphs.
        mode = "reduce-overhead" if self.parameters[0].is_cuda and not shapes_vary else None
        self.plain: Callable[[Tensor], Tensor] = torch.compile(model, mode=mode, dynamic=shapes_vary)
        self._shifted = torch.compile(self._run_shifted, mode=mode, dynamic=shapes_vary)

    def forward(self, inputs: Tensor, targets: Tensor, loss: Loss, groups: Groups) -> engine.Pass:
        if inputs.shape not in self.known:
            self.known[inputs.shape] = self.examine(inputs, targets, loss)
        calls, is_sure = self.known[inputs.shape]
        zeros, compilations = [call.zero.detach().requires_grad_() for call in calls], _compilations()
        with torch.enable_grad():
            logits, received = self._shifted(inputs, zeros)
            losses = loss(logits, targets)
        if _compilations() > compilations:  # other code has run than before
            again, is_still_sure = self.examine(inputs, targets, loss)
            if list(map(_identity, again)) != list(map(_identity, calls)):
                raise CannotCompile("its layers change from batch to batch")
            self.known[inputs.shape] = calls, is_sure = calls, is_sure and is_still_sure
        with full_precision(losses), without_saturation(losses):
            grads = torch.autograd.grad(losses, zeros, torch.ones_like(losses), not is_sure, allow_unused=True)
            if not is_sure:
                _confirm(losses, groups, zeros, grads)
            terms: dict[Tensor, list[Term]] = defaultdict(list)
            for call, layer_input, grad in zip(calls, received, grads, strict=True):
                for tensor, term in _terms(call, layer_input, grad, groups) if grad is not None else ():
                    term.materialise()
                    terms[tensor].append(term)
            sums = {parameter: own[0] if len(own) == 1 else Sum(own, groups) for parameter, own in terms.items()}
            return engine.Pass(logits, losses, groups, list(direct_parts(sums, groups)))

    def examine(self, inputs: Tensor, targets: Tensor, loss: Loss) -> tuple[list[Call], bool]:
        """From an uncompiled pass: the calls, and whether the rules vouch for every operation between them."""
        with same_draws_afterwards(inputs.device), torch.enable_grad(), Watch() as watch, _Shifts(None) as shifts:
            losses = loss(self.model(inputs), targets)
        graph = Graph(losses, self.parameters)
        trace, own = Trace(graph, watch, len(losses)), set(self.parameters)
        for call in shifts.calls:
            weights = [call.arguments.get(name) for name in ("weight", "bias")]
            is_plain = all(one is None or not one.requires_grad or one in own for one in weights)
            is_plain = is_plain and not any(one._backward_hooks for one in weights if one is not None)
            stride = trace.strides[get_gradient_edge(call.zero).node].get(0, call.zero.numel() // len(losses))
            if not is_plain or call.arguments.get("scale_grad_by_freq") or stride * len(losses) != call.zero.numel():
                raise CannotCompile("a layer has a computed or hooked weight, or does not take its examples first")
        has_batch_norm = any(call.arguments.get("training") for call in shifts.calls)
        if graph.parameters or trace.uses or has_batch_norm or any(not is_leaf(node) for node in trace.blocked):
            raise CannotCompile("it mixes examples, or has weights outside linear, convolutional and norm layers")
        # The rule for indexing reads the indices, and the next batch has others.
        return shifts.calls, not trace.unconfirmed and all(stem_of(type(node)) != "Index" for node in graph.nodes)

    def _run_shifted(self, inputs: Tensor, zeros: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        shifts = _Shifts(zeros)  # after a break in the graph, the compiler forgets a name bound by `as`
        with shifts:
            return self.model(inputs), shifts.received


class _Shifts(TorchFunctionMode):
    """Without zeros it makes them, and records the calls."""

    def __init__(self, zeros: list[Tensor] | None) -> None:
        super().__init__()
        self.zeros = zeros
        self.received: list[Tensor] = []
        self.calls: list[Call] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in LAYERS:
            return func(*args, **kwargs)
        arguments = dict(zip(LAYERS[func], args, strict=False)) | kwargs
        layer_input = arguments.pop("input")
        if not any(isinstance(value, Tensor) and value.requires_grad for value in arguments.values()):
            return func(*args, **kwargs)
        output = func(layer_input, **{name: _fixed(value) for name, value in arguments.items()})
        self.received.append(layer_input.detach())
        if self.zeros is not None:
            return output + self.zeros[len(self.received) - 1]
        self.calls.append(Call(func, arguments, output.new_zeros(()).expand(output.shape).requires_grad_()))
        return output + self.calls[-1].zero


def _fixed(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _identity(call: Call) -> tuple[Any, ...]:
    return call.function, call.zero.shape, id(call.arguments.get("weight"))


def _compilations() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _confirm(losses: Tensor, groups: Groups, zeros: list[Tensor], first: Sequence[Tensor | None]) -> None:
    first = [None if grad is None else grad.clone() for grad in first]
    scaling = Scaling(losses, groups, {losses.dtype, *(grad.dtype for grad in first if grad is not None)})
    for factors in scaling.rounds():
        scaled = torch.autograd.grad(losses, zeros, factors, retain_graph=True, allow_unused=True)
        for before, after in zip(first, scaled, strict=True):
            if before is not None and not scaling.holds(before, after, factors, before.numel() // len(losses)):
                raise CannotCompile("it mixes examples")


def _terms(call: Call, inputs: Tensor, grad: Tensor, groups: Groups) -> Iterator[tuple[Tensor, Term]]:
    examples, weight, bias = len(groups.ids), call.arguments.get("weight"), call.arguments.get("bias")
    acts_on_last = call.function in (F.linear, F.layer_norm, F.embedding)

    def summed(gradient: Tensor, like: Tensor) -> Term:
        if acts_on_last:
            rows = upcast(gradient).reshape(examples, -1, like.numel()).sum(1)
        else:
            by_channel = [len(like), *[1] * (gradient.ndim - 2)]
            rows = per_example(gradient, Axis(0, len(gradient) // examples), by_channel, groups).rows
        return PerExample(rows, like.shape, groups)

    if bias is not None and bias.requires_grad:
        yield bias, summed(grad, bias)
    if weight is None or not weight.requires_grad:
        return
    if call.function is F.linear:
        inputs, grad = (values.reshape(examples, -1, values.shape[-1]) for values in (inputs, grad))
        yield weight, Product(LinearFactors(inputs, grad, weight.shape), groups)
    elif call.function is F.embedding:
        padding, tokens = call.arguments.get("padding_idx"), inputs.flatten()
        ids = ids_along(Axis(0, len(tokens) // examples), tokens.shape, groups)
        padding = -1 if padding is None else padding % len(weight)
        yield weight, lookups(tokens, ids, grad, weight.shape, groups, padding, False)
    elif call.function in (F.conv1d, F.conv2d):
        yield weight, _convolution_term(call, inputs, grad, groups)
    else:
        normalised = call.function(upcast(inputs), **call.arguments | {"weight": None, "bias": None})
        yield weight, summed(normalised * grad, weight)


def _convolution_term(call: Call, inputs: Tensor, grad: Tensor, groups: Groups) -> Term:
    def listed(name: str, default: int) -> list[int]:
        value = call.arguments.get(name, default)
        return [0] if isinstance(value, str) else [value] if isinstance(value, int) else list(value)

    sizes = listed("stride", 1), listed("padding", 0), listed("dilation", 1)
    geometry = Geometry(call.arguments["weight"].shape, *sizes, call.arguments.get("groups", 1))
    if call.arguments.get("padding") == "same":
        reaches = [dilation * (taps - 1) for dilation, taps in zip(geometry.dilation, geometry.kernel, strict=True)]
        inputs = F.pad(inputs, [side for reach in reversed(reaches) for side in (reach // 2, reach - reach // 2)])
    return weight_term(inputs, grad, geometry, Axis(0, len(inputs) // len(groups.ids)), groups)
