"""Layers at work for many clients at once. Every weight and every batch goes by client first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Each activation, and its backward pass from the gradient and the output.
ACTIVATIONS: dict[type, tuple[Callable[[Tensor], Tensor], Callable[..., Tensor]]] = {
    nn.ReLU: (torch.relu, lambda gradient, output: torch.ops.aten.threshold_backward(gradient, output, 0)),
    nn.Tanh: (torch.tanh, lambda gradient, output: torch.ops.aten.tanh_backward(gradient, output)),
}


class Trunk:
    """Convolutions and pooling, with the clients' channels side by side: each client is a group of the convolution."""

    def __init__(self, layers: Sequence[nn.Module], stacks: Iterator[Tensor], inputs: Tensor) -> None:
        self.clients = len(inputs)
        # torch has no channels-last kernels in fp64.
        self.layout = torch.contiguous_format if inputs.dtype == torch.float64 else torch.channels_last
        self.weights: list[Tensor] = []
        maps = self._side_by_side(inputs)
        with torch.enable_grad():
            for layer in layers:
                if isinstance(layer, nn.Conv2d):
                    weights = [next(stacks).flatten(0, 1).detach().requires_grad_() for _ in layer.parameters()]
                    bias = None if layer.bias is None else weights[1]
                    groups = self.clients * layer.groups
                    maps = F.conv2d(maps, weights[0], bias, layer.stride, layer.padding, layer.dilation, groups)
                    self.weights += weights
                else:
                    maps = layer(maps)
        self.maps = maps
        self.outputs = maps.detach().unflatten(1, (self.clients, -1)).transpose(0, 1)

    def gradients(self, of_outputs: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Its weights, each with its gradient."""
        of_maps = self._side_by_side(of_outputs.view(self.outputs.shape))
        return list(zip(self.weights, torch.autograd.grad(self.maps, self.weights, of_maps), strict=True))

    def _side_by_side(self, by_client: Tensor) -> Tensor:
        return by_client.transpose(0, 1).flatten(1, 2).contiguous(memory_format=self.layout)


@dataclass(slots=True)
class Dense:
    """A linear layer. Its own gradient need not be formed: one batched product adds it straight to the weights."""

    weight: Tensor
    bias: Tensor | None
    inputs: Tensor
    delta: Tensor = field(init=False)  # the gradient at its outputs

    def forward(self) -> Tensor:
        if self.bias is None:
            return self.inputs.bmm(self.weight.mT)
        return torch.baddbmm(self.bias[:, None], self.inputs, self.weight.mT)

    def backward(self, delta: Tensor) -> Tensor:
        self.delta = delta
        return delta.bmm(self.weight)

    def descend(self, rate: float) -> None:
        self.weight.baddbmm_(self.delta.mT, self.inputs, alpha=-rate)
        if self.bias is not None:
            self.bias.add_(self.delta.sum(1), alpha=-rate)

    def gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield self.weight, self.delta.mT.bmm(self.inputs)
        if self.bias is not None:
            yield self.bias, self.delta.sum(1)

    def products(self) -> Tensor:
        """Between every two examples' gradients of this layer: (δ·δ′)(x·x′ + 1)."""
        return self.delta.bmm(self.delta.mT) * (self.inputs.bmm(self.inputs.mT) + (self.bias is not None))


class Head:
    """Linear layers, activations and dropout."""

    def __init__(
        self, layers: Sequence[nn.Module], stacks: Iterator[Tensor], masks: Iterator[Tensor], values: Tensor
    ) -> None:
        self.dense: list[Dense] = []
        self.backwards: list[Callable[[Tensor], Tensor]] = []
        for layer in layers:
            if isinstance(layer, nn.Linear):
                weight = next(stacks)
                bias = None if layer.bias is None else next(stacks)
                dense = Dense(weight, bias, values)
                self.dense.append(dense)
                values = dense.forward()
                self.backwards.append(dense.backward)
            elif isinstance(layer, nn.Dropout):
                mask = next(masks)
                values = values * mask
                self.backwards.append(mask.mul)
            else:
                forward, backward = ACTIVATIONS[type(layer)]
                values = forward(values)
                self.backwards.append(partial(backward, output=values))
        self.logits = values

    def backward(self, gradient: Tensor, to_inputs: bool) -> Tensor:
        """Gives each linear layer its `delta`. With `to_inputs`, it goes on, and returns the inputs' gradient."""
        for backward in reversed(self.backwards):
            if not to_inputs and backward == self.dense[0].backward:
                self.dense[0].delta = gradient
                break
            gradient = backward(gradient)
        return gradient
