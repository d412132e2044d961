"""From a network's scores to decisions, with what it scored on validation data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from sklearn.metrics import precision_recall_curve

from pcngd.errors import BadInput, notice
from pcngd.store import files
from pcngd.store.finished import read_finished
from pcngd.store.folder import load_tensors
from pcngd.store.measures import best_row


@dataclass(frozen=True)
class Validation:
    scores: np.ndarray  # log-probabilities
    targets: np.ndarray
    weights: np.ndarray  # of the examples; they add up to 1

    @classmethod
    def of(cls, run: Path, config: dict[str, Any], which: str) -> "Validation":
        """`which` is last or best."""
        path = run / files.VALIDATION
        finished = read_finished(run)
        rows = finished.rows if finished else []
        if best_row(rows) is None:
            raise BadInput(f"the run in {run} had no validation data; train it again with --valid-from train.")
        stored, which = load_tensors(path) if path.exists() else {}, "last" if best_row(rows) is rows[-1] else which
        if which not in stored:
            raise BadInput(
                f"the run in {run} kept no validation scores of these weights, as they are too many or an older "
                "version made it; repeat its command in another FolderName, or predict without this option."
            )
        targets = stored["targets"].numpy()
        for absent in np.setdiff1d(range(len(config["classes"])), targets)[:1]:
            raise BadInput(f"the class {config['classes'][absent]!r} has no validation example; add more of it.")
        return cls(stored[which].double().numpy(), targets, np.full(len(targets), 1 / len(targets)))

    def at(self, frequencies: np.ndarray) -> "Validation":
        """As if the classes had these shares."""
        return replace(self, weights=(frequencies / np.bincount(self.targets))[self.targets])

    def shift(self) -> np.ndarray:
        """What to add to each class's logit, so that its mean probability is its share (and the loss is least).

        It is fitted, not derived from the rule: a normalised rule weighs each class by 1/‖g_l‖, which stands for no
        fixed prior, and neither do the focal and LDAM losses or a run that stops early.
        """
        shares, rows = np.bincount(self.targets, self.weights), np.arange(len(self.targets))

        def loss_and_gradient(shift: np.ndarray) -> tuple[float, np.ndarray]:
            logs = log_softmax(self.scores + shift, axis=1)
            return -self.weights @ logs[rows, self.targets], self.weights @ np.exp(logs) - shares

        tight = {"gtol": 1e-6 * shares.min(), "ftol": 0}
        return np.array(minimize(loss_and_gradient, 0 * shares, jac=True, method="L-BFGS-B", options=tight).x)

    def threshold(self, rare: int, shift: np.ndarray, recall: float | None, precision: float | None) -> float:
        """In log-odds. The highest that reaches `recall`, or the one with the most recall that reaches `precision`."""
        odds = log_odds(self.scores + shift, rare)
        *curves, cuts = precision_recall_curve(self.targets == rare, odds, sample_weight=self.weights)
        precisions, recalls = (curve[:-1] + 1e-9 for curve in curves)  # sums of weights are rounded
        if precision and precisions.max() < precision:
            best = np.floor(1000 * precisions.max()) / 1000
            raise BadInput(f"no threshold has that precision on validation data; the highest is --precision {best:g}.")
        wanted = recall or recalls[precisions >= precision].max() - 1e-9
        chosen = np.flatnonzero(recalls >= wanted)[-1]
        # Halfway to the next score, so that rounding cannot move an example across it.
        cut = float(cuts[chosen - 1 : chosen + 1].mean() if chosen else cuts[0] - 1)
        notice(
            f"the threshold is {expit(cut):.8g}. On validation data it has recall {recalls[chosen]:.1%} and precision "
            f"{precisions[chosen]:.1%}, from {(self.targets == rare).sum():,} examples of the rare class."
        )
        return cut


def log_odds(scores: np.ndarray, rare: int) -> np.ndarray:
    """Unlike probabilities, they never round to a tie at 1."""
    return scores[:, rare] - scores[:, 1 - rare]
