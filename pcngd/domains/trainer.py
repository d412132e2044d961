"""One step of a domain rule: draw an equal batch from each training domain, and descend the rule's objective."""

from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.data.loaders import Batches, whole_batch
from pcngd.data.prepare import Data
from pcngd.domains.groups import Regrouped, domain_accuracies, domain_config, training_domains
from pcngd.domains.normalised import PooledTrainer, RegroupedTrainer
from pcngd.domains.objectives import DomainBatch, Objective, Task
from pcngd.errors import BadInput, notice
from pcngd.gradients.gradient import Gradient, gradient_of
from pcngd.rules.domains import DOMAIN_RULES
from pcngd.runs import seed
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings
from pcngd.training.optimiser import Optimiser
from pcngd.training.trainer import Trainer


def domain_trainer(model: nn.Module, data: Data, settings: Settings, machine: Machine) -> Trainer[Any] | None:
    """None for data without domains."""
    if not data.domains:
        return None
    if settings.algorithm in DOMAIN_RULES:
        return DomainTrainer(model, data, settings, machine)
    return (PooledTrainer if settings.group_by == "class" else RegroupedTrainer)(model, data, settings, machine)


class DomainTrainer(Trainer[DomainBatch]):
    def __init__(self, model: nn.Module, data: Data, settings: Settings, machine: Machine) -> None:
        if machine.processes > 1:
            raise BadInput(f"{settings.algorithm} runs in one process; start it without torchrun, and sweep with Jobs.")
        super().__init__(model, data, settings, machine)
        self.grouped = Regrouped(self.splits["train"], training_domains(data))
        rule, domains = DOMAIN_RULES[settings.algorithm], len(self.grouped.counts)
        task = Task(model, self.anatomy.last_linear, self.method.loss, domains, settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed.derived_seed(self.seed, seed.OBJECTIVE))
            self.objective: Objective = resolve_name(rule.objective)(task).to(machine.device, machine.dtype)
        self.optimiser = Optimiser([*self.parameters, *self.objective.parameters()], settings)
        self.batches = Batches(self.grouped, self._table(), self.seed)
        self.steps_per_epoch = self.batches.steps
        self.budget = settings.epochs * self.batches.steps if settings.steps is None else settings.steps
        if domains == 1 and rule.with_one_domain:
            notice(f"with one training domain, {settings.algorithm} {rule.with_one_domain}.")
        if settings.algorithm == "IRM" and 0 < self.budget <= settings.irm_warmup:
            notice(f"the run ends within --irm-warmup {settings.irm_warmup}, so the penalty's weight stays 1.")

    def draw_batch(self) -> DomainBatch:
        plain = whole_batch(self.grouped) if self.settings.whole_set else self.batches.at(self.step)
        batch = self.augmented(plain, self.step)
        return DomainBatch(*batch.fetch(range(sum(batch.sizes))), batch.sizes)

    def direction(self, batch: DomainBatch) -> Gradient:
        self.seed_dropout(self.step, self.machine.rank)
        with torch.enable_grad(), self.machine.autocast():
            value = self.objective(batch, self.step)
        self.note_finite(value.isfinite())
        return gradient_of(value, self.optimiser.parameters, torch.full_like(value, self.objective.scale(self.step)))

    def update(self, direction: Gradient) -> None:
        if self.objective.restarts_optimiser(self.step):
            self.optimiser.forget()
        if self.optimiser.inner is not None:
            decay = self.settings.weight_decay * self.objective.scale(self.step)
            self.optimiser.inner.param_groups[0]["weight_decay"] = decay
        super().update(direction)

    def examples_seen(self) -> int:
        return self.batches.examples_seen(self.step)

    def examples_in_budget(self) -> float:
        return self.batches.examples_seen(self.budget)

    def own_config(self) -> dict[str, Any]:
        return domain_config(self.data)

    def own_measures(self, right: dict[str, Tensor]) -> dict[str, Any]:
        return domain_accuracies(self.data, right) | self.objective.measures()

    def state(self) -> dict[str, Any]:
        return super().state() | {"objective": self.objective.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.objective.load_state_dict(state["objective"])

    def _table(self) -> np.ndarray:
        """Each domain's examples at each step of an epoch, which is one pass over the largest."""
        counts, size, fewest = self.grouped.counts, self.settings.BS, self.objective.fewest_examples
        if self.settings.whole_set:
            return np.array([counts])
        share = size // len(counts)
        if share < fewest:
            raise BadInput(
                f"BS={size} is over all {len(counts)} training domains, and {self.settings.algorithm} needs {fewest} "
                f"from each; use BS={fewest * len(counts)} or more."
            )
        if size % len(counts):
            notice(f"each of {len(counts)} training domains gives {share}, so a batch holds {share * len(counts)}.")
        return np.full((-(-max(counts) // share), len(counts)), share)
