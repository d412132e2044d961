"""What every algorithm needs, whatever its groups are: the network and the data on a device, a step, an optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pcngd import seeds
from pcngd.algorithms import Algorithm
from pcngd.algorithms.per_class import Rule, RuleRun
from pcngd.config.training import TrainingOptions
from pcngd.data.on_device import Decoder, Split
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, blamed_on, notice
from pcngd.gradients.batch import Batch, BatchGradients, GradientSetup
from pcngd.gradients.engine import Slowdown
from pcngd.gradients.gradient import Gradient, trainable
from pcngd.gradients.matrix import GradientMatrix
from pcngd.gradients.weighting import same_draws_afterwards
from pcngd.machine import Machine
from pcngd.networks.anatomy import evaluating, examine
from pcngd.networks.heads import head_of_loss
from pcngd.training.augment import augmented
from pcngd.training.domain_groups import domain_accuracies, domain_config
from pcngd.training.losses import make_loss, parts_of
from pcngd.training.optimiser import Optimiser
from pcngd.training.schedule import Schedule
from pcngd.training.state import AlgorithmState

Drawn = TypeVar("Drawn")  # what a step trains on


@dataclass(frozen=True)
class Job:
    """All that a trainer is made of."""

    model: nn.Module
    network_name: str
    data: Data
    algorithms: Mapping[str, Any]  # by role: `algorithm`, and perhaps `first_rule` or `local_rule`
    family_options: Any  # those that all algorithms on classes, on clients or on domains share
    options: TrainingOptions
    machine: Machine
    seed: int
    data_seed: int = 0


class Trainer(ABC, Generic[Drawn]):
    """The loop calls `draw_batch`, `direction` and `update`. Classes, clients and domains each have a subclass."""

    steps_per_epoch: float
    budget: int  # in steps
    state_is_spread = False  # True: every process must call `state`
    is_private = False  # True: the run reports an ε
    optimiser: Optimiser

    def __init__(self, job: Job, held: Mapping[str, np.ndarray] | None = None) -> None:
        """`held` names this process's examples of those splits that it does not have whole."""
        self.data = job.data
        self.options = job.options
        self.machine = job.machine
        self.seed = job.seed
        self.network_name = job.network_name
        self.algorithms: dict[str, Algorithm] = {}  # those at work, whose state and measures count
        self.step = 0
        shape = self.data.shape
        classes = len(self.data.names)
        if self.options.augment != "none" and len(shape) != 3:
            raise BadInput(f"--augment crops and flips images, and these inputs have shape {shape}; leave it out.")

        self.model = job.model.to(self.machine.device, self.machine.dtype)
        has_convolutions = any(isinstance(module, nn.Conv2d) for module in self.model.modules())
        channels_last = has_convolutions and self.machine.precision != "fp64"  # for which torch has no such kernels
        if channels_last:
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        decoder = Decoder(shape, self.data.preprocessing, self.machine.device, self.machine.dtype, channels_last)
        held = held or {}
        self.splits = {
            name: Split(examples, classes, decoder, held.get(name)) for name, examples in self.data.splits.items()
        }
        self.parameters = trainable(self.model)
        self.anatomy = examine(self.model, self.splits["train"].first_inputs(2), self.network_name, classes)
        self.gradient_setup = GradientSetup(
            self.parameters,
            self._checked_loss(job),
            self.anatomy.rows_at_once(self.machine.device),
            one_pass=self.options.engine == "auto",
            approximate=self.options.batch_norm == "approximate",
            rank=self.machine.rank,
            processes=self.machine.processes,
            fewest_groups=self.anatomy.fewest_groups_for_the_engine(self.options.BS, self.machine.device),
            when_slow=self._warn_once,
        )
        self._has_warned = False
        # 0: none. Kept on the device, so that a step never waits.
        self._bad_step = torch.zeros((), dtype=torch.int64, device=self.machine.device)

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
        return self.options.LR * self.schedule(self.step)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.options.schedule_entry, self.options.horizon or self.budget, self.steps_per_epoch)

    def budget_in_steps(self) -> int:
        if self.options.steps is None:
            return round(self.options.epochs * self.steps_per_epoch)
        return self.options.steps

    def counts_for_loss(self, job: Job) -> Sequence[float]:
        return job.data.counts

    def augmented(self, batch: Batch, *key: int) -> Batch:
        """As --augment asks. The draws depend on the run's seed and on `key` alone."""
        if self.options.augment == "none":
            return batch
        return augmented(batch, self.options.augment, seeds.derived_seed(self.seed, seeds.AUGMENTATION, *key))

    def seed_dropout(self, *key: int) -> None:
        seeds.seed_device(self.machine.device, seeds.derived_seed(self.seed, seeds.DROPOUT, *key))

    def started(self, prototype: Rule, counts: Tensor, whole_set: Callable[[], Batch], setup: GradientSetup) -> Rule:
        """A fresh copy of a per-class rule, for the examples of which `whole_set()` makes one batch."""

        def whole_set_gradients() -> GradientMatrix:
            torch.clear_autocast_cache()  # the rule may have changed the weights
            with evaluating(self.model):
                return BatchGradients(self.model, whole_set(), setup).matrix()

        rule = deepcopy(prototype)
        rule.run = RuleRun(self.model, self.parameters, counts, lambda: self.step, whole_set_gradients)
        rule.start()
        return rule

    def direction_of(self, rule: Rule, gradients: BatchGradients) -> Gradient:
        with self.machine.autocast():
            direction = rule.direction(gradients)
        if not isinstance(direction, Tensor):
            return direction
        if direction.shape != (self.anatomy.parameters,):
            raise BadInput(
                f"{rule.name}'s direction has shape {tuple(direction.shape)}; return one value for each of the "
                f"{self.anatomy.parameters:,} trainable weights, or a dict by parameter."
            )
        return Gradient.from_flat(direction.to(self.machine.dtype), self.parameters)

    def check_room_for(self, rule: Rule, groups: int) -> None:
        needed = rule.gradient_copies * groups * self.anatomy.parameters * self.machine.dtype.itemsize
        self.machine.check_room(
            needed, f"{rule.name} holds every class's gradient", "use PCNSGD+O, fewer classes or a smaller network"
        )

    def refuse_to_split_coupled_examples(self) -> None:
        if self.anatomy.couples_examples and self.machine.processes > 1:
            raise BadInput(
                f"{self.network_name} mixes a batch's examples (BatchNorm?), so splitting the batch would "
                "change the result; use GroupNorm, or one process."
            )

    def next_batch_by_class(self) -> Batch | None:
        """For `grad/projection`, where the next step has one batch that is a sample of each class."""
        return None

    def class_loaders(self) -> list[DataLoader[Any]]:
        """Empty where the batches are not drawn class by class."""
        return []

    def measures_by_owner(self) -> bool:
        """Whether `own_measures` needs a prediction for every training example."""
        return bool(self.data.domains)

    def own_config(self) -> dict[str, Any]:
        """What this kind of run adds to `config.json`."""
        return domain_config(self.data) if self.data.domains else {}

    def own_measures(self, correct: dict[str, Tensor]) -> dict[str, Any]:
        """What it adds to a measurement. `correct` says, by split, which examples the network gets right."""
        measures: dict[str, Any] = domain_accuracies(self.data, correct)
        for algorithm in self.algorithms.values():
            measures |= {key if "/" in key else f"rule/{key}": value for key, value in algorithm.measures().items()}
        return measures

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
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state(),
            "algorithms": self.algorithm_states(),
        }

    def algorithm_states(self) -> dict[str, Any]:
        return {role: AlgorithmState(algorithm, self.parameters).saved() for role, algorithm in self.algorithms.items()}

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimiser.restore(state["optimiser"])
        for role, algorithm in self.algorithms.items():
            AlgorithmState(algorithm, self.parameters).restore(state["algorithms"].get(role, {}))
        self.step = state["step"]

    def _checked_loss(self, job: Job) -> Callable[[Tensor, Any], Tensor]:
        entry = self.options.loss_entry
        what = f"LOSSES[{entry.name!r}]"
        head = head_of_loss(self.model)
        counts = torch.tensor(self.counts_for_loss(job), dtype=self.machine.dtype).to(self.machine.device)
        targets = torch.arange(3, device=counts.device) % 2
        logits = counts.new_zeros(len(targets), len(counts), requires_grad=True)
        blame = blamed_on(what, "from (logits, targets, counts) to one value for each example")
        with blame, same_draws_afterwards(self.machine.device), torch.enable_grad():
            loss = make_loss(entry, counts, self.options.weights_entry, self._weights_apply, head)
            losses = entry.bound(parts_of(entry).function, head=head)(logits, targets, counts)
        if not isinstance(losses, Tensor) or losses.shape != targets.shape:
            raise BadInput(f"{what} must return one value for each example; use reduction='none'.")
        if not losses.requires_grad:
            raise BadInput(f"{what} has no gradient; do not detach the value that it returns.")
        return loss

    def _weights_apply(self) -> bool:
        if self.options.reweight_from is None:
            return True
        horizon = self.options.horizon or self.budget
        return self.step >= round(self.options.reweight_from * horizon, 9)

    def _warn_once(self, slowdown: Slowdown) -> None:
        if not self._has_warned:
            notice(slowdown.message(self.model, "--batch-norm approximate"), "warning")
        self._has_warned = True
