"""Stich's experiment: the steps that Local SGD needs to come within ε of logistic regression's optimum on w8a."""

from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse, special
from sklearn.datasets import load_svmlight_file
from torch import nn

import CodeBlocks
from benchmarks.tables import markdown
from experiments.racing import Race
from experiments.study import Study
from pcngd.report.figures.canvas import house_style
from pcngd.training.clients.trainer import ClientTrainer

EPSILON, MOST_STEPS = 0.005, 60_000
CLIENTS, GAPS = (1, 4, 16, 64), (1, 4, 16, 64, 256)
RATES = [2.0**power for power in range(6, -7, -1)]


class Logistic(CodeBlocks.Net):
    """Two logits from zero, without intercept. Their difference is logistic regression, at twice the rate."""

    def __init__(self, spec: CodeBlocks.NetSpec) -> None:
        super().__init__(layer := nn.Linear(spec.shape[0], 2, bias=False))
        nn.init.zeros_(layer.weight)


class Objective:
    """The mean logistic loss, plus ‖w‖²/2n."""

    def __init__(self, x: sparse.csr_matrix, signs: np.ndarray) -> None:
        self.signed, self.decay = sparse.diags(signs) @ x, 1 / len(signs)
        weights = np.zeros(x.shape[1])
        for _ in range(25):  # Newton's method
            wrong = special.expit(-(self.signed @ weights))
            gradient = (weights - self.signed.T @ wrong) * self.decay
            curvature = (x.T @ sparse.diags(wrong * (1 - wrong)) @ x).toarray() + np.eye(len(weights))
            weights -= np.linalg.solve(curvature * self.decay, gradient)
        assert np.linalg.norm(gradient) < 1e-12
        self.optimum = self.value(weights)

    def value(self, weights: np.ndarray) -> float:
        return float(np.logaddexp(0, -(self.signed @ weights)).mean() + self.decay / 2 * weights @ weights)

    def is_near(self, trainer: ClientTrainer) -> bool:
        by_class = dict(zip(trainer.data.names, trainer.parameters[0].detach().cpu().double().numpy(), strict=True))
        return self.value(by_class["1"] - by_class["-1"]) - self.optimum <= EPSILON


def draw(steps: dict[tuple[int, int], float], path: Path) -> None:
    with house_style():
        figure = Figure((5.5, 3.6), layout="constrained")
        axes = figure.add_subplot(xscale="log", yscale="log", xlabel="clients K", ylabel="speed-up in steps")
        axes.plot(CLIENTS, CLIENTS, ":", color="grey", label="linear")
        for gap in GAPS:
            axes.plot(CLIENTS, [steps[1, 1] / steps[clients, gap] for clients in CLIENTS], "o-", label=f"H = {gap}")
        axes.set_xticks(CLIENTS, map(str, CLIENTS))
        axes.set_yticks(CLIENTS, map(str, CLIENTS))
        axes.minorticks_off()
        axes.legend()
        figure.savefig(path)


def main() -> None:
    study = Study(__doc__)
    folder = study.options.results / "races" / "w8a"
    folder.mkdir(parents=True, exist_ok=True)
    x, signs = load_svmlight_file(Path(study.options.DataFolder, "libsvm", "w8a"), n_features=300)
    rows, sample = x.astype(np.float32).toarray(), slice(None, None, 100)  # no test split is looked at
    np.savez(folder / "w8a.npz", x_train=rows, y_train=signs, x_test=rows[sample], y_test=signs[sample])
    objective, CodeBlocks.NETS["Logistic"] = Objective(x, signs), Logistic
    race = Race(folder, {"near": objective.is_near})
    params: dict[str, Any] = {"Dataset": "Arrays", "DataFolder": folder / "w8a.npz", "Architecture": "Logistic"}
    params |= {"algorithm": "LocalSGD", "BS": 4, "weight_decay": 2 * objective.decay}
    steps: dict[tuple[int, int], float] = {}
    rates: dict[tuple[int, int], float] = {}
    for clients in CLIENTS:
        for gap in GAPS:
            # A lone client's path does not depend on H, but is only looked at every H steps.
            cell = params | {"clients": clients, "local_steps": gap if clients > 1 else 16}
            likely = rates.get((clients, gap // 4), rates.get((clients // 4, 1), 2**-4) * 2)
            nearby = sorted(RATES, key=lambda rate: abs(np.log(rate / likely)))[:7]
            rates[clients, gap] = rate = race.best_rate(cell, nearby, "near", MOST_STEPS)
            # Not the replica that chose the rate: its luck would count.
            runs = [race.run(cell | {"LR": rate}, replica, "near", MOST_STEPS) for replica in range(2, 7)]
            steps[clients, gap] = median(counts["steps"] for counts in runs)
    print(f"The optimum is {objective.optimum:.6f}. Median steps (and η):\n")
    cells = ([str(k), *(f"{steps[k, h]:,.0f} ({2 * rates[k, h]:g})" for h in GAPS)] for k in CLIENTS)
    print(markdown(["K", *(f"H = {gap}" for gap in GAPS)], cells))
    draw(steps, study.options.figures / "clients-w8a.png")


if __name__ == "__main__":
    main()
