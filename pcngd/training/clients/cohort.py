"""Clients that step side by side through a round, and their algorithm's part in each step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pcngd.algorithms.federated import Clients, Federated
from pcngd.training.clients.weights import Flat
from pcngd.training.clients.work import ClientUpdates, RoundConfig, Task


class Cohort:
    """`stacks` has the clients' values of each parameter, by client first. Those with more steps stand first."""

    def __init__(
        self, algorithm: Federated, tasks: Sequence[Task], config: RoundConfig, layout: Flat, stacks: list[Tensor]
    ) -> None:
        self.algorithm = algorithm
        self.tasks = tasks
        self.config = config
        self.layout = layout
        self.stacks = stacks
        self.clients = [task.client for task in tasks]
        self.states = config.states.of(self.clients) if config.states else None
        self.iterates = config.start.new_zeros(len(tasks), len(config.start)) if config.iterate_weights else None
        self.rate = 0.0
        self.busy = 0  # the clients that have not yet run out of steps
        self.at_work: list[Clients] = []  # those clients, by parameter

    def begin_step(self, step: int) -> None:
        self.rate = self.config.rates[step]
        if self.iterates is not None and self.config.iterate_weights:
            self.iterates.add_(self._weights(), alpha=self.config.iterate_weights[step])
        busy = sum(len(task.batches) > step for task in self.tasks)
        if busy == self.busy:
            return
        self.busy = busy
        fields = [[stack[:busy] for stack in self.stacks], self.layout.parts(self.config.start)]
        if self.config.states and self.states is not None:
            fields += [self.layout.parts(self.states[:busy]), self.layout.parts(self.config.states.published)]
        self.at_work = [Clients(*of_parameter) for of_parameter in zip(*fields, strict=True)]

    @torch.no_grad()
    def descend(self, gradients: Iterable[tuple[Tensor, Tensor]], decay: float) -> None:
        """Steps some weights by their gradients and their decay, and all by the algorithm's term."""
        stepped = []
        directions = []
        for weights, gradient in gradients:
            stepped.append(weights)
            # The decay goes within the gradient: a factor of 1 − rate·decay can round to 1.
            directions.append(gradient.add(weights, alpha=decay) if decay else gradient)
        for clients in self.at_work:
            self.algorithm.correct(clients, self.rate)
        if stepped:
            torch._foreach_add_(stepped, directions, alpha=-self.rate)

    def results(self, buffers: Tensor) -> ClientUpdates:
        weights = self._weights()
        state_changes = self._state_changes(weights)
        changes = torch.sub(self.config.start, weights, out=weights)
        return ClientUpdates(self.clients, changes, buffers, iterates=self.iterates, state_changes=state_changes)

    def _state_changes(self, weights: Tensor) -> Tensor | None:
        config = self.config
        if config.states is None:
            return None
        total_rates = weights.new_tensor([[sum(config.rates[: len(task.batches)])] for task in self.tasks])
        clients = Clients(weights, config.start, self.states, config.states.published)
        changes = self.algorithm.state_change(clients, total_rates)
        if not all(config.rates):  # a schedule can reach 0, and steps that moved nothing tell nothing
            changes.masked_fill_(total_rates == 0, 0)
        return changes

    def _weights(self) -> Tensor:
        """A flat copy, by client."""
        return torch.cat([stack.reshape(len(stack), -1) for stack in self.stacks], 1)
