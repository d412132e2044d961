"""Trains many clients' small networks at once, with their weights stacked along a leading dimension."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pcngd.gradients.needs import Needs, weights_of_some
from pcngd.gradients.saturation import without_saturation
from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.class_sums import ClassSums
from pcngd.training.clients.cohort import Cohort
from pcngd.training.clients.sequential import Sequential
from pcngd.training.clients.stackable import Chain
from pcngd.training.clients.stacked_layers import Dense, Head, Trunk
from pcngd.training.clients.work import ClientUpdates, RoundConfig, Task

# A class's ‖Σ g_i‖² has lost too many digits where it is below this share of Σ ‖g_i‖².
CANCELLED = 1e-2

Formed = list[tuple[Tensor, Tensor]]  # weights, each with its gradient


class Stacked:
    """It takes the steps that `one_by_one` would, and hands over to it where a class's examples nearly cancel.

    The local rule's formula gives each class a weight, which here multiplies each of the class's examples.
    """

    def __init__(self, chain: Chain, one_by_one: Sequential) -> None:
        self.chain = chain
        self.one_by_one = one_by_one
        self.trainer = one_by_one.trainer
        self.layout = one_by_one.weights
        self.loss = self.trainer.gradient_setup.loss
        self.formula = one_by_one.rule.weights
        self.needs_norms = one_by_one.rule.needs() is Needs.OWN_NORM
        self.sends_classes = one_by_one.algorithm.sends_class_gradients
        # Such a formula keeps no state, and batches with the same class sizes recur throughout a run.
        self._class_weights = lru_cache(maxsize=2**14)(self._class_weights_by_sizes)

    def train(self, tasks: Sequence[Task], config: RoundConfig) -> Iterator[ClientUpdates]:
        stack: list[Task] = []
        for task in sorted(tasks, key=lambda task: task.batches.shape[1], reverse=True):
            if stack and not self._has_room(stack, task):
                yield from self._train(stack, config)
                stack = []
            stack.append(task)
        if stack:
            yield from self._train(stack, config)

    def _has_room(self, stack: list[Task], task: Task) -> bool:
        """Padding a small batch to the size of a much larger one would waste more than stacking saves."""
        steps, widest = stack[0].batches.shape
        is_alike = widest <= 2 * max(task.batches.shape[1], 2 if self.chain.trunk else 16)
        rows_held = widest * steps if self.sends_classes else widest
        most_rows = self.trainer.gradient_setup.max_rows or 1
        return is_alike and len(stack) < min(self.chain.most_clients, most_rows // rows_held)

    @torch.no_grad()
    def _train(self, tasks: list[Task], config: RoundConfig) -> Iterator[ClientUpdates]:
        tasks = sorted(tasks, key=lambda task: len(task.batches), reverse=True)
        split = self.trainer.splits["train"]
        rows = _padded_rows(tasks)
        is_real = rows != PADDING
        # A padded place takes its client's first example, with a weight of 0.
        filled_rows = torch.from_numpy(np.where(is_real, rows, rows[:1, :, :1])).to(config.start.device)
        present = torch.from_numpy(is_real).to(config.start)
        if not self.needs_norms:
            planned_weights = torch.from_numpy(self._weights_by_sizes(split.examples.labels[rows], is_real))
            planned_weights = planned_weights.to(config.start)

        stacks = self.layout.stacked(config.start, len(tasks))
        cohort = Cohort(self.one_by_one.algorithm, tasks, config, self.layout, stacks)
        class_sums = ClassSums(self.layout, split.examples.labels)
        norms_are_exact = []
        for step in range(len(rows)):
            cohort.begin_step(step)
            now = (step, slice(cohort.busy))
            inputs, targets = split.take(filled_rows[now].reshape(-1))
            masks = self._dropout_masks(cohort, step, is_real[now])
            if not self.needs_norms and not self.sends_classes:  # the weights can go straight into the backward pass
                self._descend(cohort, *self._backward(cohort, masks, inputs, targets, planned_weights[now]))
                continue
            dense, _ = self._backward(cohort, masks, inputs, targets, present[now])
            if self.sends_classes:
                class_sums.note(dense)
                if step == len(rows) - 1:  # nothing is sent of the weights
                    break
            if self.needs_norms:
                example_weights, are_exact = self._weights_by_norms(dense, targets, present[now])
                norms_are_exact.append(are_exact)
            else:
                example_weights = planned_weights[now]
            for layer in dense:
                layer.delta = layer.delta * example_weights[..., None]
            self._descend(cohort, dense, [])

        if norms_are_exact and not torch.stack(norms_are_exact).all():
            yield from self.one_by_one.train(tasks, config)
        elif self.sends_classes:
            yield from class_sums.results(cohort.clients, rows)
        else:
            yield cohort.results(buffers=config.start.new_zeros(len(tasks), 0))

    def _weights_by_sizes(self, labels: np.ndarray, is_real: np.ndarray) -> np.ndarray:
        """Each example's weight, where the formula needs only the classes' sizes. All go by step, client and place."""
        classes = len(self.trainer.data.names)
        batches = labels.shape[0] * labels.shape[1]
        cells = np.arange(batches).reshape(*labels.shape[:2], 1) * classes + labels  # by batch and class
        sizes = np.bincount(cells[is_real], minlength=batches * classes).reshape(batches, classes)
        class_weights = np.concatenate([self._class_weights(of_batch.tobytes()) for of_batch in sizes])
        return np.where(is_real, class_weights[cells], 0)

    def _class_weights_by_sizes(self, packed_sizes: bytes) -> np.ndarray:
        sizes = np.frombuffer(packed_sizes, np.intp)
        classes = np.flatnonzero(sizes)
        weights = np.zeros(len(sizes))
        if len(classes):
            weights[classes] = weights_of_some(
                self.formula, torch.tensor(classes), torch.tensor(sizes[classes])
            ).numpy()
        return weights

    def _weights_by_norms(self, dense: list[Dense], targets: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's weight, by client and place, and whether all norms behind them can be trusted.

        A class's gradient is never formed: ‖Σ g_i‖² is the sum of g_i·g_j over all pairs of its examples.
        """
        products = torch.stack([layer.products() for layer in dense]).sum(0)
        labels = targets.view_as(present)
        classmates = (labels[:, :, None] == labels[:, None]) * present[:, None]
        squared_norms = (classmates.bmm(products) * classmates).sum(2)
        examples_squares = (classmates * products.diagonal(dim1=1, dim2=2)[:, None]).sum(2)
        are_exact = (squared_norms >= CANCELLED * examples_squares).all()
        norms = squared_norms.double().clamp(min=0).sqrt()
        weights = weights_of_some(self.formula, targets, classmates.sum(2).long().flatten(), norms.flatten())
        return weights.view_as(present).to(present.dtype), are_exact

    def _dropout_masks(self, cohort: Cohort, step: int, is_real: np.ndarray) -> list[Tensor]:
        """For each dropout layer, what each client would have drawn in the network itself."""
        if not self.chain.dropouts:
            return []
        masks = [self.layout.empty.new_ones(*is_real.shape, width) for _, width in self.chain.dropouts]
        for place, batch_size in enumerate(is_real.sum(1).tolist()):
            self.trainer.seed_dropout(cohort.config.round, cohort.tasks[place].key, step)
            for (layer, _), mask in zip(self.chain.dropouts, masks, strict=True):
                mask[place, :batch_size] = layer(mask[place, :batch_size])
        return masks

    def _backward(
        self, cohort: Cohort, masks: list[Tensor], inputs: Tensor, targets: Tensor, factors: Tensor
    ) -> tuple[list[Dense], Formed]:
        """Of the examples' losses times their `factors`: the linear layers, and the convolutions' gradients."""
        stacks = (clients.weights for clients in cohort.at_work)
        inputs = inputs.unflatten(0, factors.shape)
        trunk = None
        if self.chain.trunk:
            trunk = Trunk(self.chain.trunk, stacks, inputs)
            inputs = trunk.outputs
        head = Head(self.chain.head, stacks, iter(masks), inputs.flatten(2))
        logits = head.logits.detach().flatten(0, 1).requires_grad_()
        with torch.enable_grad():
            losses = self.loss(logits, targets)
        # Only normalising makes the rounding of a well-fitted example's gradient matter.
        with without_saturation(losses) if self.needs_norms or self.sends_classes else nullcontext():
            (gradient,) = torch.autograd.grad(losses, logits, factors.reshape(-1))
        gradient = head.backward(gradient.view_as(head.logits), to_inputs=trunk is not None)
        return head.dense, trunk.gradients(gradient) if trunk else []

    def _descend(self, cohort: Cohort, dense: list[Dense], formed: Formed) -> None:
        decay = self.one_by_one.decay
        if decay:  # it joins each gradient, so they must all be formed
            cohort.descend(formed + [pair for layer in dense for pair in layer.gradients()], decay)
            return
        cohort.descend(formed, decay)
        for layer in dense:
            layer.descend(cohort.rate)


def _padded_rows(tasks: Sequence[Task]) -> np.ndarray:
    """By step, client and place in the batch. A batch is sorted, as in the network itself, and ends in its padding."""
    widest = max(task.batches.shape[1] for task in tasks)
    rows = np.full((len(tasks[0].batches), len(tasks), widest), PADDING, np.int64)
    for place, task in enumerate(tasks):
        steps, width = task.batches.shape
        rows[:steps, place, :width] = task.batches
    rows.view(np.uint64).sort()  # without its sign, PADDING is the largest number
    return rows
