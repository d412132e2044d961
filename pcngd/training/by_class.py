"""One step of a per-class rule: draw a batch, and let the rule turn its classes' gradients into a direction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pcngd import seeds
from pcngd.algorithms.per_class import PerClassOptions, Rule
from pcngd.data.loaders import Batches, whole_batch
from pcngd.data.samplers import whole_set
from pcngd.errors import BadInput, notice, say
from pcngd.gradients.batch import Batch, BatchGradients, GradientSetup
from pcngd.gradients.gradient import Gradient
from pcngd.training.augment import mixed_up
from pcngd.training.domain_groups import Regrouped, training_groups
from pcngd.training.optimiser import Optimiser
from pcngd.training.state import AlgorithmState
from pcngd.training.trainer import Job, Trainer


@dataclass(frozen=True)
class Phase:
    """A rule at work. A run has one, or two with --first-rule."""

    rule: Rule
    batches: Batches
    setup: GradientSetup
    rate: float


class ClassTrainer(Trainer[Batch]):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.refuse_to_split_coupled_examples()
        self.class_options: PerClassOptions = job.family_options
        self.grouped = self.splits["train"]
        self.group_names: list[str] = []
        group_by = self.class_options.group_by
        if group_by != "class":
            groups, self.group_names = training_groups(job.data, by_class_too=group_by == "class+domain")
            say(f"--group-by {group_by} makes {len(self.group_names)} groups, in place of the classes.")
            self.grouped = Regrouped(self.splits["train"], groups)
        self.first_phase = None
        if self.class_options.first_rule:
            self.first_phase = self._phase(job, "first_rule", self.class_options.first_lr or self.options.LR)
        self.phase = self._phase(job, "algorithm", self.options.LR)
        self.batches = self.phase.batches
        self.steps_per_epoch = self.batches.steps
        self.budget = self.budget_in_steps()
        self.optimiser = Optimiser(self.parameters, self.options)

    def current_phase(self) -> Phase:
        if self.first_phase and self.step < (self.class_options.first_steps or 0):
            return self.first_phase
        return self.phase

    def draw_batch(self) -> Batch:
        return self._with_additions(self.current_phase().batches.at(self.step))

    def direction(self, batch: Batch | Sequence[tuple[Tensor, Tensor]]) -> Gradient:
        """A list holds each class's inputs and targets, as the loaders yield them."""
        if not isinstance(batch, Batch):
            batch = self._with_additions(self._from_loaders(batch))
        if self.class_options.sam:
            return self._sharpness_aware(batch, self.class_options.sam)
        return self._direction(batch)

    def update(self, direction: Gradient) -> None:
        if self.step == self.class_options.first_steps:
            self.optimiser.forget()  # the two rules' directions differ in scale
        super().update(direction)

    def rate(self) -> float:
        return self.current_phase().rate * self.schedule(self.step)

    def examples_seen(self) -> int:
        if not self.first_phase:
            return self.batches.examples_seen(self.step)
        early = min(self.step, self.class_options.first_steps or 0)
        late = self.batches.examples_seen(self.step) - self.batches.examples_seen(early)
        return self.first_phase.batches.examples_seen(early) + late

    def examples_in_budget(self) -> float:
        return self.batches.examples_seen(self.budget)

    def next_batch_by_class(self) -> Batch | None:
        batches = self.current_phase().batches
        if batches.sampler is whole_set or self.group_names:
            return None
        return batches.at(self.step)

    def class_loaders(self) -> list[DataLoader[Any]]:
        return [] if self.group_names else self.batches.class_loaders()

    def own_config(self) -> dict[str, Any]:
        config = super().own_config()
        if self.group_names:
            config |= {"group_names": self.group_names, "group_counts": self.grouped.counts}
        return config

    def _with_additions(self, batch: Batch) -> Batch:
        """As --augment and --mixup ask."""
        batch = self.augmented(batch, self.step)
        if self.class_options.mixup:
            batch = mixed_up(batch, self.class_options.mixup, (self.seed, seeds.MIXUP, self.step))
        return batch

    def _from_loaders(self, parts: Sequence[tuple[Tensor, Tensor]]) -> Batch:
        count = len(self.grouped.counts)
        if len(parts) != count or not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
            raise BadInput(
                f"a batch is what draw_batch() returns, or a list of {count} pairs (inputs, targets), one for each "
                "class, such as next(zip(*bricks.loaders))."
            )
        sizes = [len(targets) for _, targets in parts]
        if not any(sizes):
            raise BadInput("this batch holds no example; give at least one class an example.")
        # The largest classes come first, as in a drawn batch.
        numbers = sorted((number for number in range(count) if sizes[number]), key=sizes.__getitem__, reverse=True)
        inputs = torch.cat([parts[number][0] for number in numbers]).to(self.machine.device)
        targets = torch.cat([parts[number][1] for number in numbers]).to(self.machine.device)

        def fetch(rows: range) -> tuple[Tensor, Tensor]:
            return inputs[rows.start : rows.stop], targets[rows.start : rows.stop]

        present_sizes = tuple(sizes[number] for number in numbers)
        return Batch(fetch, present_sizes, torch.tensor(numbers, device=self.machine.device), count)

    def _direction(self, batch: Batch) -> Gradient:
        phase = self.current_phase()
        self.seed_dropout(self.step, self.machine.rank)
        gradients = BatchGradients(self.model, batch, phase.setup)
        direction = self.direction_of(phase.rule, gradients)
        self.note_finite(gradients.finite())
        return direction

    @torch.no_grad()
    def _sharpness_aware(self, batch: Batch, radius: float) -> Gradient:
        """The rule's direction d, taken again at x + ρ·d/‖d‖ (Foret et al., 2021). The first call leaves no trace."""
        rule_state = AlgorithmState(self.current_phase().rule, self.parameters)
        saved_rule_state = rule_state.saved()
        model_tensors = [*self.parameters, *self.model.buffers()]
        saved_values = [tensor.clone() for tensor in model_tensors]

        uphill = Gradient(self._direction(batch))
        scale = radius / uphill.norm().clamp(min=1e-12)
        rule_state.restore(saved_rule_state, forget_others=True)
        torch._foreach_copy_(model_tensors, saved_values)
        for parameter, part in uphill.items():
            parameter.add_(part * scale)

        direction = self._direction(batch)
        torch._foreach_copy_(self.parameters, saved_values[: len(self.parameters)])
        return direction

    def _phase(self, job: Job, role: str, rate: float) -> Phase:
        """`role` is the option that names the rule: `algorithm` or `first_rule`."""
        prototype: Rule = job.algorithms[role]
        counts = np.array(self.grouped.counts)
        prototype.batches.warn_if_small(counts, self.options.BS)
        setup = replace(self.gradient_setup, max_rows=self._rows_at_once(prototype))
        self.check_room_for(prototype, len(counts))
        self._notice_cancelled_weights(prototype)
        counts_on_device = torch.from_numpy(counts).to(self.machine.device)
        rule = self.started(prototype, counts_on_device, lambda: whole_batch(self.grouped), self.gradient_setup)
        self.algorithms[role] = rule
        return Phase(rule, Batches(self.grouped, prototype.batches, self.options.BS, self.seed), setup, rate)

    def _rows_at_once(self, rule: Rule) -> int | None:
        """The examples in one forward pass. None keeps the batch whole."""
        takes_whole_set = rule.batches is whole_set
        if self.anatomy.couples_examples:
            if takes_whole_set:
                notice(f"{self.network_name} mixes examples, so {rule.name} takes the whole set in one forward pass.")
            return None
        if takes_whole_set:
            return self.options.BS
        if self.anatomy.has_dropout:
            return None  # so that both engines get the same masks
        return self.gradient_setup.max_rows

    def _notice_cancelled_weights(self, rule: Rule) -> None:
        if self.options.weights_entry and rule.cancels_class_weights() and self.class_options.group_by != "domain":
            weights = f"--loss {self.options.loss}" if self.options.reweight_from is None else "--reweight-from"
            notice(f"{rule.name} normalises each class's gradient, which cancels the weights of {weights}.")
