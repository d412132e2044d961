"""Chooses each run's step and each method's setting. Only the oracle looks at the test split."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pcngd.report import labels
from pcngd.report.leave_one_out import LEFT_OUT_ACCURACY
from pcngd.report.metrics import BYTES, MEAN_DOMAIN, SHOTS, WORST_DOMAIN, Config
from pcngd.report.runs import MISMATCHED, STOPPED_EARLY, AnyRun, LeftOut, Run, Trial
from pcngd.report.statistics import Array, Estimate, estimate, peak
from pcngd.store import dynamics
from pcngd.store.files import DIVERGED
from pcngd.store.measures import SELECTED_BY

# A result's name, and its curve. The bare name is the value at the last step, and CHOSEN + name at the chosen step.
CHOSEN = "chosen_"
SELECTION_SCORE = "chosen_selection_score"
SCORES = {
    **{f"valid_{name}": f"valid/{name}" for name in ("macro_recall", "worst_recall", "accuracy")},
    **{name: f"test/{name}" for name in ("macro_recall", "worst_recall", "rare_recall", "accuracy")},
    **{name: f"test/{name}" for name in ("macro_average_precision", "macro_roc_auc")},
    **{f"{name}_shot_recall": f"test/{name}_shot_recall" for name in SHOTS},
}
SHIFTED_SCORES = {
    "shifted_valid_macro_recall": "shifted/valid_macro_recall",
    "shifted_macro_recall": "shifted/test_macro_recall",
    "shifted_worst_recall": "shifted/test_worst_recall",
    "shifted_tau": "shifted/tau",
}
SPENT = {"examples": "examples", "seconds": "seconds"}
CLIENT_SCORES = {
    "rounds": "round",
    "bytes_up": "comm/bytes_up",
    "bytes_down": "comm/bytes_down",
    "simulated_seconds": "comm/seconds",
    "epsilon": "privacy/epsilon",
    "drift": "clients/drift",
    "worst_client_accuracy": "clients/worst_accuracy",
}
DOMAIN_SCORES = {"mean_domain_accuracy": MEAN_DOMAIN, "worst_domain_accuracy": WORST_DOMAIN}
# Results of a whole curve: the minority initial drop, and what had been spent by step τ.
SETBACKS = {"recall_drop": "test/recall", "loss_rise": "test/loss"}
COSTS_OF_TAU = {"tau_rounds": "round", "tau_bytes": BYTES, "tau_simulated_seconds": "comm/seconds"}


@dataclass(frozen=True)
class Selection:
    name: str
    key: str  # of the curve whose highest value wins
    score: str  # that curve in words
    chooses_step: bool  # or takes the last
    warning: str = ""  # goes with all that was chosen by it
    result: str = SELECTION_SCORE  # that highest value, among a setting's results

    @property
    def step(self) -> str:
        return "chosen" if self.chooses_step else "last"

    def place(self, run: Run) -> int:
        """Of the chosen step, among the run's measurements."""
        return peak(curve_of(run, self.key)) if self.chooses_step else len(run.metrics.steps) - 1


VALIDATION = Selection("validation", SELECTED_BY, "validation macro recall", True)
LEAVE_ONE_OUT = Selection("leave_one_out", LEFT_OUT_ACCURACY, "accuracy on a left-out training domain", True)
# As in DomainBed, the oracle gets one look at each run, and so cannot stop early.
ORACLE = Selection("oracle", MEAN_DOMAIN, "mean test accuracy (oracle)", False, "ORACLE: selected on the test domains")
NO_VALIDATION = Selection("none", SELECTED_BY, "", False)


def curve_of(run: Run, key: str) -> Array:
    """NaN where the run lacks the measure."""
    return run.metrics.curves[key] if key in run.metrics.curves else np.full(len(run.metrics.steps), math.nan)


@dataclass(frozen=True, eq=False)
class Setting:
    """The replicas of one setting, and what each of them achieved."""

    folder: Path
    tuned: dict[str, float]
    runs: list[Run]  # finished, with one budget and different seeds
    left_out: list[LeftOut]
    threshold: float  # of τ
    trials: Sequence[Trial] = ()
    selection: Selection = VALIDATION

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

    @property
    def stopped_early(self) -> int:
        return sum(run.state == STOPPED_EARLY for run in self.runs)

    @cached_property
    def steps(self) -> list[int]:
        """Those at which every replica that was still running was measured."""
        measured = [(set(run.metrics.steps), run.metrics.steps[-1]) for run in self.runs]
        any_replicas = set().union(*(own for own, _ in measured))
        return sorted(step for step in any_replicas if all(step in own or step > last for own, last in measured))

    def curves(self, key: str) -> Array:
        """A measure by replica, by step and, where it has them, by class or domain. NaN stands for null."""
        shape = next((run.metrics.curves[key].shape[1:] for run in self.runs if key in run.metrics.curves), None)
        if shape is None and self.runs:
            raise KeyError(key)
        curves = np.full((len(self.runs), len(self.steps), *(shape or ())), math.nan)
        for row, run in zip(curves, self.runs, strict=True):
            if key in run.metrics.curves:
                row[np.isin(self.steps, run.metrics.steps)] = curve_of(run, key)[np.isin(run.metrics.steps, self.steps)]
        return curves

    def values(self, key: str, chosen: bool = False) -> Array:
        """A measure by replica, at its last step or its chosen one."""
        return np.array([curve_of(run, key)[self.selection.place(run) if chosen else -1] for run in self.runs])

    def details(self, key: str) -> Array | None:
        """A matrix or a series by replica, at its chosen step; None where that is not known."""
        kept = [run.metrics.details.get(self.selection.place(run)) for run in self.runs]
        values = np.array([one[key] for one in kept if one])
        return values if all(kept) and not np.isnan(values).all() else None

    def by_client(self, measure: str) -> Array:
        """The final `accuracy`, `test_accuracy` or `recall` by replica, by client and, for recall, by class."""
        return np.array([run.metrics.by_client[measure] for run in self.runs])

    def by_domain(self, chosen: bool = False) -> Array:
        """Accuracy by replica and domain: the training domains' held-out examples, then the test domains."""
        return np.hstack([self.values(f"{split}/domain_accuracy", chosen) for split in ("valid", "test")])

    def by_seed(self, result: str) -> dict[int, float]:
        """Each replica's result. A τ that was never reached is infinite."""
        return {run.seed: results[result] for run, results in zip(self.runs, self.results, strict=True)}

    def estimate(self, result: str) -> Estimate:
        return estimate(self.by_seed(result))

    def median(self, result: str) -> float:
        """A replica that never reaches τ's threshold counts as slower than all that do."""
        return float(np.median(list(self.by_seed(result).values()))) if self.runs else math.nan

    @property
    def median_tau(self) -> float:
        return self.median("tau")

    @property
    def reached_tau(self) -> int:
        return sum(map(math.isfinite, self.by_seed("tau").values()))

    def taus(self, split: str) -> list[float]:
        return [self._tau(run, split) for run in self.runs]

    @cached_property
    def results(self) -> list[dict[str, float]]:
        """Each replica's, by name."""
        return [self._scores(run) | self._dynamics(run) for run in self.runs]

    def _scores(self, run: Run) -> dict[str, float]:
        chosen = shifted = self.selection.place(run)
        on_validation = curve_of(run, SHIFTED_SCORES["shifted_valid_macro_recall"])
        if self.selection is VALIDATION and not np.isnan(on_validation).all():
            shifted = peak(on_validation)  # a rival gets to choose its own step
        steps = run.metrics.steps
        scores: dict[str, float] = {"step": steps[-1], "chosen_step": steps[chosen]}
        scores["chosen_shifted_step"] = math.nan if math.isnan(on_validation[shifted]) else steps[shifted]
        keys = SCORES | SHIFTED_SCORES | SPENT | CLIENT_SCORES | DOMAIN_SCORES | {"selection_score": self.selection.key}
        for name, key in keys.items():
            curve = curve_of(run, key)
            scores[name] = float(curve[-1])
            scores[CHOSEN + name] = float(curve[shifted if name in SHIFTED_SCORES else chosen])
        return scores

    def _dynamics(self, run: Run) -> dict[str, float]:
        tau, rare = self._tau(run, "test"), dynamics.rarest(run.config["class_counts"])
        results = {"tau": tau}
        for name, key in COSTS_OF_TAU.items():
            spent = dict(zip(run.metrics.steps, curve_of(run, key).tolist(), strict=True))
            results[name] = math.nan if key not in run.metrics.curves else tau if math.isinf(tau) else spent[int(tau)]
        for name, key in SETBACKS.items():
            setback = dynamics.setback(*self._shared(run, curve_of(run, key)[:, rare]), key == "test/recall")
            results[name] = setback.depth if setback else math.nan
            results[f"{name}_steps"] = setback.steps if setback else math.nan
        return results

    def _tau(self, run: Run, split: str) -> float:
        tau = dynamics.tau(*self._shared(run, curve_of(run, f"{split}/macro_recall")), self.threshold)
        return math.inf if tau is None else tau

    def _shared(self, run: Run, curve: Array) -> tuple[list[int], list[float]]:
        """Its steps and values, where all replicas were measured and the value is known."""
        values = dict(zip(run.metrics.steps, curve.tolist(), strict=True))
        steps = [step for step in self.steps if not math.isnan(values.get(step, math.nan))]
        return steps, [values[step] for step in steps]


def gather(replicas: Sequence[AnyRun], tuned: dict[str, float], threshold: float, selection: Selection) -> Setting:
    """Keeps the replicas of the commonest budget (the longest, in a tie), and one for each seed."""
    finished = [run for run in replicas if isinstance(run, Run)]
    trials = [run for run in replicas if isinstance(run, Trial)]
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
    return Setting(replicas[0].folder.parent, tuned, list(kept.values()), left_out, threshold, trials, selection)


@dataclass(frozen=True, eq=False)
class Method:
    """An algorithm with its options, and every setting at which it was tried."""

    algorithm: str
    name: str  # with all its options
    label: str  # without those that every method of the problem has
    settings: list[Setting]
    config: Config  # of one of its runs
    selection: Selection
    options: tuple[str, ...] = ()  # in words

    @cached_property
    def candidates(self) -> list[Setting]:
        """The scored settings at which nothing diverged; failing any, those at which the smallest share did."""
        scored = [one for one in self.settings if one.runs]
        if self.selection is LEAVE_ONE_OUT:
            scored = [one for one in scored if one.estimate(SELECTION_SCORE).count]
        shares = {one: one.diverged / (one.diverged + len(one.runs)) for one in scored}
        least = min(shares.values(), default=0)
        return [one for one, share in shares.items() if share == least]

    @cached_property
    def shared_seeds(self) -> set[int]:
        return set.intersection(*(set(one.seeds) for one in self.candidates)) if self.candidates else set()

    def score(self, setting: Setting, result: str = SELECTION_SCORE) -> Estimate:
        """What it is chosen by: on the shared seeds, so that more replicas neither help nor hurt."""
        values = setting.by_seed(result)
        return estimate([values[seed] for seed in sorted(self.shared_seeds) if seed in values] or values)

    @cached_property
    def best(self) -> Setting:
        """A tie goes to the setting with more replicas, then to the lower LR."""
        if not self.candidates:
            raise LookupError(f"{self.name} has no finished run")
        return max(self.candidates, key=lambda one: (round(self.score(one).mean, 12), len(one.runs), -one.tuned["LR"]))

    def is_best(self, setting: Setting) -> bool:
        return bool(self.candidates) and setting is self.best

    @cached_property
    def ways(self) -> dict[Selection, "Method"]:
        """On domains: this method under each way to select."""
        return {
            way: replace(self, selection=way, settings=[replace(one, selection=way) for one in self.settings])
            for way in (VALIDATION, LEAVE_ONE_OUT, ORACLE)
        }
