"""Short runs of every algorithm of release 4a7cbcd. Run there, in an empty folder, this file records them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import MainBlock

CLIENTS = "--clients 4 --partition dirichlet:1 --participation 0.75"
CASES = [
    *(f"--algorithm {name}" for name in ("GD", "SGD", "SGD+O", "PCNGD", "PCNSGD", "PCNSGD+O")),
    "--algorithm PCNSGD+R --refresh 3 --momentum 0.5 --imbalance 2 --loss focal",
    "--algorithm SGD --first-rule PCNSGD+R --first-steps 5 --refresh 3 --optimizer adam",
    "--algorithm PCNSGD --group-by class+domain --schedule cosine --horizon 9 --weight-decay 0.01",
    "--algorithm SGD --refresh 2 --irm-weight 3 --profile step",
    f"--algorithm MinibatchSGD {CLIENTS} --compress topk:0.3",
    f"--algorithm LocalSGD {CLIENTS} --local-steps 2 --average-iterates --schedule inverse --horizon 5",
    f"--algorithm FedAvg {CLIENTS} --compress-down quantize:4 --selection loss --momentum 0.5 --weight-decay 0.1",
    f"--algorithm FedAvg {CLIENTS} --local-rule PCNSGD+R --refresh 2 --clip 1 --noise 0.1",
    f"--algorithm FedPCN {CLIENTS} --local-steps 2 --local-rule PCNSGD+O --failure-rate 0.2",
    "--algorithm ERM --whole-set --dro-rate 0.5",
    "--algorithm IRM --irm-warmup 5 --irm-weight 10 --optimizer adam --weight-decay 0.01",
    "--algorithm IRM --irm-warmup 5 --irm-switch reset --momentum 0.5",
    "--algorithm GroupDRO --dro-rate 0.5",
    "--algorithm Mixup --mixup-alpha 1",
    "--algorithm DANN --dann-ramp 3 --dann-width 3 --momentum 0.5",
]
HALF, WHOLE = 4, 8


def save_data():
    rng, arrays = np.random.default_rng(0), {}
    for split, counts, domains in (("train", [60, 24, 12], 2), ("test", [6, 6, 6], 1)):
        labels = np.repeat(np.arange(3), counts)
        # From a wide range, since equal examples are now kept in one split, and were not then.
        arrays[f"x_{split}"] = rng.integers(0, 800, (len(labels), 3)) + 200 * labels[:, None]
        arrays[f"y_{split}"] = labels
        arrays[f"domain_{split}"] = np.arange(len(labels)) % domains + 2 * (split == "test")
    np.savez("small.npz", **arrays)


def run(folder, number, steps):
    """Every second case has dropout."""
    words = f"1 {folder}/{number} Arrays MLP:4 small.npz 0.05 12 0 {number % 2 / 4} {CASES[number]} --steps {steps}"
    words += " --seed 3 --precision fp64 --device cpu --wandb off --measure-every 4"
    if __name__ != "__main__":
        words += " --no-defaults" + " --no-secret-noise" * ("--noise" in words)
    assert MainBlock.main(words.split()) == 0
    (weights,) = Path(folder, str(number)).rglob("weights.pt")
    vector = torch.cat([tensor.flatten() for tensor in torch.load(weights).values()])
    return weights.parent.relative_to(folder).as_posix(), vector.tolist()


if __name__ == "__main__":
    save_data()
    Path(sys.argv[1], "whole.json").write_text(json.dumps([run("whole", n, WHOLE) for n in range(len(CASES))]))
    for number in range(len(CASES)):
        folder = Path("half", run("half", number, HALF)[0])
        shutil.rmtree(folder / "tensorboard")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"data_path": "/moved/small.npz"}))
    shutil.make_archive(str(Path(sys.argv[1], "half")), "xztar", "half", owner="root", group="root")
