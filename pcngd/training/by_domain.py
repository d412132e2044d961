"""One step of a domain algorithm: draw an equal batch from each training domain, and descend its objective."""

from copy import deepcopy
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd import seeds
from pcngd.algorithms.domain import DomainBatch, DomainRun, Objective
from pcngd.data.loaders import Batches, whole_batch
from pcngd.data.samplers import Sampler, whole_set
from pcngd.errors import BadInput, notice
from pcngd.gradients.gradient import Gradient, gradient_of
from pcngd.gradients.microbatches import share_of
from pcngd.gradients.precision import upcast
from pcngd.training.domain_groups import Regrouped, domain_names, training_domains
from pcngd.training.optimiser import Optimiser
from pcngd.training.trainer import Job, Trainer


def _equal_shares(counts: np.ndarray, batch_size: int, rng: object) -> np.ndarray:
    """An epoch is one pass over the largest domain."""
    share = batch_size // len(counts)
    return np.full((ceil(counts.max() / share), len(counts)), share)


class DomainTrainer(Trainer[DomainBatch]):
    """Under torchrun, each process runs the network on its share of the batch, and all evaluate the whole objective."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.refuse_to_split_coupled_examples()
        self.grouped = Regrouped(self.splits["train"], training_domains(job.data))
        self.takes_whole_set: bool = job.family_options.whole_set
        self.objective: Objective = deepcopy(job.algorithms["algorithm"])
        self.algorithms["algorithm"] = self.objective
        self._check_features()
        self._check_batches()
        if len(self.grouped.counts) == 1 and self.objective.with_one_domain:
            notice(f"with one training domain, {self.objective.name} {self.objective.with_one_domain}.")
        sampler = whole_set if self.takes_whole_set else Sampler("equal_shares", _equal_shares)
        self.batches = Batches(self.grouped, sampler, self.options.BS, self.seed)
        self.steps_per_epoch = self.batches.steps
        self.budget = self.budget_in_steps()
        self.optimiser = Optimiser([*self.parameters, *self._start_objective()], self.options)

    def draw_batch(self) -> DomainBatch:
        plain = whole_batch(self.grouped) if self.takes_whole_set else self.batches.at(self.step)
        batch = self.augmented(plain, self.step)
        inputs, targets = batch.fetch(range(sum(batch.sizes)))
        return DomainBatch(inputs, targets, batch.sizes)

    def direction(self, batch: DomainBatch) -> Gradient:
        self.seed_dropout(self.step, self.machine.rank)
        with torch.enable_grad(), self.machine.autocast():
            value = self.objective.value(batch, self.step)
        self.note_finite(value.isfinite())
        scale = torch.full_like(value, self.objective.scale(self.step))
        direction = gradient_of(value, self.optimiser.parameters, scale)
        if self.machine.processes > 1:
            of_network = direction.flat(self.parameters)
            self.machine.all_reduce(of_network)
            direction.update(Gradient.from_flat(of_network, self.parameters))
        return direction

    def update(self, direction: Gradient) -> None:
        if self.objective.restarts_optimiser(self.step):
            self.optimiser.forget()
        self.optimiser.scale_weight_decay(self.objective.scale(self.step))
        super().update(direction)

    def examples_seen(self) -> int:
        return self.batches.examples_seen(self.step)

    def examples_in_budget(self) -> float:
        return self.batches.examples_seen(self.budget)

    def _start_objective(self) -> list[Tensor]:
        """Returns the parameters of its own modules."""
        machine = self.machine
        head = self.anatomy.last_linear
        self.objective.run = DomainRun(
            logits=self._logits,
            logits_and_features=self._logits_and_features,
            loss=self.gradient_setup.loss,
            counts=torch.tensor(self.grouped.counts, dtype=machine.dtype).to(machine.device),
            feature_width=head.in_features if head else 0,
            budget=self.budget,
            seed=self.seed,
            takes_whole_set=self.takes_whole_set,
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.derived_seed(self.seed, seeds.OBJECTIVE))
            self.objective.start()
        modules = nn.ModuleList(value for value in vars(self.objective).values() if isinstance(value, nn.Module))
        return list(modules.to(machine.device, machine.dtype).parameters())

    def _logits(self, inputs: Tensor) -> Tensor:
        rows = share_of(len(inputs), self.machine.rank, self.machine.processes)
        return self._of_all_processes(self.model(inputs[rows.start : rows.stop]), len(inputs))

    def _logits_and_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        head = self.anatomy.last_linear
        assert head is not None
        received: list[Any] = []
        with head.register_forward_pre_hook(lambda _, arguments: received.append(arguments[0])):
            logits = self._logits(inputs)
        examples_here = len(share_of(len(inputs), self.machine.rank, self.machine.processes))
        features = received[-1].reshape(examples_here, -1, head.in_features).mean(1)
        return logits, self._of_all_processes(features, len(inputs))

    def _of_all_processes(self, outputs_here: Tensor, count: int) -> Tensor:
        """The outputs for all `count` examples. The gradient flows back into this process's rows alone."""
        outputs_here = upcast(outputs_here)
        if self.machine.processes == 1:
            return outputs_here
        rows = share_of(count, self.machine.rank, self.machine.processes)
        outputs = outputs_here.new_zeros(count, outputs_here.shape[1])
        outputs[rows.start : rows.stop] = outputs_here.detach()
        self.machine.all_reduce(outputs)
        return torch.cat([outputs[: rows.start], outputs_here, outputs[rows.stop :]])

    def _check_features(self) -> None:
        if not self.objective.adapts_features:
            return
        head = self.anatomy.last_linear
        if head is not None:
            trains_features = bool(set(self.parameters) - set(head.parameters()))
            if trains_features or len(self.grouped.counts) == 1:
                return
        is_frozen = self.splits["train"].examples.are_features
        fix = "add --head-width 256" if is_frozen else "use a network with a hidden layer, as MLP:256"
        raise BadInput(
            f"{self.objective.name} adapts the inputs of a last linear layer, and {self.network_name} trains none; "
            f"{fix}."
        )

    def _check_batches(self) -> None:
        objective = self.objective
        if self.takes_whole_set:
            for name, count in zip(domain_names(self.data, "train"), self.grouped.counts, strict=True):
                if count < objective.fewest_in_whole_set:
                    raise BadInput(
                        f"domain {name!r} has {count} to train on, and {objective.name} needs "
                        f"{objective.fewest_in_whole_set} examples from each; leave it out of --train-domains."
                    )
            return
        domains = len(self.grouped.counts)
        share, unused = divmod(self.options.BS, domains)
        fewest = max(objective.fewest_examples, ceil(self.machine.processes / domains))
        if share < fewest:
            raise BadInput(
                f"BS={self.options.BS} is over all {domains} training domains, and {objective.name} needs {fewest} "
                f"from each; use BS={fewest * domains} or more."
            )
        if unused:
            notice(f"each of {domains} domains gives {share}, so a batch holds {share * domains}.")
