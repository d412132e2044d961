"""Recovers a client's MNIST digit from the update that it causes, with and without noise."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.runs import trainer_for
from benchmarks.tables import markdown
from pcngd.report.figures.canvas import house_style
from pcngd.training.clients.privacy import Accountant, reconstruct

NOISES = (0, 0.001, 0.01, 0.1, 1)
EXAMPLES = 50
SHOWN = 8
SEED = 2023
DELTA = 1e-5


def attack(data_folder: str, noise: float) -> tuple[np.ndarray, np.ndarray, float | None]:
    """The examples, what the first layer's changes give away, and the ε of one round with this much secret noise."""
    params = {"Dataset": "MNIST", "DataFolder": data_folder, "Architecture": "MLP:200x200", "majority": 100, "BS": 1}
    params |= {"algorithm": "LocalSGD", "clients": 1, "clip": 0.1, "noise": noise, "seed": SEED, "device": "cpu"}
    trainer = trainer_for(params | {"secret_noise": False})  # so that the figures can be repeated
    start = trainer.weights.read()
    examples = []
    found = []
    for _ in range(EXAMPLES):
        planned = trainer.draw_batch()
        examples.append(trainer.splits["train"].take(torch.from_numpy(planned.tasks[0].batches[0]))[0].flatten())
        trainer.update(trainer.direction(planned))
        found.append(reconstruct(*trainer.weights.parts(trainer.weights.read() - start)[:2]))
        trainer.weights.write(start)
    return np.stack(examples), np.stack(found), Accountant(1.0, noise, DELTA).epsilon(1) if noise else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder", help="where MNIST is, or gets downloaded to")
    parser.add_argument("--figures", type=Path, default=Path("docs/figures"), help="default: docs/figures")
    options = parser.parse_args()
    pictures = {}
    lines = []
    for noise in NOISES:
        pictures["example"], found, epsilon = attack(options.DataFolder, noise)
        pictures[f"noise {noise:g}"] = found
        likeness = np.mean([np.corrcoef(*pair)[0, 1] for pair in zip(pictures["example"], found, strict=True)])
        lines.append([f"{noise:g}", "∞" if epsilon is None else f"{epsilon:,.1f}", f"{likeness:.3f}"])
    print(markdown(["--noise", "ε of one round", "correlation with the example"], lines))
    with house_style():
        figure = Figure((5, 3.3), layout="constrained")
        for axes, (label, rows) in zip(figure.subplots(len(pictures)), pictures.items(), strict=True):
            digits = [(row - row.min()).reshape(28, 28) / np.ptp(row) for row in rows[:SHOWN]]
            axes.imshow(np.hstack(digits), cmap="gray_r")
            axes.set(xticks=[], yticks=[])
            axes.set_ylabel(label, rotation=0, ha="right", va="center")
        figure.savefig(options.figures / "clients-reconstruction.png")


if __name__ == "__main__":
    main()
