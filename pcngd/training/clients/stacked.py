"""Trains many clients' small networks at once, with their weights stacked along a leading dimension."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.algorithms.federated import Federated
from pcngd.algorithms.per_class import Rule
from pcngd.gradients.needs import Needs
from pcngd.gradients.weighting import unit_length
from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.class_sums import ClassSums
from pcngd.training.clients.cohort import Cohort
from pcngd.training.clients.stackable import Chain
from pcngd.training.clients.stacked_layers import Dense, Head, Trunk
from pcngd.training.clients.weights import Flat
from pcngd.training.clients.work import Results, RoundConfig, Task
from pcngd.training.optimiser import within_range
from pcngd.training.trainer import Trainer

Formed = list[tuple[Tensor, Tensor]]  # weights, each with its gradient


class Stacked:
    def __init__(self, trainer: Trainer[Any], algorithm: Federated, rule: Rule, chain: Chain) -> None:
        self.algorithm, self.chain, self.seed_dropout = algorithm, chain, trainer.seed_dropout
        self.train_split, self.loss = trainer.splits["train"], trainer.method.loss
        self.weights = Flat(trainer.parameters, trainer.parameters[0])
        self.normalises = rule.needs() is Needs.OWN_NORM
        self.decay = within_range(trainer.options.weight_decay, trainer.machine.dtype)
        self.max_rows = trainer.method.max_rows or 1

    def train(self, tasks: Sequence[Task], config: RoundConfig) -> Iterator[Results]:
        stack: list[Task] = []
        for task in sorted(tasks, key=lambda task: task.rows.shape[1], reverse=True):
            if stack and not self._has_room(stack, task):
                yield from self._train(stack, config)
                stack = []
            stack.append(task)
        if stack:
            yield from self._train(stack, config)

    def _has_room(self, stack: list[Task], task: Task) -> bool:
        """Padding a small batch to the size of a much larger one would waste more than stacking saves."""
        steps, widest = stack[0].rows.shape
        held = widest * steps if self.algorithm.sends_class_gradients else widest
        is_alike = widest <= 2 * max(task.rows.shape[1], 2 if self.chain.trunk else 16)
        return is_alike and len(stack) < min(self.chain.most_clients, self.max_rows // held)

    @torch.no_grad()
    def _train(self, tasks: list[Task], config: RoundConfig) -> Iterator[Results]:
        tasks = sorted(tasks, key=lambda task: len(task.rows), reverse=True)
        rows = _padded_rows(tasks)
        real, device = rows != PADDING, config.start.device
        sizes = real.sum(2, keepdims=True)
        on_device = torch.from_numpy(np.where(real, rows, rows[:1, :, :1])).to(device)
        factors = torch.from_numpy(real if self.normalises else real / sizes.clip(min=1)).to(device, config.start.dtype)
        cohort = Cohort(self.algorithm, tasks, config, self.weights, self.weights.stacked(config.start, len(tasks)))
        sums = ClassSums(self.weights, self.train_split.examples.labels)
        for step in range(len(rows)):
            cohort.begin_step(step)
            now = (step, slice(cohort.busy))
            inputs, targets = self.train_split.take(on_device[now].reshape(-1))
            masks = self._masks(cohort, step, sizes[now], rows.shape[2])
            dense, formed = self._backward(cohort, masks, inputs, targets, factors[now])
            if self.algorithm.sends_class_gradients:
                sums.note(dense, factors[now])
                if step == len(rows) - 1:
                    yield from sums.results(cohort.clients, rows)
                    return
            self._descend(cohort, dense, formed, targets.view(cohort.busy, -1))
        yield cohort.results(config.start.new_zeros(len(tasks), 0))

    def _masks(self, cohort: Cohort, step: int, sizes: np.ndarray, widest: int) -> list[Tensor]:
        """For each dropout layer, what each client would have drawn in the network itself."""
        masks = [self.weights.empty.new_ones(cohort.busy, widest, width) for _, width in self.chain.dropouts]
        for place, size in enumerate(sizes.ravel().tolist() if masks else ()):
            self.seed_dropout(cohort.config.round, cohort.clients[place], step)
            for (layer, _), mask in zip(self.chain.dropouts, masks, strict=True):
                own = mask[place, :size]
                own.copy_(layer(own))
        return masks

    def _backward(
        self, cohort: Cohort, masks: list[Tensor], inputs: Tensor, targets: Tensor, factors: Tensor
    ) -> tuple[list[Dense], Formed]:
        """Of the examples' losses times their `factors`: the linear layers, and the convolutions' gradients."""
        stacks, inputs = (clients.weights for clients in cohort.at_work), inputs.unflatten(0, factors.shape)
        trunk = Trunk(self.chain.trunk, stacks, inputs) if self.chain.trunk else None
        head = Head(self.chain.head, stacks, iter(masks), (trunk.outputs if trunk else inputs).flatten(2))
        with torch.enable_grad():
            logits = head.logits.detach().flatten(0, 1).requires_grad_()
            (gradient,) = torch.autograd.grad(self.loss(logits, targets), logits, factors.reshape(-1))
        gradient = head.backward(gradient.view_as(head.logits), to_inputs=trunk is not None)
        return head.dense, list(zip(trunk.weights, trunk.gradients(gradient), strict=True)) if trunk else []

    def _descend(self, cohort: Cohort, dense: list[Dense], formed: Formed, targets: Tensor) -> None:
        if self.normalises:
            scales = _unit_scales(dense, targets)
            for layer in dense:
                layer.delta = layer.delta * scales
        if self.decay:
            dense, formed = [], formed + [pair for layer in dense for pair in layer.gradients()]
        cohort.descend(formed, self.decay)
        for layer in dense:
            layer.descend(cohort.rate)


def _padded_rows(tasks: Sequence[Task]) -> np.ndarray:
    """By step, client and place in the batch. A batch is sorted, as in the network itself, and ends in its padding."""
    rows = np.full((len(tasks[0].rows), len(tasks), max(task.rows.shape[1] for task in tasks)), PADDING, np.int64)
    for place, task in enumerate(tasks):
        rows[: len(task.rows), place, : task.rows.shape[1]] = task.rows
    rows.view(np.uint64).sort()
    return rows


def _unit_scales(dense: list[Dense], targets: Tensor) -> Tensor:
    """1/‖g_l‖ for each example's class l."""
    products = torch.stack([layer.products() for layer in dense]).sum(0)
    same = (targets[:, :, None] == targets[:, None]).to(products.dtype)
    return unit_length((same.bmm(products) * same).sum(2, keepdim=True).clamp(min=0).sqrt())
