"""One step of a per-class rule: draw a batch, and combine its classes' gradients."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from pcngd.data.loaders import Batches, ClassLoader, whole_batch
from pcngd.data.on_device import Split
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, notice
from pcngd.gradients.batch import Batch, BatchGradients, Method
from pcngd.gradients.compiled import CannotCompile, Compiled
from pcngd.gradients.gradient import Gradient
from pcngd.rules import RULES, Rule
from pcngd.rules.batches import whole_set
from pcngd.rules.combine import mean, unit_projection
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings
from pcngd.training.losses import CLASS_WEIGHTS
from pcngd.training.trainer import Trainer
from pcngd.training.whole_set import WholeSet


@dataclass(frozen=True)
class Phase:
    """A rule at work. A run has one, or two with --first-rule."""

    rule: Rule
    batches: Batches
    method: Method
    rate: float


class ClassTrainer(Trainer[Batch]):
    def __init__(self, model: nn.Module, data: Data, settings: Settings, machine: Machine) -> None:
        super().__init__(model, data, settings, machine)
        self.grouped = self.grouped_examples()
        self.phase = self._phase(settings.algorithm, settings.LR)
        self.first_phase = settings.first_rule and self._phase(settings.first_rule, settings.first_lr or settings.LR)
        self.batches = self.phase.batches
        self.steps_per_epoch = self.batches.steps
        self.budget = settings.epochs * self.batches.steps if settings.steps is None else settings.steps
        self.whole_set = WholeSet(model, whole_batch(self.grouped), self.method, settings)
        self._check()

    def grouped_examples(self) -> Split:
        """The training set, sorted by the groups that the rule draws from and normalises."""
        return self.splits["train"]

    def current_phase(self) -> Phase:
        return self.first_phase if self.first_phase and self.step < (self.settings.first_steps or 0) else self.phase

    def draw_batch(self) -> Batch:
        return self.augmented(self.current_phase().batches.at(self.step), self.step)

    def direction(self, batch: Batch) -> Gradient:
        phase = self.current_phase()
        self.seed_dropout(self.step, self.machine.rank)
        gradients = BatchGradients(self.model, batch, phase.method)
        with self.machine.autocast():
            direction = phase.rule.combine(gradients, self.whole_set)
        self.note_finite(gradients.finite())
        return direction

    def update(self, direction: Gradient) -> None:
        if self.step == self.settings.first_steps:
            self.optimiser.forget()  # the two rules' directions differ in scale
        super().update(direction)

    def rate(self) -> float:
        return self.current_phase().rate * self.schedule(self.step)

    def examples_seen(self) -> int:
        if not self.first_phase:
            return self.batches.examples_seen(self.step)
        early = min(self.step, self.settings.first_steps or 0)
        late = self.batches.examples_seen(self.step) - self.batches.examples_seen(early)
        return self.first_phase.batches.examples_seen(early) + late

    def examples_in_budget(self) -> float:
        return self.batches.examples_seen(self.budget)

    def next_batch_by_class(self) -> Batch | None:
        phase = self.current_phase()
        return None if phase.rule.batches is whole_set else phase.batches.at(self.step)

    def class_loaders(self) -> list[ClassLoader]:
        return [ClassLoader(self.batches, number) for number in range(len(self.data.names))]

    def own_measures(self, right: dict[str, Tensor]) -> dict[str, Any]:
        if not self.whole_set.uses:
            return {}
        floor_rate = self.whole_set.floored / self.whole_set.uses
        return {"rule/projection": self.whole_set.latest, "rule/floor_rate": floor_rate}

    def state(self) -> dict[str, Any]:
        return super().state() | {"whole_set": self.whole_set.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.whole_set.restore(state["whole_set"])

    def _phase(self, name: str, rate: float) -> Phase:
        rule, settings, anatomy = RULES[name], self.settings, self.anatomy
        table = rule.batches(np.array(self.grouped.counts), settings.BS, True)
        if rule.batches is whole_set and not anatomy.couples_examples:
            rows: int | None = settings.BS
        elif anatomy.couples_examples or anatomy.has_dropout or settings.compile:
            rows = None  # one forward pass: both engines get the same masks, and the compiler few shapes
        else:
            rows = self.method.max_rows
        if anatomy.couples_examples and rule.batches is whole_set:
            notice(f"{settings.Architecture} mixes examples, so {name} takes the whole set in one forward pass.")
        if rule.combine is unit_projection:
            self._check_room_for_projections(name)
        if rule.combine is not mean and settings.group_by != "domain" and settings.loss.startswith(CLASS_WEIGHTS):
            notice(f"{name} normalises each class's gradient, which cancels the weights of --loss {settings.loss}.")
        compiled = Compiled(self.model, shapes_vary=rule.batches is whole_set) if settings.compile else None
        method = replace(self.method, max_rows=rows, compiled=compiled)
        return Phase(rule, Batches(self.grouped, table, self.seed), method, rate)

    def _check_room_for_projections(self, name: str) -> None:
        # The whole set's matrix, the batch's, and the engine's parts of one of them.
        needed = 3 * len(self.grouped.counts) * self.anatomy.parameters * self.machine.dtype.itemsize
        self.machine.check_room(
            needed, f"{name} holds every class's gradient", "use PCNSGD+O, fewer classes or a smaller network"
        )

    def _check(self) -> None:
        if self.phase.method.compiled:
            train = self.splits["train"]
            try:
                with self.machine.autocast():
                    self.phase.method.compiled.examine(*train.take(range(min(7, len(train)))), self.method.loss)
            except CannotCompile as cause:
                raise BadInput(f"--compile cannot take {self.settings.Architecture}: {cause}. Leave it out.") from None
        if self.anatomy.couples_examples and self.machine.processes > 1:
            raise BadInput(
                f"{self.settings.Architecture} mixes a batch's examples (BatchNorm?), so splitting the batch would "
                "change the result; use GroupNorm, or one process."
            )
