"""What every rule needs, whatever its groups are: the network and the data on a device, a step count, an optimiser."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.data.loaders import ClassLoader
from pcngd.data.on_device import Decoder, Split
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, notice
from pcngd.gradients.batch import Batch, Method
from pcngd.gradients.engine import Slowdown
from pcngd.gradients.gradient import Gradient, trainable
from pcngd.runs import seed
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings
from pcngd.training.augment import augmented
from pcngd.training.losses import make_loss
from pcngd.training.network import examine
from pcngd.training.optimiser import Optimiser, schedule_factor

Drawn = TypeVar("Drawn")  # what a step trains on


class Trainer(ABC, Generic[Drawn]):
    """The loop calls `draw_batch`, `direction` and `update`. Classes, clients and domains each have a subclass."""

    steps_per_epoch: float
    budget: int  # in steps
    state_is_spread = False  # True: every process must call `state`

    def __init__(
        self, model: nn.Module, data: Data, settings: Settings, machine: Machine, held: np.ndarray | None = None
    ) -> None:
        """`held` names the training examples of this process, where it does not have them all."""
        assert settings.seed is not None
        if settings.augment != "none" and len(data.shape) != 3:
            raise BadInput(f"--augment crops and flips images, and these inputs have shape {data.shape}; leave it out.")
        self.data, self.settings, self.machine, self.seed = data, settings, machine, settings.seed
        self.model = model.to(machine.device, machine.dtype)
        # torch has no channels-last kernels in fp64.
        channels_last = machine.precision != "fp64" and any(isinstance(m, nn.Conv2d) for m in model.modules())
        if channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        decoder = Decoder(data.shape, data.preprocessing, machine.device, machine.dtype, channels_last)
        self.splits = {
            name: Split(examples, len(data.names), decoder, held if name == "train" else None)
            for name, examples in data.splits.items()
        }
        self.parameters = trainable(model)
        self.anatomy = examine(model, self.splits["train"].first_inputs(2))
        self.method = Method(
            self.parameters,
            make_loss(settings.loss, torch.tensor(data.counts, dtype=machine.dtype).to(machine.device)),
            self.anatomy.rows_at_once(machine.device),
            one_pass=settings.engine == "auto",
            approximate=settings.batch_norm == "approximate",
            rank=machine.rank,
            processes=machine.processes,
            fewest_groups=self.anatomy.fewest_groups_for_the_engine(),
            when_slow=self._warn_once,
        )
        self._has_warned = False
        self.optimiser = Optimiser(self.parameters, settings)
        self.step = 0
        # 0: none. Kept on the device, so that a step never waits.
        self._bad_step = torch.zeros((), dtype=torch.int64, device=machine.device)

    @abstractmethod
    def draw_batch(self) -> Drawn: ...

    @abstractmethod
    def direction(self, batch: Drawn) -> Gradient: ...

    @abstractmethod
    def examples_seen(self) -> int: ...

    def examples_in_budget(self) -> float:
        """Roughly. It decides how many measurements are affordable."""
        return self.budget / self.steps_per_epoch * sum(self.data.counts)

    def work_in_a_step(self) -> float:
        """The multiply-adds of its forward pass, roughly."""
        return self.anatomy.multiply_adds * self.examples_in_budget() / max(1, self.budget)

    def update(self, direction: Gradient) -> None:
        self.optimiser.step(direction, self.rate())
        self.step = self.next_step()

    def next_step(self) -> int:
        """The step count after the next update."""
        return self.step + 1

    def rate(self) -> float:
        return self.settings.LR * self.schedule(self.step)

    def schedule(self, step: int) -> float:
        return schedule_factor(self.settings.schedule, step, self.settings.horizon or self.budget)

    def augmented(self, batch: Batch, *key: int) -> Batch:
        """As --augment asks. The draws depend on the run's seed and on `key` alone."""
        if self.settings.augment == "none":
            return batch
        return augmented(batch, self.settings.augment, seed.derived_seed(self.seed, seed.AUGMENTATION, *key))

    def seed_dropout(self, *key: int) -> None:
        seed.seed_device(self.machine.device, seed.derived_seed(self.seed, seed.DROPOUT, *key))

    def next_batch_by_class(self) -> Batch | None:
        """For `grad/projection`, where the next step has one batch that is a sample of each class."""
        return None

    def class_loaders(self) -> list[ClassLoader]:
        """Empty where the batches are not drawn class by class."""
        return []

    def own_config(self) -> dict[str, Any]:
        """What this kind of run adds to `config.json`."""
        return {}

    def own_measures(self, right: dict[str, Tensor]) -> dict[str, Any]:
        """What it adds to a measurement. `right` says, by split, which examples the network gets right."""
        return {}

    def _warn_once(self, slowdown: Slowdown) -> None:
        if not self._has_warned:
            notice(slowdown.message(self.model, "--batch-norm approximate"), "warning")
        self._has_warned = True

    def note_finite(self, finite: Tensor) -> None:
        self._bad_step.masked_fill_(~finite & (self._bad_step == 0), self.next_step())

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
        return {"step": self.step, "model": self.model.state_dict(), "optimiser": self.optimiser.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimiser.restore(state["optimiser"])
        self.step = state["step"]
