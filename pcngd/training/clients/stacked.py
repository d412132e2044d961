"""Trains many clients' perceptrons at once, with their weights stacked along a leading dimension.

A layer's gradient is never formed: one batched product adds it straight to the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.algorithms.federated import Clients, Federated
from pcngd.algorithms.per_class import Rule, mean, unit_norm
from pcngd.data.samplers import whole_set
from pcngd.gradients.weighting import unit_length
from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.weights import Flat
from pcngd.training.clients.work import Results, RoundConfig, Task
from pcngd.training.optimiser import within_range
from pcngd.training.trainer import Trainer

# Each activation, and its backward pass from the gradient and the output.
ACTIVATIONS: dict[type, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    nn.ReLU: (torch.relu, lambda gradient, output: torch.ops.aten.threshold_backward(gradient, output, 0)),
    nn.Tanh: (torch.tanh, torch.ops.aten.tanh_backward),
}
# The stacked weights stay in a CPU's last cache. In numbers.
CPU_WEIGHTS, GPU_WEIGHTS = 2**21, 2**28
# Class norms come from products between all examples of a batch, which pays up to this size.
LARGEST_NORMALISED_BATCH = 256


def stackable_layers(trainer: Trainer[Any], algorithm: Federated, rule: Rule) -> list[nn.Module] | None:
    """The network's layers, if it is nothing but a chain of them and the run needs no more than `Stacked` does."""
    options = trainer.options
    plain = (options.engine, options.augment) == ("auto", "none") and trainer.machine.precision != "bf16"
    normalised = rule.is_just(unit_norm) and rule.batches is not whole_set and options.BS <= LARGEST_NORMALISED_BATCH
    if not plain or not (rule.is_just(mean) or normalised) or algorithm.sends_class_gradients:
        return None
    layers = [] if trainer.anatomy.couples_examples else _chain(trainer.model, trainer.splits["train"].first_inputs(2))
    layers = layers[1:] if layers and type(layers[0]) is nn.Flatten else layers
    known = all(type(layer) in (nn.Linear, *ACTIVATIONS) for layer in layers)
    parameters = [id(parameter) for layer in layers for parameter in layer.parameters()]
    fits = known and parameters == list(map(id, trainer.parameters)) and type(layers[0]) is nn.Linear
    return layers if fits else None


@torch.no_grad()
def _chain(model: nn.Module, inputs: Tensor) -> list[nn.Module]:
    """The layers in their order, if each takes the last one's output untouched and gives rows. Else empty."""
    leaves = [module for module in model.modules() if next(module.children(), None) is None]
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return []
    layers: list[nn.Module] = []
    given, taken = [(inputs, inputs._version)], []

    def after(layer: nn.Module, _: object, output: Any) -> None:
        layers.append(layer)
        given.append((output, output._version if isinstance(output, Tensor) and output.ndim == 2 else -1))

    def before(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        taken.append((arguments[0], arguments[0]._version) if arguments and torch.is_tensor(arguments[0]) else (0, 0))

    hooks = [leaf.register_forward_hook(after) for leaf in leaves]
    hooks += [leaf.register_forward_pre_hook(before) for leaf in leaves]
    before(model, (model(inputs),))
    for hook in hooks:
        hook.remove()
    linked = all(out is into and version == then for (out, version), (into, then) in zip(given, taken, strict=True))
    return layers if linked else []


class Stacked:
    def __init__(self, trainer: Trainer[Any], algorithm: Federated, rule: Rule, layers: list[nn.Module]) -> None:
        self.algorithm = algorithm
        self.layers, self.train_split, self.loss = layers, trainer.splits["train"], trainer.method.loss
        self.weights = Flat(trainer.parameters, trainer.parameters[0])
        self.normalises = rule.is_just(unit_norm)
        self.decay = within_range(trainer.options.weight_decay, trainer.machine.dtype)
        self.device = trainer.machine.device
        room = CPU_WEIGHTS if self.device.type == "cpu" else GPU_WEIGHTS
        self.most_clients, self.max_rows = room // trainer.anatomy.parameters, trainer.method.max_rows or 1

    def train(self, tasks: Sequence[Task], config: RoundConfig) -> Iterator[Results]:
        stack: list[Task] = []
        for task in sorted(tasks, key=lambda task: task.rows.shape[1], reverse=True):
            if stack and not self._has_room(len(stack), stack[0].rows.shape[1], task.rows.shape[1]):
                yield self._train(stack, config)
                stack = []
            stack.append(task)
        if stack:
            yield self._train(stack, config)

    def _has_room(self, clients: int, widest: int, width: int) -> bool:
        """Padding a small batch to the size of a much larger one would waste more than stacking saves."""
        return clients < min(self.most_clients, self.max_rows // widest) and widest <= 2 * max(width, 16)

    @torch.no_grad()
    def _train(self, tasks: list[Task], config: RoundConfig) -> Results:
        tasks = sorted(tasks, key=lambda task: len(task.rows), reverse=True)  # those still at work are the first ones
        rows = np.full((len(tasks[0].rows), len(tasks), max(task.rows.shape[1] for task in tasks)), PADDING)
        for place, task in enumerate(tasks):
            rows[: len(task.rows), place, : task.rows.shape[1]] = task.rows
        real = rows != PADDING
        shares = real if self.normalises else real / real.sum(2, keepdims=True).clip(min=1)
        on_device = torch.from_numpy(np.where(real, rows, rows[:1, :, :1])).to(self.device)
        factors = torch.from_numpy(shares).to(self.device, config.start.dtype)
        weights = config.start.repeat(len(tasks), 1)
        stacks, clients = self.weights.parts(weights), config.clients(weights, tasks)
        iterates = torch.zeros_like(weights) if config.iterate_weights else None
        working = clients
        for step, busy in enumerate(real[:, :, 0].sum(1).tolist()):
            if iterates is not None and config.iterate_weights:
                iterates.add_(weights, alpha=config.iterate_weights[step])
            if busy < len(working.weights):
                stacks, working = [stack[:busy] for stack in stacks], config.clients(weights[:busy], tasks[:busy])
            self._step(stacks, working, on_device[step, :busy], factors[step, :busy], config.rates[step])
        state_changes = config.state_changes(self.algorithm, clients, tasks)
        changes = weights.neg_().add_(config.start)
        return Results([task.client for task in tasks], None, changes, changes[:, :0], iterates, state_changes)

    def _step(self, stacks: list[Tensor], clients: Clients, rows: Tensor, factors: Tensor, rate: float) -> None:
        inputs, targets = self.train_split.take(rows.reshape(-1))
        values, unused = inputs.reshape(*rows.shape, -1), iter(stacks)
        passed: list[Dense | tuple[type, Tensor]] = []  # an activation, with its output
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                passed.append(dense := Dense(next(unused), None if layer.bias is None else next(unused), values))
                values = dense.forward()
            else:
                values = ACTIVATIONS[type(layer)][0](values)
                passed.append((type(layer), values))
        with torch.enable_grad():
            logits = values.detach().flatten(0, 1).requires_grad_()
            (gradient,) = torch.autograd.grad(self.loss(logits, targets), logits, factors.reshape(-1))
        gradient, reached = gradient.view_as(values), []
        for done in reversed(passed):
            if isinstance(done, Dense):
                reached.append((done, gradient))
                gradient = gradient if done is passed[0] else gradient.bmm(done.weight)
            else:
                gradient = ACTIVATIONS[done[0]][1](gradient, done[1])
        scale = _unit_scales(reached, targets.view_as(rows)) if self.normalises else None
        reached = [(dense, gradient if scale is None else gradient * scale) for dense, gradient in reached]
        if self.decay:  # within the gradient: a factor of 1 − rate·decay can round to 1
            directions = [pair for dense, gradient in reached for pair in dense.directions(gradient, self.decay)]
            self.algorithm.correct(clients, rate)
            for tensor, direction in directions:
                tensor.add_(direction, alpha=-rate)
        else:
            self.algorithm.correct(clients, rate)
            for dense, gradient in reached:
                dense.descend(gradient, rate)


@dataclass(frozen=True, slots=True)
class Dense:
    """A linear layer at work. Every tensor goes by client first."""

    weight: Tensor
    bias: Tensor | None
    inputs: Tensor

    def forward(self) -> Tensor:
        if self.bias is None:
            return self.inputs.bmm(self.weight.mT)
        return torch.baddbmm(self.bias[:, None], self.inputs, self.weight.mT)

    def descend(self, gradient: Tensor, rate: float) -> None:
        self.weight.baddbmm_(gradient.mT, self.inputs, alpha=-rate)
        if self.bias is not None:
            self.bias.add_(gradient.sum(1), alpha=-rate)

    def directions(self, gradient: Tensor, decay: float) -> Iterator[tuple[Tensor, Tensor]]:
        yield self.weight, self.weight.baddbmm(gradient.mT, self.inputs, beta=decay)
        if self.bias is not None:
            yield self.bias, gradient.sum(1).add_(self.bias, alpha=decay)

    def products(self, gradient: Tensor) -> Tensor:
        """Between every two examples' gradients of this layer: (δ·δ′)(x·x′ + 1)."""
        return gradient.bmm(gradient.mT) * (self.inputs.bmm(self.inputs.mT) + (self.bias is not None))


def _unit_scales(reached: list[tuple[Dense, Tensor]], targets: Tensor) -> Tensor:
    """1/‖g_l‖ for each example's class l."""
    products = torch.stack([dense.products(gradient) for dense, gradient in reached]).sum(0)
    same = (targets[:, :, None] == targets[:, None]).to(products.dtype)
    return unit_length((same.bmm(products) * same).sum(2, keepdim=True).clamp(min=0).sqrt())
