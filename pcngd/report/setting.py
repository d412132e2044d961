"""The replicas of one setting, and what each of them achieved."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pcngd.report import labels
from pcngd.report.metrics import BYTES, MEAN_DOMAIN, WORST_DOMAIN
from pcngd.report.runs import DIVERGED, MISMATCHED, LeftOut, Run
from pcngd.report.statistics import Array, Estimate, estimate
from pcngd.store import dynamics

# A result's name, and the curve whose last value it is.
FINAL_VALUES = {
    "valid_macro_recall": "valid/macro_recall",
    "macro_recall": "test/macro_recall",
    "accuracy": "test/accuracy",
    "macro_average_precision": "test/macro_average_precision",
    "macro_roc_auc": "test/macro_roc_auc",
    "seconds": "seconds",
    "examples": "examples",
}
CLIENT_VALUES = {
    "rounds": "round",
    "bytes_up": "comm/bytes_up",
    "bytes_down": "comm/bytes_down",
    "simulated_seconds": "comm/seconds",
    "epsilon": "privacy/epsilon",
    "drift": "clients/drift",
    "worst_client_accuracy": "clients/worst_accuracy",
}
DOMAIN_VALUES = {"mean_domain_accuracy": MEAN_DOMAIN, "worst_domain_accuracy": WORST_DOMAIN}
# What had been spent by step τ, and the running total that says so.
COSTS_OF_TAU = {"tau_rounds": "round", "tau_bytes": BYTES, "tau_simulated_seconds": "comm/seconds"}


@dataclass(frozen=True, eq=False)
class Setting:
    folder: Path
    tuned: dict[str, float]
    runs: list[Run]  # finished, with one budget and different seeds
    left_out: list[LeftOut]
    threshold: float  # of τ

    @property
    def label(self) -> str:
        shown = {name: value for name, value in self.tuned.items() if value or name not in labels.COMMON_TUNED}
        return ", ".join(labels.in_words(shown))

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]

    @property
    def diverged(self) -> int:
        return sum(run.state == DIVERGED for run in self.left_out)

    @cached_property
    def steps(self) -> list[int]:
        """Those at which every replica was measured."""
        return sorted(set.intersection(*(set(run.metrics.steps) for run in self.runs))) if self.runs else []

    def curves(self, key: str) -> Array:
        """A measure by replica, by step and, where it has them, by class or domain. NaN stands for null."""
        return np.array([run.metrics.curves[key][np.searchsorted(run.metrics.steps, self.steps)] for run in self.runs])

    def by_client(self, measure: str) -> Array:
        """The final `accuracy`, `test_accuracy` or `recall` by replica, by client and, for recall, by class."""
        return np.array([run.metrics.by_client[measure] for run in self.runs])

    def by_domain(self) -> Array:
        """Final accuracy by replica and domain: the training domains' held-out examples, then the test domains."""
        return np.hstack([self.curves(f"{split}/domain_accuracy")[:, -1] for split in ("valid", "test")])

    def by_seed(self, result: str) -> dict[int, float]:
        """Each replica's result. A τ that was never reached is infinite."""
        return dict(zip(self.seeds, self._results[result], strict=True)) if self.runs else {}

    def estimate(self, result: str) -> Estimate:
        return estimate(self.by_seed(result))

    def median(self, result: str) -> float:
        """Of τ or one of its costs. A replica that never reaches the threshold counts as slower than all that do."""
        return float(np.median(self._results[result])) if self.runs else math.nan

    @property
    def median_tau(self) -> float:
        return self.median("tau")

    def taus(self, split: str) -> list[float]:
        curves = _with_none(self.curves(f"{split}/macro_recall"))
        found = [dynamics.tau(self.steps, curve, self.threshold) for curve in curves]
        return [math.inf if tau is None else tau for tau in found]

    @property
    def reached_tau(self) -> int:
        return sum(map(math.isfinite, self.by_seed("tau").values()))

    @cached_property
    def _results(self) -> dict[str, list[float]]:
        rare, recall = dynamics.rarest(self.runs[0].config["class_counts"]), self.curves("test/recall")
        measured, unknown = self.runs[0].metrics.curves, [math.nan] * len(self.runs)
        results = {
            name: [float(run.metrics.curves[key][-1]) for run in self.runs] if key in measured else unknown
            for name, key in (FINAL_VALUES | CLIENT_VALUES | DOMAIN_VALUES).items()
        }
        results["worst_recall"] = np.fmin.reduce(recall[:, -1], axis=1).tolist()
        results["rare_recall"] = recall[:, -1, rare].tolist()
        results["tau"] = self.taus("test")
        for name, key in COSTS_OF_TAU.items():
            results[name] = self._at(results["tau"], key) if key in measured else unknown
        for name, curves in (("recall_drop", recall), ("loss_rise", self.curves("test/loss"))):
            found = [dynamics.setback(self.steps, curve, curves is recall) for curve in _with_none(curves[:, :, rare])]
            results[name] = [setback.depth if setback else math.nan for setback in found]
            results[f"{name}_steps"] = [setback.steps if setback else math.nan for setback in found]
        return results

    def _at(self, steps: Sequence[float], key: str) -> list[float]:
        """Each replica's value at a step of its own; infinite at an infinite step."""
        by_step = (dict(zip(self.steps, curve, strict=True)) for curve in self.curves(key).tolist())
        return [values[int(step)] if math.isfinite(step) else step for values, step in zip(by_step, steps, strict=True)]


def gather(replicas: Sequence[Run | LeftOut], tuned: dict[str, float], threshold: float) -> Setting:
    """Keeps the replicas of the commonest budget (the longest, in a tie), and one for each seed."""
    finished = [run for run in replicas if isinstance(run, Run)]
    left_out = [run for run in replicas if isinstance(run, LeftOut)]
    budgets = Counter(run.budget for run in finished)
    budget = max(budgets, key=lambda steps: (budgets[steps], steps), default=0)
    kept: dict[int, Run] = {}
    for run in finished:
        if run.budget != budget:
            cause = f"it ran for {run.budget:,} steps, and the replicas that are averaged for {budget:,}"
        elif run.seed in kept:
            cause = f"it has the seed of {kept[run.seed].folder.name}, so it is no independent replica"
        else:
            kept[run.seed] = run
            continue
        left_out.append(LeftOut(run.folder, MISMATCHED, cause, run.config))
    return Setting(replicas[0].folder.parent, tuned, list(kept.values()), left_out, threshold)


def _with_none(curves: Array) -> list[list[float | None]]:
    return [[None if math.isnan(value) else value for value in curve] for curve in curves.tolist()]
