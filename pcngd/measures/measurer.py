"""Takes one measurement: a row of `metrics.jsonl`. It changes nothing that training depends on."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.config.options import spelling
from pcngd.config.run import MeasuringOptions
from pcngd.errors import BadInput, blamed_on, notice
from pcngd.gradients.microbatches import share_of
from pcngd.gradients.weighting import same_draws_afterwards
from pcngd.measures.class_gradients import ClassGradients, even_sample, sample_rows
from pcngd.measures.predictions import Predictions, feature_measures, predict
from pcngd.measures.thresholds import precision_curve, shifted_scores
from pcngd.measures.weights import WeightMeasures, length
from pcngd.networks.anatomy import evaluating
from pcngd.scores import BUILT_IN_SCORES, Score
from pcngd.store import dynamics
from pcngd.store.measures import Row
from pcngd.training.trainer import Trainer

# Left to itself, measuring takes about this share of the training's work,
SHARE_OF_TRAINING = 0.08
# or this many multiply-adds (about a second of a CPU), whichever is more.
ALWAYS_AFFORDABLE = 1.5e10
FEWEST, MOST = 6, 30
KEPT = ("gradient_sample", "train_sample", "logit_shift", "tau_threshold")


class Measurer:
    def __init__(
        self,
        trainer: Trainer[Any],
        options: MeasuringOptions,
        scores: Mapping[str, Callable[[Tensor, Tensor], Any]],
        users_measures: Mapping[str, Callable[[Any], Any]],
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        """`stored` is the config of a run that goes on."""
        _check_names(scores)
        self.trainer = trainer
        self.scores = dict(scores)
        self.users_measures = dict(users_measures)
        self.options = _as_stored(options, stored) if stored else options
        sample_sizes = stored.get("gradient_examples") if stored else None
        self.gradients = ClassGradients(trainer, self.options.gradient_sample, sample_sizes)
        self.weights = WeightMeasures(trainer.parameters)
        self.train_rows = self._train_sample()
        self._steps = self._measured_steps()
        self._step_before = -1  # the last update
        self.step_norm: float | None = None
        self.validation: Predictions | None = None  # of the last measurement

    def is_due(self) -> bool:
        return self._is_due_between(self._step_before, self.trainer.step)

    @contextmanager
    def watching_step(self) -> Iterator[None]:
        """Notes the length of a step that a measurement follows."""
        self._step_before = self.trainer.step
        self.step_norm = None
        if not self._is_due_between(self.trainer.step, self.trainer.next_step()):
            yield
            return
        before = self.weights.flat()
        yield
        self.step_norm = length(self.weights.flat() - before)

    def measure(self, earlier: list[Row], seconds: float) -> Row:
        trainer = self.trainer
        counts = trainer.data.counts
        row: dict[str, Any] = {
            "step": trainer.step,
            "epoch": trainer.step / trainer.steps_per_epoch,
            "seconds": seconds,
            "examples": trainer.examples_seen(),
            "lr": trainer.rate(),
        }
        with evaluating(trainer.model), trainer.machine.autocast():
            splits = {name: self._predict(name) for name in trainer.splits}
            gradient_measures = self.gradients.measure()
        self.validation = splits["valid"]
        for name, predictions in splits.items():
            row |= self._scores(name, predictions)
        row |= precision_curve(splits["test"].outcomes, dynamics.rarest(counts))
        row |= feature_measures(splits["train"])
        row |= shifted_scores(splits["valid"].outcomes, splits["test"].outcomes, counts, self.options.logit_shift)
        row |= gradient_measures
        row |= {"weights/step_norm": self.step_norm} | self.weights.measure()
        row |= trainer.own_measures({name: split.predicted == split.targets for name, split in splits.items()})
        row = {key: _as_json(value, key) for key, value in row.items()}
        row |= self._dynamics([*earlier, row])
        return row | self._users_measures(row)

    def state(self) -> dict[str, Any]:
        return self.weights.state() | {"step_norm": self.step_norm, "step_before": self._step_before}

    def restore(self, state: dict[str, Any]) -> None:
        self.weights.restore(state)
        self.step_norm = state["step_norm"]
        self._step_before = state.get("step_before", self.trainer.step - 1)

    def _measured_steps(self) -> list[int]:
        budget = self.trainer.budget
        steps = {budget, *map(round, np.linspace(0, budget, self.options.even_measurements + 1))}
        if not self.options.measure_every:
            count = self.options.measurements
            steps |= log_spaced(self._affordable_count() if count is None else count, budget)
        return sorted(steps)

    def _is_due_between(self, before: int, after: int) -> bool:
        """A round of clients takes several steps at once, and is measured if any of them is due."""
        every = self.options.measure_every
        if every is not None and after // every > before // every:
            return True
        return bisect_right(self._steps, after) > bisect_right(self._steps, before)

    def _predict(self, name: str) -> Predictions:
        trainer = self.trainer
        max_rows = trainer.gradient_setup.max_rows or 1
        needs_logits = not all(isinstance(score, Score) for score in self.scores.values())
        if name != "train" or self.train_rows is None:
            return predict(trainer, name, trainer.splits[name].pieces(trainer.machine, max_rows), None, needs_logits)
        share = share_of(len(self.train_rows), trainer.machine.rank, trainer.machine.processes)
        pieces = self.train_rows[share.start : share.stop].split(max_rows) if share else []
        return predict(trainer, name, pieces, self.train_rows, needs_logits)

    def _scores(self, split: str, predictions: Predictions) -> dict[str, Any]:
        found = {}
        for name, score in self.scores.items():
            if isinstance(score, Score):
                if split != "train" or not score.ranks:
                    found[f"{split}/{name}"] = score.of(predictions.outcomes)
            elif predictions.logits is None or not len(predictions.targets):
                found[f"{split}/{name}"] = None
            else:
                arguments = {"logits": predictions.logits.clone(), "targets": predictions.targets.clone()}
                found[f"{split}/{name}"] = self._call_users(f"SCORES[{name!r}]", score, arguments)
                if found[f"{split}/{name}"] is None:
                    raise BadInput(f"SCORES[{name!r}] returns nothing; return a number, or NaN where it has none.")
        return found

    def _call_users(self, definition: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """A failure before any training gets one message, and a later one its traceback."""
        form = f"from ({', '.join(arguments)}) to a number or a list"
        blame = nullcontext() if self.trainer.step else blamed_on(definition, form)
        with blame, torch.no_grad(), same_draws_afterwards(self.trainer.machine.device):
            return function(*arguments.values())

    def _train_sample(self) -> Tensor | None:
        counts = np.array(self.trainer.data.counts)
        wanted = self.options.train_sample
        if wanted is None or wanted >= counts.sum():
            return None
        if self.trainer.measures_by_owner():
            notice("--train-sample changes nothing here: clients and domains are measured on all their examples.")
            return None
        rows = np.concatenate(sample_rows(counts, even_sample(counts, wanted).tolist()))
        return torch.from_numpy(rows).to(self.trainer.machine.device)

    def _users_measures(self, row: Row) -> Row:
        found = {}
        for name, measure in self.users_measures.items():
            if name in row:
                raise BadInput(f"MEASURES[{name!r}] has the name of a built-in measure; give it another.")
            with evaluating(self.trainer.model):
                value = self._call_users(f"MEASURES[{name!r}]", measure, {"network": self.trainer.model})
            found[name] = _as_json(value, name)
        return found

    def _dynamics(self, rows: list[Row]) -> Row:
        steps = [row["step"] for row in rows]
        initial_rows = dynamics.initial_part(rows)
        rare_class = dynamics.rarest(self.trainer.data.counts)
        found: Row = {}
        for split in self.trainer.splits:
            macro_recall = [row[f"{split}/macro_recall"] for row in rows]
            found[f"{split}/tau"] = dynamics.tau(steps, macro_recall, self.options.tau_threshold)
            for measure, name in (("recall", "minority_recall_drop"), ("loss", "minority_loss_rise")):
                curve = [row[f"{split}/{measure}"][rare_class] for row in initial_rows]
                setback = dynamics.setback(steps[: len(curve)], curve, higher_is_better=measure == "recall")
                found[f"{split}/{name}"] = setback and setback.depth
                found[f"{split}/{name}_steps"] = setback and setback.steps
        return found

    def _affordable_count(self) -> int:
        trainer = self.trainer
        if trainer.is_private:
            return MOST  # the best step is chosen among these, so they must not tell the data's size
        forward = trainer.anatomy.multiply_adds  # a backward pass costs two more
        examples = sum(map(len, trainer.splits.values())) + 3 * sum(self.gradients.sample_sizes)
        allowed = max(SHARE_OF_TRAINING * 3 * forward * trainer.examples_in_budget(), ALWAYS_AFFORDABLE)
        return int(np.clip(allowed / (forward * examples) - 2, FEWEST, MOST))


def _check_names(scores: Mapping[str, Any]) -> None:
    """Steps and settings are chosen by the built-in scores, and the report relies on their meaning."""
    for name, score in BUILT_IN_SCORES.items():
        if scores.get(name) is not score:
            raise BadInput(f"SCORES[{name!r}] is a built-in measure; leave it there, and give yours another name.")
    for name in scores:
        if name in ("tau", "precision_at_recall", "domain_accuracy") or name.startswith("minority_"):
            raise BadInput(f"SCORES[{name!r}] has the name of a built-in measure; give it another.")


def log_spaced(count: int, budget: int) -> set[int]:
    """`count` different steps between 0 and `budget`, or all of them if there are no more."""
    steps: list[int] = []
    for index, ideal in enumerate(np.geomspace(1, max(1, budget), count + 1)[:-1]):
        steps.append(min(max(round(ideal), steps[-1] + 1 if steps else 1), budget - count + index))
    return {step for step in steps if step > 0}


def _as_stored(options: MeasuringOptions, stored: Mapping[str, Any]) -> MeasuringOptions:
    """One curve must not mix two samples, or two thresholds."""
    kept = {name: stored.get(name, options.declared()[name].default) for name in KEPT}
    for name, value in kept.items():
        if getattr(options, name) not in (value, options.declared()[name].default):
            begun = "the default" if value is None else value
            notice(f"this run keeps the {spelling(name)} that it began with ({begun}); another FolderName starts anew.")
    return options.replaced(**kept)


def _as_json(value: Any, key: str) -> Any:
    """Strict JSON has no NaN and no infinity."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy() if value.dtype != torch.bfloat16 else value.tolist()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and np.isfinite(value).all():
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return _as_json(value.tolist(), key)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_as_json(entry, key) for entry in value]
    if value is not None and not isinstance(value, int | float):
        raise BadInput(f"the measure {key!r} is a {type(value).__name__}; return a number, or a list of numbers.")
    return value if value is None or math.isfinite(value) else None
