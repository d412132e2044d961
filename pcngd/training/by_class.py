"""One step of a per-class rule: draw a batch, and let the rule turn its classes' gradients into a direction."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pcngd import seeds
from pcngd.algorithms.per_class import PerClassOptions, Rule
from pcngd.data.loaders import Batches, whole_batch
from pcngd.data.samplers import Sampler, whole_set
from pcngd.errors import BadInput, notice, say
from pcngd.gradients.batch import Batch, BatchGradients, Method
from pcngd.gradients.compiled import CannotCompile, Compiled
from pcngd.gradients.gradient import Gradient
from pcngd.training.augment import mixed_up
from pcngd.training.domain_groups import Regrouped, training_groups
from pcngd.training.losses import CLASS_WEIGHTS
from pcngd.training.optimiser import Optimiser
from pcngd.training.state import AlgorithmState
from pcngd.training.trainer import Job, Trainer


@dataclass(frozen=True)
class Phase:
    """A rule at work. A run has one, or two with --first-rule."""

    rule: Rule
    batches: Batches
    method: Method
    rate: float


class ClassTrainer(Trainer[Batch]):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.refuse_to_split_coupled_examples()
        self.family: PerClassOptions = job.family
        self.grouped = self.splits["train"]
        self.group_names: list[str] = []
        if self.family.group_by != "class":
            groups, self.group_names = training_groups(job.data, by_class_too=self.family.group_by == "class+domain")
            say(f"--group-by {self.family.group_by} makes {len(self.group_names)} groups, in place of the classes.")
            self.grouped = Regrouped(self.splits["train"], groups)
        self.first_phase = None
        if self.family.first_rule:
            self.first_phase = self._phase(job, "first_rule", self.family.first_lr or self.options.LR)
        self.phase = self._phase(job, "algorithm", self.options.LR)
        self.batches = self.phase.batches
        self.steps_per_epoch = self.batches.steps
        self.budget = self.options.epochs * self.batches.steps if self.options.steps is None else self.options.steps
        self.optimiser = Optimiser(self.parameters, self.options)
        self._check_compiled()

    def current_phase(self) -> Phase:
        return self.first_phase if self.first_phase and self.step < (self.family.first_steps or 0) else self.phase

    def draw_batch(self) -> Batch:
        batch = self.augmented(self.current_phase().batches.at(self.step), self.step)
        return mixed_up(batch, self.family.mixup, (self.seed, seeds.MIXUP, self.step)) if self.family.mixup else batch

    def direction(self, batch: Batch) -> Gradient:
        return self._sharpness_aware(batch, self.family.sam) if self.family.sam else self._direction(batch)

    def update(self, direction: Gradient) -> None:
        if self.step == self.family.first_steps:
            self.optimiser.forget()  # the two rules' directions differ in scale
        super().update(direction)

    def rate(self) -> float:
        return self.current_phase().rate * self.schedule(self.step)

    def examples_seen(self) -> int:
        if not self.first_phase:
            return self.batches.examples_seen(self.step)
        early = min(self.step, self.family.first_steps or 0)
        late = self.batches.examples_seen(self.step) - self.batches.examples_seen(early)
        return self.first_phase.batches.examples_seen(early) + late

    def examples_in_budget(self) -> float:
        return self.batches.examples_seen(self.budget)

    def next_batch_by_class(self) -> Batch | None:
        batches = self.current_phase().batches
        return None if batches.sampler is whole_set or self.group_names else batches.at(self.step)

    def class_loaders(self) -> list[DataLoader[Any]]:
        return [] if self.group_names else self.batches.class_loaders()

    def own_config(self) -> dict[str, Any]:
        groups = {"group_names": self.group_names, "group_counts": self.grouped.counts} if self.group_names else {}
        return super().own_config() | groups

    def _direction(self, batch: Batch) -> Gradient:
        phase = self.current_phase()
        self.seed_dropout(self.step, self.machine.rank)
        gradients = BatchGradients(self.model, batch, phase.method)
        direction = self.direction_of(phase.rule, gradients)
        self.note_finite(gradients.finite())
        return direction

    @torch.no_grad()
    def _sharpness_aware(self, batch: Batch, radius: float) -> Gradient:
        """The rule's direction d, taken again at x + ρ·d/‖d‖ (Foret et al., 2021). The first call leaves no trace."""
        rule = AlgorithmState(self.current_phase().rule, self.parameters)
        before, tensors = rule.saved(), [*self.parameters, *self.model.buffers()]
        values = [tensor.clone() for tensor in tensors]
        uphill = Gradient(self._direction(batch))
        scale = radius / uphill.norm().clamp(min=1e-12)
        uphill = Gradient((parameter, part * scale) for parameter, part in uphill.items())
        rule.restore(before, forget_others=True)
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value + uphill[tensor] if tensor in uphill else value)
        direction = self._direction(batch)
        torch._foreach_copy_(self.parameters, values[: len(self.parameters)])
        return direction

    def _phase(self, job: Job, role: str, rate: float) -> Phase:
        prototype: Rule = job.algorithms[role]
        options, anatomy, counts = self.options, self.anatomy, np.array(self.grouped.counts)
        sampler: Sampler = prototype.batches
        sampler.warn_if_small(counts, options.BS)
        if sampler is whole_set and not anatomy.couples_examples:
            rows: int | None = options.BS
        elif anatomy.couples_examples or anatomy.has_dropout or self.family.compile:
            rows = None  # one forward pass: both engines get the same masks, and the compiler few shapes
        else:
            rows = self.method.max_rows
        if anatomy.couples_examples and sampler is whole_set:
            notice(f"{self.network_name} mixes examples, so {prototype.name} takes the whole set in one forward pass.")
        self.check_room_for(prototype, len(counts))
        is_weighted = options.loss.startswith(CLASS_WEIGHTS) or options.reweight_from is not None
        if is_weighted and prototype.cancels_class_weights() and self.family.group_by != "domain":
            weights = f"--loss {options.loss}" if options.reweight_from is None else "--reweight-from"
            notice(f"{prototype.name} normalises each class's gradient, which cancels the weights of {weights}.")
        shapes_vary = sampler is whole_set or sampler.is_random
        compiled = Compiled(self.model, shapes_vary) if self.family.compile else None
        on_device = torch.from_numpy(counts).to(self.machine.device)
        self.algorithms[role] = rule = self.started(
            prototype, on_device, lambda: whole_batch(self.grouped), self.method
        )
        batches = Batches(self.grouped, sampler, options.BS, self.seed)
        return Phase(rule, batches, replace(self.method, max_rows=rows, compiled=compiled), rate)

    def _check_compiled(self) -> None:
        compiled, train = self.phase.method.compiled, self.splits["train"]
        try:
            if compiled:
                with self.machine.autocast():
                    compiled.examine(*train.take(range(min(7, len(train)))), self.method.loss)
        except CannotCompile as cause:
            raise BadInput(f"--compile cannot take {self.network_name}: {cause}. Leave it out.") from None
