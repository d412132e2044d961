"""One step of any rule: draw a batch, combine its classes' gradients, move the weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.data.loaders import Batches
from pcngd.data.on_device import Decoder, Split
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, notice
from pcngd.gradients.batch import Batch, BatchGradients, Method
from pcngd.gradients.compiled import Compiled
from pcngd.gradients.engine import forward, trainable
from pcngd.gradients.groups import consecutive_groups
from pcngd.gradients.independence import CONVINCING
from pcngd.gradients.loop import Gradient
from pcngd.rules import RULES, Rule
from pcngd.rules.batches import whole_set
from pcngd.rules.combine import mean, unit_projection
from pcngd.runs import seed
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings
from pcngd.training.augment import augmented
from pcngd.training.losses import CLASS_WEIGHTS, make_loss
from pcngd.training.network import examine
from pcngd.training.optimiser import Optimiser, schedule_factor
from pcngd.training.whole_set import WholeSet


@dataclass(frozen=True)
class Phase:
    """A rule at work. A run has one, or two with --first-rule."""

    rule: Rule
    batches: Batches
    method: Method
    rate: float


class Trainer:
    def __init__(self, model: nn.Module, data: Data, settings: Settings, machine: Machine) -> None:
        assert settings.seed is not None
        self.data, self.settings, self.machine, self.seed = data, settings, machine, settings.seed
        self.model = model.to(machine.device, machine.dtype)
        # torch has no channels-last kernels in fp64.
        channels_last = machine.precision != "fp64" and any(isinstance(m, nn.Conv2d) for m in model.modules())
        if channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        decoder = Decoder(data.shape, data.preprocessing, machine.device, machine.dtype, channels_last)
        self.splits = {name: Split(examples, len(data.names), decoder) for name, examples in data.splits.items()}
        train = self.splits["train"]
        self.parameters = trainable(model)
        self.anatomy = examine(model, train.take(range(2))[0])

        counts = torch.tensor(data.counts, dtype=machine.dtype).to(machine.device)
        rows = self.anatomy.rows_at_once(machine.device)
        self.method = Method(
            make_loss(settings.loss, counts),
            rows,
            settings.engine == "auto",
            machine.rank,
            machine.processes,
            fewest_groups=self.anatomy.fewest_groups_for_the_engine(),
            parameters=self.parameters,
        )
        self.phase = self._phase(settings.algorithm, settings.LR)
        self.first_phase = settings.first_rule and self._phase(settings.first_rule, settings.first_lr or settings.LR)
        self.batches = self.phase.batches
        self.budget = settings.epochs * self.batches.steps if settings.steps is None else settings.steps
        self.whole_set = WholeSet(model, train, self.method, settings)
        self.optimiser = Optimiser(self.parameters, settings)
        self.step = 0
        self._bad_step = train.targets.new_zeros(())  # 0: none. Kept on the device, so that a step never waits
        self._check()

    def current_phase(self) -> Phase:
        return self.first_phase if self.first_phase and self.step < (self.settings.first_steps or 0) else self.phase

    def draw_batch(self) -> Batch:
        batch = self.current_phase().batches.at(self.step)
        if self.settings.augment == "none":
            return batch
        return augmented(batch, self.settings.augment, seed.derived_seed(self.seed, seed.AUGMENTATION, self.step))

    def direction(self, batch: Batch) -> Gradient:
        phase = self.current_phase()
        seed.seed_device(self.machine.device, seed.derived_seed(self.seed, seed.DROPOUT, self.step, self.machine.rank))
        gradients = BatchGradients(self.model, batch, phase.method)
        with self.machine.autocast():
            direction = phase.rule.combine(gradients, self.whole_set)
        self._bad_step.masked_fill_(~gradients.finite() & (self._bad_step == 0), self.step + 1)
        return direction

    def update(self, direction: Gradient) -> None:
        if self.step == self.settings.first_steps:
            self.optimiser.forget()  # the two rules' directions differ in scale
        self.optimiser.step(direction, self.rate())
        self.step += 1

    def rate(self) -> float:
        factor = schedule_factor(self.settings.schedule, self.step, self.settings.horizon or self.budget)
        return self.current_phase().rate * factor

    def examples_seen(self) -> int:
        if not self.first_phase:
            return self.batches.examples_seen(self.step)
        early = min(self.step, self.settings.first_steps or 0)
        late = self.batches.examples_seen(self.step) - self.batches.examples_seen(early)
        return self.first_phase.batches.examples_seen(early) + late

    def first_bad_step(self) -> int | None:
        """The first step, counted from 1, whose loss or gradient norms were not finite."""
        return int(self._bad_step) or None

    def weights_are_finite(self) -> bool:
        return bool(torch.stack([parameter.isfinite().all() for parameter in self.parameters]).all())

    def plain_weights(self) -> dict[str, Tensor]:
        state = self.model.state_dict()
        return {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in state.items()
        }

    def state(self) -> dict[str, Any]:
        parts = {"optimiser": self.optimiser.state(), "whole_set": self.whole_set.state()}
        return {"step": self.step, "model": self.model.state_dict(), **parts}

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimiser.restore(state["optimiser"])
        self.whole_set.restore(state["whole_set"])
        self.step = state["step"]

    def _phase(self, name: str, rate: float) -> Phase:
        rule, settings, anatomy = RULES[name], self.settings, self.anatomy
        table = rule.batches(np.array(self.data.counts), settings.BS)
        if rule.batches is whole_set and not anatomy.couples_examples:
            rows: int | None = settings.BS
        elif anatomy.couples_examples or anatomy.has_dropout or settings.compile:
            rows = None  # one forward pass: both engines get the same masks, and the compiler few shapes
        else:
            rows = self.method.most_rows
        if anatomy.couples_examples and rule.batches is whole_set:
            notice(f"{settings.Architecture} mixes examples, so {name} takes the whole set in one forward pass.")
        if rule.combine is unit_projection:
            self._check_room_for_projections(name)
        if rule.combine is not mean and settings.loss.startswith(CLASS_WEIGHTS):
            notice(f"{name} normalises each class's gradient, which cancels the weights of --loss {settings.loss}.")
        compiled = Compiled(self.model, shapes_vary=rule.batches is whole_set) if settings.compile else None
        method = replace(self.method, most_rows=rows, compiled=compiled)
        return Phase(rule, Batches(self.splits["train"], table, self.seed), method, rate)

    def _check_room_for_projections(self, name: str) -> None:
        # The whole set's matrix, the batch's, and the engine's parts of one of them.
        needed = 3 * len(self.data.names) * self.anatomy.parameters * self.machine.dtype.itemsize
        if needed > self.machine.memory():
            raise BadInput(
                f"{name} holds every class's gradient, which takes {needed / 2**30:.0f} GiB here, and the device has "
                f"{self.machine.memory() / 2**30:.0f}; use PCNSGD+O, fewer classes or a smaller network."
            )

    def _check(self) -> None:
        if self.settings.augment != "none" and len(self.data.shape) != 3:
            raise BadInput(
                f"--augment crops and flips images, and these inputs have shape {self.data.shape}; leave it out."
            )
        if not self._has_only_fast_layers() and self.settings.compile:
            raise BadInput(f"--compile needs fast rules for all layers of {self.settings.Architecture}; leave it out.")
        if self.anatomy.couples_examples and self.machine.processes > 1:
            raise BadInput(
                f"{self.settings.Architecture} mixes a batch's examples (BatchNorm?), so splitting the batch would "
                "change the result; use GroupNorm, or one process."
            )

    def _has_only_fast_layers(self) -> bool:
        """On a small batch, so that the engine's one-time probe of the network is cheap."""
        if self.anatomy.couples_examples:
            return False
        rows = min(CONVINCING, len(self.splits["train"]))
        groups = consecutive_groups((rows,), self.machine.device)
        with self.machine.autocast():
            return not forward(self.model, *self.splits["train"].take(range(rows)), self.method.loss, groups).slow
