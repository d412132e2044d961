"""Clients that step side by side through a round, and their algorithm's part in each step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pcngd.algorithms.federated import Clients, Federated
from pcngd.training.clients.weights import Flat
from pcngd.training.clients.work import Results, RoundConfig, Task


class Cohort:
    """`stacks` has the clients' values of each parameter, by client first. Those with more steps stand first."""

    def __init__(
        self, algorithm: Federated, tasks: Sequence[Task], config: RoundConfig, layout: Flat, stacks: list[Tensor]
    ) -> None:
        self.algorithm, self.tasks, self.config, self.layout, self.stacks = algorithm, tasks, config, layout, stacks
        self.clients = [task.client for task in tasks]
        self.states = () if config.states is None else (config.states.of(self.clients), config.states.published)
        self.iterates = config.start.new_zeros(len(tasks), len(config.start)) if config.iterate_weights else None
        self.busy, self.rate = 0, 0.0
        self.at_work: list[Clients] = []  # by parameter

    def begin_step(self, step: int) -> None:
        self.rate, busy = self.config.rates[step], sum(len(task.rows) > step for task in self.tasks)
        if self.iterates is not None and self.config.iterate_weights:
            self.iterates.add_(self._weights(), alpha=self.config.iterate_weights[step])
        if busy != self.busy:
            states = (self.states[0][:busy], self.states[1]) if self.states else ()
            others = map(self.layout.parts, (self.config.start, *states))
            self.busy, self.at_work = busy, list(map(Clients, (stack[:busy] for stack in self.stacks), *others))

    @torch.no_grad()
    def descend(self, gradients: Iterable[tuple[Tensor, Tensor]], decay: float) -> None:
        """Steps some weights by their gradients and their decay, and all by the algorithm's term."""
        # The decay goes within the gradient: a factor of 1 − rate·decay can round to 1.
        directions = [(weights, own.add(weights, alpha=decay) if decay else own) for weights, own in gradients]
        for clients in self.at_work:
            self.algorithm.correct(clients, self.rate)
        if directions:
            torch._foreach_add_(*map(list, zip(*directions, strict=True)), alpha=-self.rate)

    def results(self, buffers: Tensor) -> Results:
        weights, start, state_changes = self._weights(), self.config.start, None
        if self.states:
            rates = start.new_tensor([sum(self.config.rates[: len(task.rows)]) for task in self.tasks])[:, None]
            state_changes = self.algorithm.state_change(Clients(weights, start, *self.states), rates)
            if not all(self.config.rates):  # a schedule can reach 0, and steps that moved nothing tell nothing
                state_changes.masked_fill_(rates == 0, 0)
        changes = torch.sub(start, weights, out=weights)
        return Results(self.clients, None, changes, buffers, self.iterates, state_changes)

    def _weights(self) -> Tensor:
        return torch.cat([stack.reshape(len(stack), -1) for stack in self.stacks], 1)
