"""Trains the clients one after the other, in the network itself. It serves any network and any local rule."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from pcngd.algorithms.federated import Federated
from pcngd.algorithms.per_class import Rule
from pcngd.data.loaders import batch_of
from pcngd.gradients.batch import BatchGradients
from pcngd.gradients.gradient import Gradient
from pcngd.gradients.matrix import GradientMatrix
from pcngd.gradients.weighting import Weighting, inverse_norms
from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.cohort import Cohort
from pcngd.training.clients.population import Population
from pcngd.training.clients.weights import Flat, changing_buffers
from pcngd.training.clients.work import ClientUpdates, RoundConfig, Task
from pcngd.training.optimiser import within_range
from pcngd.training.trainer import Trainer


class KeptGradients(BatchGradients):
    """FedPCN sends the classes' gradients, so the local rule's step is made of those, in the same pass."""

    kept: GradientMatrix | None = None

    def matrix(self) -> GradientMatrix:
        self.kept = self.kept or super().matrix()
        return self.kept

    def total(self, weight: Any) -> Gradient:
        return self.matrix().weighted_sum(torch.full_like(self.matrix().norms, weight))

    def normalised_sum(self) -> Gradient:
        return self.matrix().weighted_sum(inverse_norms(self.matrix().norms))

    def weighted_sum(self, weighting: Weighting) -> Gradient:
        return self.matrix().weighted_sum(self.weights_of_rows(weighting, self.matrix()))


class Sequential:
    """Each client gets a fresh copy of the local rule for each round."""

    def __init__(self, trainer: Trainer[Any], algorithm: Federated, rule: Rule, population: Population) -> None:
        self.trainer = trainer
        self.algorithm = algorithm
        self.rule = rule
        self.population = population
        self.gradient_setup = replace(trainer.gradient_setup, rank=0, processes=1)
        if trainer.anatomy.couples_examples or trainer.anatomy.has_dropout:  # cutting a batch would change its result
            self.gradient_setup = replace(self.gradient_setup, max_rows=None)
        self.weights = Flat(trainer.parameters, trainer.parameters[0])
        self.buffers = Flat(changing_buffers(trainer.model, floating=True), trainer.parameters[0])
        self.counters = changing_buffers(trainer.model, floating=False)
        self.decay = within_range(trainer.options.weight_decay, trainer.machine.dtype)

    def train(self, tasks: Sequence[Task], config: RoundConfig) -> Iterator[ClientUpdates]:
        """Leaves the network as it was."""
        changing = [*self.trainer.parameters, *self.buffers.tensors, *self.counters]
        before = [tensor.detach().clone() for tensor in changing]
        for task in tasks:
            self.weights.write(config.start)
            results = self._train(task, config)
            with torch.no_grad():
                torch._foreach_copy_(changing, before)
            yield results

    def _train(self, task: Task, config: RoundConfig) -> ClientUpdates:
        trainer = self.trainer
        split = trainer.splits["train"]
        sends_classes = self.algorithm.sends_class_gradients
        counts = torch.from_numpy(self.population.counts[task.client]).to(trainer.machine.device)
        client_rows = self.population.rows[task.client]
        rule = trainer.started(self.rule, counts, lambda: batch_of(split, client_rows), self.gradient_setup)
        stacks = [parameter.detach()[None] for parameter in trainer.parameters]
        cohort = Cohort(self.algorithm, [task], config, self.weights, stacks)
        class_sums = None
        for step, rows in enumerate(task.batches):
            cohort.begin_step(step)
            key = (config.round, task.key, step)
            trainer.seed_dropout(*key)
            batch = trainer.augmented(batch_of(split, rows[rows != PADDING]), *key)
            gradients = (KeptGradients if sends_classes else BatchGradients)(trainer.model, batch, self.gradient_setup)
            if sends_classes:
                with trainer.machine.autocast():
                    of_batch = gradients.matrix().rows
                class_sums = of_batch if class_sums is None else class_sums + of_batch
                if step == len(task.batches) - 1:  # nothing is sent of the weights
                    break
            cohort.descend(trainer.direction_of(rule, gradients).items(), self.decay)
        buffers = self.buffers.read()[None]
        if class_sums is None:
            return cohort.results(buffers)
        classes = split.classes_among(task.examples())
        return ClientUpdates([task.client] * len(classes), class_sums[classes], buffers, classes)
