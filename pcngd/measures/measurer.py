"""Takes one measurement: a row of `metrics.jsonl`. It changes nothing that training depends on."""

import math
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
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.settings = trainer, trainer.settings
        self.gradients = ClassGradients(trainer)
        count = self._affordable_count() if self.settings.measurements is None else self.settings.measurements
        self._steps = {0, trainer.budget} | (
            set() if self.settings.measure_every else log_spaced(count, trainer.budget)
        )
        self.initial = self.previous = self._weights()
        self.step_norm: float | None = None

    def is_due(self, step: int) -> bool:
        return step in self._steps or (
            self.settings.measure_every is not None and step % self.settings.measure_every == 0
        )

    @contextmanager
    def watching_step(self) -> Iterator[None]:
        """Notes the length of a step that a measurement follows."""
        before = self._weights() if self.is_due(self.trainer.step + 1) else None
        yield
        self.step_norm = None if before is None else math.sqrt(_product(moved := self._weights() - before, moved))

    def measure(self, earlier: list[Row], seconds: float) -> Row:
        trainer = self.trainer
        row: dict[str, Any] = {
            "step": trainer.step,
            "epoch": trainer.step / trainer.batches.steps,
            "seconds": seconds,
            "examples": trainer.examples_seen(),
            "lr": trainer.rate(),
        }
        with evaluating(trainer.model), trainer.machine.autocast():
            for name in trainer.splits:
                row |= measure_split(trainer, name)
            row |= self.gradients.measure()
        row |= self._weight_measures()
        if trainer.whole_set.uses:
            row["rule/projection"] = trainer.whole_set.latest
            row["rule/floor_rate"] = trainer.whole_set.floored / trainer.whole_set.uses
        row = {key: _as_json(value) for key, value in row.items()}
        return row | self._dynamics([*earlier, row])

    def remember_weights(self) -> None:
        self.previous = self._weights()

    def state(self) -> dict[str, Any]:
        return {"initial": self.initial, "previous": self.previous, "step_norm": self.step_norm}

    def restore(self, state: dict[str, Any]) -> None:
        self.initial, self.previous = (state[key].to(self.trainer.machine.device) for key in ("initial", "previous"))
        self.step_norm = state["step_norm"]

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
        return affordable_count(3 * forward * trainer.batches.examples_seen(trainer.budget), forward * examples)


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
