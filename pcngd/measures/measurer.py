"""Takes one measurement: a row of `metrics.jsonl`. It changes nothing that training depends on."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.matrix import row_products
from pcngd.measures import dynamics
from pcngd.measures.class_gradients import ClassGradients
from pcngd.measures.predictions import measure_split
from pcngd.measures.timing import affordable_count, log_spaced
from pcngd.runs.files import Row
from pcngd.training.network import evaluating
from pcngd.training.trainer import Trainer


class Measurer:
    def __init__(self, trainer: Trainer[Any]) -> None:
        self.trainer, self.settings = trainer, trainer.settings
        self.gradients = ClassGradients(trainer)
        count = self._affordable_count() if self.settings.measurements is None else self.settings.measurements
        self._steps = sorted(
            {0, trainer.budget, *(() if self.settings.measure_every else log_spaced(count, trainer.budget))}
        )
        self._step_before = -1  # the last update
        self.initial = self.previous = self._weights()
        self.step_norm: float | None = None

    def is_due(self) -> bool:
        return self._is_due_between(self._step_before, self.trainer.step)

    @contextmanager
    def watching_step(self) -> Iterator[None]:
        """Notes the length of a step that a measurement follows."""
        self._step_before = self.trainer.step
        before = self._weights() if self._is_due_between(self.trainer.step, self.trainer.next_step()) else None
        yield
        self.step_norm = None if before is None else math.sqrt(_product(moved := self._weights() - before, moved))

    def measure(self, earlier: list[Row], seconds: float) -> Row:
        trainer = self.trainer
        row: dict[str, Any] = {
            "step": trainer.step,
            "epoch": trainer.step / trainer.steps_per_epoch,
            "seconds": seconds,
            "examples": trainer.examples_seen(),
            "lr": trainer.rate(),
        }
        right = {}
        with evaluating(trainer.model), trainer.machine.autocast():
            for name in trainer.splits:
                measures, right[name] = measure_split(trainer, name)
                row |= measures
            row |= self.gradients.measure()
        row |= self._weight_measures() | trainer.own_measures(right)
        row = {key: _as_json(value) for key, value in row.items()}
        return row | self._dynamics([*earlier, row])

    def remember_weights(self) -> None:
        self.previous = self._weights()

    def state(self) -> dict[str, Any]:
        weights = {"initial": self.initial, "previous": self.previous}
        return weights | {"step_norm": self.step_norm, "step_before": self._step_before}

    def restore(self, state: dict[str, Any]) -> None:
        self.initial, self.previous = (state[key].to(self.trainer.machine.device) for key in ("initial", "previous"))
        self.step_norm, self._step_before = state["step_norm"], state.get("step_before", self.trainer.step - 1)

    def _is_due_between(self, before: int, after: int) -> bool:
        """A round of clients takes several steps at once, and is measured if any of them is due."""
        every = self.settings.measure_every
        if every is not None and after // every > before // every:
            return True
        return bisect_right(self._steps, after) > bisect_right(self._steps, before)

    def _weights(self) -> Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.trainer.parameters])

    def _weight_measures(self) -> Row:
        now = self._weights()
        moved = now - self.initial
        return {
            "weights/step_norm": self.step_norm,
            "weights/distance": math.sqrt(_product(moved, moved)),
            "weights/overlap_initial": _cosine(now, self.initial),
            "weights/overlap_previous": _cosine(now, self.previous),
        }

    def _dynamics(self, rows: list[Row]) -> Row:
        steps, rare = [row["step"] for row in rows], dynamics.rarest(self.trainer.data.counts)
        found: Row = {}
        for split in self.trainer.splits:
            macro_recall = [row[f"{split}/macro_recall"] for row in rows]
            found[f"{split}/tau"] = dynamics.tau(steps, macro_recall, self.settings.tau_threshold)
            for measure, name in (("recall", "minority_recall_drop"), ("loss", "minority_loss_rise")):
                curve = [row[f"{split}/{measure}"][rare] for row in rows]
                setback = dynamics.setback(steps, curve, higher_is_better=measure == "recall")
                found[f"{split}/{name}"] = setback and setback.depth
                found[f"{split}/{name}_steps"] = setback and setback.steps
        return found

    def _affordable_count(self) -> int:
        trainer = self.trainer
        forward = trainer.anatomy.multiply_adds  # a backward pass costs two more
        examples = sum(map(len, trainer.splits.values())) + 3 * sum(self.gradients.sample_sizes)
        return affordable_count(3 * forward * trainer.examples_in_budget(), forward * examples)


def _product(first: Tensor, second: Tensor) -> float:
    return float(row_products(first[None], second[None]))


def _cosine(first: Tensor, second: Tensor) -> float | None:
    lengths = math.sqrt(_product(first, first) * _product(second, second))
    return _product(first, second) / lengths if lengths else None


def _as_json(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity."""
    if isinstance(value, Tensor):
        return value.tolist() if value.isfinite().all() else _as_json(value.tolist())
    if isinstance(value, list):
        return [_as_json(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
