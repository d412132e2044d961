"""Views of a problem's frame of runs, for the tables and the figures: its methods, and their settings."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from pcngd.errors import choose
from pcngd.report import labels
from pcngd.report.metrics import CLIENTS, TEST_DOMAINS, TRAIN_DOMAINS, Config
from pcngd.report.results import SELECTION_SCORE, VALIDATION, Selection, custom_scores
from pcngd.report.runs import TRIAL, StoredRun
from pcngd.report.selection import rates_near_best, selected
from pcngd.report.statistics import Array, Estimate, estimate, paired
from pcngd.store.dynamics import rarest

# The results by which methods are compared, and their names in words. The first leads.
COMPARED = {"macro_recall": "macro recall", "worst_recall": "worst-class recall", "accuracy": "accuracy"}
COMPARED_ON_DOMAINS = {
    "mean_domain_accuracy": "mean domain accuracy",
    "worst_domain_accuracy": "worst domain accuracy",
    "macro_recall": "macro recall",
}


class Setting:
    """The runs that have all their tuned values in common."""

    def __init__(self, rows: pd.DataFrame, selection: Selection) -> None:
        first = rows.iloc[0]
        self.selection = selection
        self.number: int = first["setting"]
        self.folder: Path = first["run"].folder.parent
        self.tuned: dict[str, float] = first["tuned"]
        self.competes: bool = first["competes"]
        self.is_best: bool = first["best"]
        self.is_best_shifted: bool = first["best_shifted"]
        self.has_fewer_replicas: bool = first["fewer_replicas"]
        self.diverged = int(first["diverged"])
        self.rows = rows
        self.results = rows[rows["counts"]]  # a row for each replica
        self.runs: list[StoredRun] = self.results["run"].tolist()
        self.trials: list[StoredRun] = [run for run in rows["run"] if run.state == TRIAL]
        self.left_out: list[StoredRun] = [run for run in rows["run"] if run.cause]

    @property
    def label(self) -> str:
        shown = {name: value for name, value in self.tuned.items() if value or name not in labels.COMMON_TUNED}
        return ", ".join(labels.in_words(shown))

    @property
    def seeds(self) -> set[int]:
        return set(self.results["seed"])

    def by_seed(self, result: str) -> dict[int, float]:
        """Each replica's result. A τ that was never reached is infinite."""
        return dict(zip(self.results["seed"], self.results[result], strict=True))

    def estimate(self, result: str) -> Estimate:
        return estimate(self.results[result])

    def median(self, result: str) -> float:
        """A replica that never reaches τ's threshold counts as slower than all that do."""
        return float(self.results[result].median())

    @property
    def reached_tau(self) -> int:
        return int(np.isfinite(self.results["tau"]).sum())

    @property
    def trial_score(self) -> float:
        """The highest validation macro recall of the first trial at this setting."""
        return next(iter(self.rows["valid_peak"][self.rows["state"] == TRIAL]), math.nan)

    @cached_property
    def steps(self) -> list[int]:
        """Those at which every replica that was still running was measured."""
        measured = [run.metrics.steps for run in self.runs]
        any_replicas = sorted(set().union(*measured))
        return [step for step in any_replicas if all(step > steps[-1] or step in steps for steps in measured)]

    def curves(self, key: str) -> Array:
        """A measure by replica, by step and, where it has them, by class or domain."""
        shape = next((run.metrics.curves[key].shape[1:] for run in self.runs if key in run.metrics.curves), ())
        curves = np.full((len(self.runs), len(self.steps), *shape), math.nan)
        for curve, run in zip(curves, self.runs, strict=True):
            if key in run.metrics.curves:
                is_shared = np.isin(run.metrics.steps, self.steps)
                curve[np.isin(self.steps, run.metrics.steps)] = run.metrics.curves[key][is_shared]
        return curves

    def values(self, key: str, chosen: bool = False) -> Array:
        """A measure by replica, at its last step or its chosen one."""
        return np.array([run.metrics.curve(key)[self.selection.place(run) if chosen else -1] for run in self.runs])

    def details(self, key: str) -> Array | None:
        """A matrix or a series by replica, at its chosen step; None where that is not known."""
        kept = [run.metrics.details.get(self.selection.place(run)) for run in self.runs]
        values = np.array([details[key] for details in kept if details])
        return values if all(kept) and not np.isnan(values).all() else None

    def by_client(self, measure: str) -> Array:
        """The final `accuracy`, `test_accuracy` or `recall` by replica, by client and, for recall, by class."""
        return np.array([run.metrics.details[len(run.metrics.steps) - 1][f"clients/{measure}"] for run in self.runs])

    def by_domain(self, chosen: bool = False) -> Array:
        """Accuracy by replica and domain: the training domains' held-out examples, then the test domains."""
        return np.hstack([self.values(f"{split}/domain_accuracy", chosen) for split in ("valid", "test")])


class ComparedMethod:
    """An algorithm with its options, and every setting at which it was tried."""

    def __init__(self, rows: pd.DataFrame, selection: Selection) -> None:
        first = rows.iloc[0]
        self.rows = rows
        self.selection = selection
        self.algorithm: str = first["algorithm"]
        self.options: tuple[str, ...] = first["options"]  # in words
        self.name: str = first["method"]  # with all its options
        self.label: str = first["label"]  # without those that every method of the problem has
        self.config: Config = first["run"].config  # of one of its runs
        self.settings = [Setting(replicas, selection) for _, replicas in rows.groupby("setting")]
        self.candidates = [setting for setting in self.settings if setting.competes]

    @property
    def best(self) -> Setting:
        """Only a method with candidates has one."""
        return next(setting for setting in self.candidates if setting.is_best)

    @property
    def best_shifted(self) -> Setting:
        """The best for the scores after logit adjustment."""
        return next(setting for setting in self.candidates if setting.is_best_shifted)

    def best_for(self, result: str) -> Setting:
        return self.best_shifted if result.removeprefix("chosen_").startswith("shifted_") else self.best

    @cached_property
    def rates_near_best(self) -> tuple[float, float]:
        if self.selection.key != VALIDATION.key:
            return math.nan, math.nan
        return rates_near_best(self.rows)


@dataclass(frozen=True)
class Pair:
    first: ComparedMethod
    second: ComparedMethod

    def difference(self, result: str) -> Estimate:
        """Between their best settings, seed by seed."""
        return paired(self.first.best_for(result).by_seed(result), self.second.best_for(result).by_seed(result))


@dataclass(eq=False)
class Problem:
    """Runs on the same data with the same network: only these are compared."""

    name: str
    config: Config  # of one of its runs
    runs: pd.DataFrame  # a row for each, with its results
    threshold: float  # of τ
    selection: Selection
    slug: str = ""  # its name as a folder
    named_reference: ComparedMethod | None = None  # by --reference
    missing_auxiliaries: dict[object, str] = field(default_factory=dict)  # their commands

    def __post_init__(self) -> None:
        self.all_methods = [ComparedMethod(rows, self.selection) for _, rows in self.runs.groupby("method", sort=False)]
        self.methods = [method for method in self.all_methods if method.candidates]
        self.failed = [method for method in self.all_methods if not method.candidates]
        self.settings = [(method, setting) for method in self.all_methods for setting in method.settings]
        self.classes: list[str] = self.config["classes"]
        self.counts: list[int] = self.config["class_counts"]
        self.rarest = rarest(self.counts)
        # These three lists of names are empty where the runs have no clients or no domains.
        self.clients: list[str] = self.config.get(CLIENTS, [])
        self.train_domains: list[str] = self.config.get(TRAIN_DOMAINS, [])
        self.test_domains: list[str] = self.config.get(TEST_DOMAINS, [])
        self.compared = COMPARED_ON_DOMAINS if self.test_domains else COMPARED

    def under(self, selection: Selection) -> "Problem":
        """The same runs, selected in another way."""
        return replace(self, runs=selected(self.runs, selection, self.threshold), selection=selection)

    @property
    def holdings(self) -> Array:
        """The training examples of each client and class."""
        return np.asarray(self.config["client_class_counts"])

    @property
    def copies(self) -> dict[str, list[int]]:
        """By split and class: the held-out examples that equal a training example. Older runs did not count them."""
        configs = (run.config for run in self.runs["run"] if not run.stands_in)
        return next((config["copies"] for config in configs if config.get("copies")), {})

    @property
    def shared_options(self) -> tuple[str, ...]:
        return labels.shared_options([method.options for method in self.all_methods])

    @property
    def shown(self) -> dict[str, str]:
        """Of a single test domain, the worst would repeat the mean."""
        return {key: name for key, name in self.compared.items() if len(self.test_domains) != 1 or "worst" not in key}

    @cached_property
    def custom_scores(self) -> list[str]:
        """The names of the results that come from the user's own scores."""
        return list(dict.fromkeys(name for run in self.runs["run"] for name in custom_scores(run)))

    @cached_property
    def ranking(self) -> list[ComparedMethod]:
        """By the selection's score, if there is one. A method that has only survivors to show comes last."""

        def order(method: ComparedMethod) -> tuple[bool, float]:
            return method.best.diverged > 0, -np.nan_to_num(method.best.estimate(SELECTION_SCORE).mean)

        return sorted(self.methods, key=order)

    @property
    def reference(self) -> ComparedMethod:
        """Unless the user names one, the first in the ranking that has as many replicas as any."""
        by_default = min(self.ranking, key=lambda method: (method.best.diverged > 0, method.best.has_fewer_replicas))
        return self.named_reference or by_default

    @property
    def pairs(self) -> list[Pair]:
        """Every pair, with the higher in the ranking first."""
        return [Pair(*methods) for methods in combinations(self.ranking, 2)]

    @property
    def reference_pairs(self) -> list[Pair]:
        """The leader is taken minus each rival, and any other reference is taken from each."""
        reference = self.reference
        others = [method for method in self.ranking if method is not reference]
        if reference is self.ranking[0]:
            return [Pair(reference, other) for other in others]
        return [Pair(other, reference) for other in others]

    @property
    def methods_by_name(self) -> dict[str, ComparedMethod]:
        """By label too."""
        return {method.label: method for method in self.methods} | {method.name: method for method in self.methods}

    def method(self, name: str) -> ComparedMethod:
        return self.methods_by_name[choose(name, self.methods_by_name, "method")]
