"""The numbers of one run: each score at its last step and at its chosen step, τ, and the minority initial drop."""

import math
from dataclasses import dataclass

import numpy as np

from pcngd.report.metrics import BYTES, EPSILON, MEAN_DOMAIN, SHOTS, WORST_DOMAIN, Metrics
from pcngd.report.runs import StoredRun
from pcngd.report.statistics import Array, peak
from pcngd.scores import TITLES
from pcngd.store import dynamics
from pcngd.store.measures import SELECTED_BY

# From a result's name to its curve. The bare name is the value at the last step, and CHOSEN + name at the chosen one.
CHOSEN = "chosen_"
SCORES = {
    **{f"valid_{name}": f"valid/{name}" for name in [*TITLES, "worst_recall"]},
    **{name: f"test/{name}" for name in [*TITLES, "worst_recall", "rare_recall"]},
    **{f"{name}_shot_recall": f"test/{name}_shot_recall" for name in SHOTS},
    "examples": "examples",
    "seconds": "seconds",
}
SHIFTED_SCORES = {  # after logit adjustment
    "shifted_valid_macro_recall": "shifted/valid_macro_recall",
    "shifted_macro_recall": "shifted/test_macro_recall",
    "shifted_worst_recall": "shifted/test_worst_recall",
    "shifted_tau": "shifted/tau",
}
CLIENT_SCORES = {
    "rounds": "round",
    "bytes_up": "comm/bytes_up",
    "bytes_down": "comm/bytes_down",
    "simulated_seconds": "comm/seconds",
    "epsilon": EPSILON,
    "drift": "clients/drift",
    "worst_client_accuracy": "clients/worst_accuracy",
}
DOMAIN_SCORES = {"mean_domain_accuracy": MEAN_DOMAIN, "worst_domain_accuracy": WORST_DOMAIN}
# Results of a whole curve.
SETBACKS = {"recall_drop": "test/rare_recall", "loss_rise": "train/rare_loss"}
DROPS = ["recall_drop", "recall_drop_steps", "loss_rise", "loss_rise_steps"]
COSTS_OF_TAU = {"tau_rounds": "round", "tau_bytes": BYTES, "tau_simulated_seconds": "comm/seconds"}
# What settings are chosen by.
SELECTION_SCORE = "chosen_selection_score"
SHIFTED_SELECTION_SCORE = "chosen_shifted_valid_macro_recall"

LEFT_OUT_ACCURACY = "leave_one_out/accuracy"
LONGEST_LISTED_SCORE = 20  # a user's score that is a list has a result for each entry, up to this many
# A user's score with one of these names has `score_` in front of it.
TAKEN_NAMES = {*SCORES, *SHIFTED_SCORES, *CLIENT_SCORES, *DOMAIN_SCORES, *DROPS, *COSTS_OF_TAU, "step", "steps", "tau"}
TAKEN_NAMES |= {"run", "problem", "method", "options", "label", "setting", "tuned", "seed", "state", "best", "LR"}
TAKEN_NAMES |= {"algorithm", "family", "counts", "replicas", "diverged", "competes", "selection_score", "peak"}


@dataclass(frozen=True)
class Selection:
    """A way to choose each run's step and each method's setting. Only the oracle looks at the test split."""

    name: str
    key: str  # of the curve whose highest value wins
    score: str  # that curve in words
    chooses_step: bool  # or takes the last
    warning: str = ""  # goes with all that was chosen by it

    @property
    def step(self) -> str:
        return "chosen" if self.chooses_step else "last"

    def place(self, run: StoredRun) -> int:
        """Of the chosen step, among the run's measurements."""
        if self.chooses_step:
            return peak(run.metrics.curve(self.key))
        return len(run.metrics.steps) - 1


VALIDATION = Selection("validation", SELECTED_BY, "validation macro recall", True)
LEAVE_ONE_OUT = Selection("leave_one_out", LEFT_OUT_ACCURACY, "accuracy on a left-out training domain", True)
# As in DomainBed, the oracle gets one look at each run, and so cannot stop early.
ORACLE = Selection("oracle", MEAN_DOMAIN, "mean test accuracy (oracle)", False, "ORACLE: selected on the test domains")
NO_VALIDATION = Selection("none", SELECTED_BY, "", False)


def results_of(run: StoredRun, selection: Selection, threshold: float) -> dict[str, float]:
    """NaN stands for a measure that the run lacks, and infinity for a threshold that it never reached."""
    metrics = run.metrics
    chosen = selection.place(run)
    keys = SCORES | CLIENT_SCORES | DOMAIN_SCORES | {"selection_score": selection.key}
    curves = {name: metrics.curve(key) for name, key in keys.items()}
    curves["step"] = np.array(metrics.steps)
    results = _at_last_and_chosen_step(curves | custom_scores(run), chosen)
    results["valid_peak"] = np.fmax.reduce(metrics.curve(SELECTED_BY))
    results |= _after_logit_adjustment(run, selection)
    results |= _initial_drop(metrics, chosen)
    return results | _taus(metrics, threshold)


def custom_scores(run: StoredRun) -> dict[str, Array]:
    """The curves of the user's scores, by the names of their results: `mcc`, `valid_mcc`, or `f2[0]` for a list."""
    curves = {}
    for score in run.config.get("own_scores", ()):
        name = f"score_{score}" if score in TAKEN_NAMES else score
        for split, prefix in (("valid", "valid_"), ("test", "")):
            curve = run.metrics.curve(f"{split}/{score}")
            if curve.ndim == 1:
                curves[prefix + name] = curve
            elif curve.shape[1] <= LONGEST_LISTED_SCORE:
                curves |= {f"{prefix}{name}[{number}]": entry for number, entry in enumerate(curve.T)}
    return {name: curve for name, curve in curves.items() if not np.isnan(curve).all()}


def _at_last_and_chosen_step(curves: dict[str, Array], chosen: int) -> dict[str, float]:
    at_last = {name: curve[-1] for name, curve in curves.items()}
    return at_last | {CHOSEN + name: curve[chosen] for name, curve in curves.items()}


def _after_logit_adjustment(run: StoredRun, selection: Selection) -> dict[str, float]:
    """As a rival, it gets to choose its own step."""
    curves = {name: run.metrics.curve(key) for name, key in SHIFTED_SCORES.items()}
    on_validation = curves["shifted_valid_macro_recall"]
    curves["shifted_step"] = np.where(np.isnan(on_validation), np.nan, run.metrics.steps)
    chosen = peak(on_validation) if selection is VALIDATION else selection.place(run)
    return _at_last_and_chosen_step(curves, chosen)


def _initial_drop(metrics: Metrics, chosen: int) -> dict[str, float]:
    """Up to the chosen step, as in `dynamics.initial_part`: a run that never beat its start counts in full."""
    end = chosen + 1 if chosen else None
    results = dict.fromkeys(DROPS, math.nan)
    for name, key in SETBACKS.items():
        curve = [None if math.isnan(value) else value for value in metrics.curve(key)[:end].tolist()]
        if setback := dynamics.setback(metrics.steps[:end], curve, higher_is_better=name == "recall_drop"):
            results[name] = setback.depth
            results[f"{name}_steps"] = setback.steps
    return results


def _taus(metrics: Metrics, threshold: float) -> dict[str, float]:
    """The steps, and what else had been spent, until macro recall first reached the threshold."""
    reached = metrics.curve("test/macro_recall") >= threshold
    steps = np.array(metrics.steps, dtype=float)
    results = {
        "tau": steps.min(where=reached, initial=np.inf),
        "valid_tau": steps.min(where=metrics.curve(SELECTED_BY) >= threshold, initial=np.inf),
    }
    for name, key in COSTS_OF_TAU.items():
        results[name] = metrics.curve(key).min(where=reached, initial=np.inf)  # totals only grow
    return results
