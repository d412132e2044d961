"""Trains many clients' perceptrons at once, with their weights stacked along a leading dimension.

A layer's gradient is never formed: one batched product adds it straight to the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.clients.batches import PADDING
from pcngd.clients.weights import Flat
from pcngd.clients.work import Job, Orders, Results
from pcngd.gradients.weighting import unit_length
from pcngd.rules import RULES
from pcngd.rules.clients import CLIENT_RULES
from pcngd.rules.combine import mean, unit_norm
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


def stackable_layers(trainer: Trainer[Any]) -> list[nn.Module] | None:
    """The network's layers, if it is nothing but a chain of them and the run needs no more than `Stacked` does."""
    settings, rule = trainer.settings, RULES[trainer.settings.local_rule]
    plain = (settings.engine, settings.augment) == ("auto", "none") and settings.precision != "bf16"
    normalised = rule.combine is unit_norm and rule != RULES["PCNGD"] and settings.BS <= LARGEST_NORMALISED_BATCH
    if not plain or not (rule.combine is mean or normalised) or CLIENT_RULES[settings.algorithm].by_class:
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
    def __init__(self, trainer: Trainer[Any], layers: list[nn.Module]) -> None:
        self.layers, self.train_split, self.loss = layers, trainer.splits["train"], trainer.method.loss
        self.weights = Flat(trainer.parameters, trainer.parameters[0])
        self.normalises = RULES[trainer.settings.local_rule].combine is unit_norm
        self.decay = within_range(trainer.settings.weight_decay, trainer.machine.dtype)
        self.device = trainer.machine.device
        room = CPU_WEIGHTS if self.device.type == "cpu" else GPU_WEIGHTS
        self.most_clients, self.max_rows = room // trainer.anatomy.parameters, trainer.method.max_rows or 1

    def train(self, jobs: Sequence[Job], orders: Orders) -> Iterator[Results]:
        stack: list[Job] = []
        for job in sorted(jobs, key=lambda job: job.rows.shape[1], reverse=True):
            if stack and not self._has_room(len(stack), stack[0].rows.shape[1], job.rows.shape[1]):
                yield self._train(stack, orders)
                stack = []
            stack.append(job)
        if stack:
            yield self._train(stack, orders)

    def _has_room(self, clients: int, widest: int, width: int) -> bool:
        """Padding a small batch to the size of a much larger one would waste more than stacking saves."""
        return clients < min(self.most_clients, self.max_rows // widest) and widest <= 2 * max(width, 16)

    @torch.no_grad()
    def _train(self, jobs: list[Job], orders: Orders) -> Results:
        jobs = sorted(jobs, key=lambda job: len(job.rows), reverse=True)  # those still at work are the first ones
        rows = np.full((len(jobs[0].rows), len(jobs), max(job.rows.shape[1] for job in jobs)), PADDING)
        for place, job in enumerate(jobs):
            rows[: len(job.rows), place, : job.rows.shape[1]] = job.rows
        real = rows != PADDING
        shares = real if self.normalises else real / real.sum(2, keepdims=True).clip(min=1)
        on_device = torch.from_numpy(np.where(real, rows, rows[:1, :, :1])).to(self.device)
        factors = torch.from_numpy(shares).to(self.device, orders.start.dtype)
        stacks = [part.repeat(len(jobs), *[1] * part.ndim) for part in self.weights.parts(orders.start)]
        iterates = orders.start.new_zeros(len(jobs), len(orders.start)) if orders.iterate_weights else None
        for step, busy in enumerate(real[:, :, 0].sum(1).tolist()):
            if iterates is not None and orders.iterate_weights:
                iterates.add_(_flat(stacks), alpha=orders.iterate_weights[step])
            working = stacks if busy == len(jobs) else [stack[:busy] for stack in stacks]
            self._step(working, on_device[step, :busy], factors[step, :busy], orders.rates[step])
        changes = _flat(stacks).neg_().add_(orders.start)
        return Results([job.client for job in jobs], None, changes, changes[:, :0], iterates)

    def _step(self, stacks: list[Tensor], rows: Tensor, factors: Tensor, rate: float) -> None:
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
        for dense, gradient in reached:
            dense.descend(gradient if scale is None else gradient * scale, rate, self.decay)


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

    def descend(self, gradient: Tensor, rate: float, decay: float) -> None:
        if decay:  # within the gradient: a factor of 1 − rate·decay can round to 1
            self.weight.add_(self.weight.baddbmm(gradient.mT, self.inputs, beta=decay), alpha=-rate)
        else:
            self.weight.baddbmm_(gradient.mT, self.inputs, alpha=-rate)
        if self.bias is not None:
            total = gradient.sum(1)
            self.bias.add_(total.add_(self.bias, alpha=decay) if decay else total, alpha=-rate)

    def products(self, gradient: Tensor) -> Tensor:
        """Between every two examples' gradients of this layer: (δ·δ′)(x·x′ + 1)."""
        return gradient.bmm(gradient.mT) * (self.inputs.bmm(self.inputs.mT) + (self.bias is not None))


def _unit_scales(reached: list[tuple[Dense, Tensor]], targets: Tensor) -> Tensor:
    """1/‖g_l‖ for each example's class l."""
    products = torch.stack([dense.products(gradient) for dense, gradient in reached]).sum(0)
    same = (targets[:, :, None] == targets[:, None]).to(products.dtype)
    return unit_length((same.bmm(products) * same).sum(2, keepdim=True).clamp(min=0).sqrt())


def _flat(stacks: list[Tensor]) -> Tensor:
    return torch.cat([stack.flatten(1) for stack in stacks], 1)
