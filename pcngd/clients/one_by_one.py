"""Trains the clients one after the other, in the network itself. It serves any network and any local rule."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pcngd.clients.batches import PADDING
from pcngd.clients.weights import Flat, changing_buffers
from pcngd.clients.work import Job, Orders, Results
from pcngd.data.loaders import batch_of
from pcngd.gradients.batch import BatchGradients
from pcngd.gradients.gradient import Gradient
from pcngd.gradients.matrix import GradientMatrix
from pcngd.gradients.weighting import unit_length
from pcngd.rules import RULES
from pcngd.rules.clients import CLIENT_RULES
from pcngd.training.optimiser import within_range
from pcngd.training.trainer import Trainer
from pcngd.training.whole_set import WholeSet


class KeptGradients(BatchGradients):
    """FedPCN sends the classes' gradients, so the local rule's step is made of those, in the same pass."""

    kept: GradientMatrix | None = None

    def matrix(self) -> GradientMatrix:
        self.kept = self.kept or super().matrix()
        return self.kept

    def total(self, weight: float) -> Gradient:
        return self.matrix().weighted_sum(torch.full_like(self.matrix().norms, weight))

    def normalised_sum(self) -> Gradient:
        return self.matrix().weighted_sum(unit_length(self.matrix().norms))


class OneByOne:
    def __init__(self, trainer: Trainer[Any], shares: list[np.ndarray]) -> None:
        self.trainer, self.settings, self.shares = trainer, trainer.settings, shares
        self.rule, self.by_class = RULES[self.settings.local_rule], CLIENT_RULES[self.settings.algorithm].by_class
        self.train_split, anatomy = trainer.splits["train"], trainer.anatomy
        rows = None if anatomy.couples_examples or anatomy.has_dropout else trainer.method.max_rows
        self.method = replace(trainer.method, max_rows=rows, rank=0, processes=1)
        self.weights = Flat(trainer.parameters, trainer.parameters[0])
        self.buffers = Flat(changing_buffers(trainer.model, floating=True), trainer.parameters[0])
        self.counters = changing_buffers(trainer.model, floating=False)

    def train(self, jobs: Sequence[Job], orders: Orders) -> Iterator[Results]:
        """Leaves the network as it was."""
        changing = [*self.trainer.parameters, *self.buffers.tensors, *self.counters]
        before = [tensor.detach().clone() for tensor in changing]
        for job in jobs:
            self.weights.write(orders.start)
            results = self._train(job, orders)
            with torch.no_grad():
                torch._foreach_copy_(changing, before)
            yield results

    def _train(self, job: Job, orders: Orders) -> Results:
        trainer = self.trainer
        whole_set = WholeSet(
            trainer.model, batch_of(self.train_split, self.shares[job.client]), self.method, self.settings
        )
        sums, iterates = None, torch.zeros_like(orders.start) if orders.iterate_weights else None
        for step, rows in enumerate(job.rows):
            if iterates is not None and orders.iterate_weights:
                iterates.add_(self.weights.read(), alpha=orders.iterate_weights[step])
            key = (orders.round, job.client, step)
            trainer.seed_dropout(*key)
            batch = trainer.augmented(batch_of(self.train_split, rows[rows != PADDING]), *key)
            gradients = (KeptGradients if self.by_class else BatchGradients)(trainer.model, batch, self.method)
            with trainer.machine.autocast():
                if self.by_class:
                    sums = gradients.matrix().rows if sums is None else sums + gradients.matrix().rows
                if not self.by_class or step < len(job.rows) - 1:
                    self._step(self.rule.combine(gradients, whole_set), orders.rates[step])
        buffers = self.buffers.read()[None]
        if sums is None:
            change = (orders.start - self.weights.read())[None]
            return Results([job.client], None, change, buffers, None if iterates is None else iterates[None])
        classes = self.train_split.classes_among(job.rows[job.rows != PADDING])
        return Results([job.client] * len(classes), classes, sums[classes], buffers, None)

    @torch.no_grad()
    def _step(self, direction: Gradient, rate: float) -> None:
        parts, decay = list(direction.values()), within_range(self.settings.weight_decay, self.trainer.machine.dtype)
        if decay:
            parts = list(torch._foreach_add(parts, list(direction), alpha=decay))
        torch._foreach_add_(list(direction), parts, alpha=-rate)
