"""Short runs of release 9882a0a. Run there, in an empty folder, this file records them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import CodeBlocks
import MainBlock

# Those with a large network keep only their config.json, as a run does that is killed before its first checkpoint.
BEGUN = ["CNN 0 --algorithm PCNSGD+O", "MultiPerceptron 0 --algorithm BISECTION", "ResNet18 32 --algorithm SGD"]
HALF_DONE = [
    "MLP:4 0 --algorithm PCNSGD --loss ldam --reweight-from 0.5 --horizon 4 --optimizer adam",
    "MLP:4 0 --algorithm Mine --loss logit-adjustment:0.3 --schedule step --horizon 4 --mixup --sam",
    "MLP:4 0 --algorithm SGD+O --loss effective-number --momentum 0.5 --weight-decay 0.1",
]
CASES = BEGUN + HALF_DONE
HALF, WHOLE = 1, 2
MINE = "import CodeBlocks\nCodeBlocks.RULES['Mine'] = CodeBlocks.Rule(CodeBlocks.shuffled, CodeBlocks.unit_norm)"


def save_inputs():
    rng = np.random.default_rng(0)
    labels = {"train": np.repeat([0, 1], [9, 3]), "test": np.repeat([0, 1], 4)}
    arrays = {f"x_{split}": rng.normal(size=(len(y), 1, 4, 4)) for split, y in labels.items()}
    np.savez("images.npz", **arrays, **{f"y_{split}": y for split, y in labels.items()})
    Path("mine.py").write_text(MINE)


def words(folder, case, steps):
    network, group_size, options = case.split(" ", 2)
    line = f"1 {folder} Arrays {network} images.npz 0.05 6 {group_size} 0 {options} --steps {steps} --define mine.py"
    return f"{line} --seed 3 --precision fp64 --device cpu --wandb off --gradient-sample 0 --no-defaults".split()


def run(folder, case, steps):
    """The run's folder, and its network's logits on one input."""
    assert MainBlock.main(words(folder, case, steps)) == 0
    (config,) = Path(folder).rglob("config.json")
    logits = CodeBlocks.load_net(config.parent)(torch.linspace(-1, 1, 16).double().view(1, 1, 4, 4))
    return config.parent, logits.flatten().tolist()


if __name__ == "__main__":
    save_inputs()
    expected = [run(f"whole/{number}", case, WHOLE)[1] for number, case in enumerate(CASES)]
    Path(sys.argv[1], "second.json").write_text(json.dumps(expected))
    for number, case in enumerate(CASES):
        folder, _ = run(f"half/{number}", case, HALF)
        shutil.rmtree(folder / "tensorboard")
        config = json.loads((folder / "config.json").read_text())
        for path in folder.iterdir() if case in BEGUN else ():
            path.unlink()
        (folder / "config.json").write_text(json.dumps(config | {"data_path": "/moved/images.npz"}))
    shutil.make_archive(str(Path(sys.argv[1], "second")), "xztar", "half", owner="root", group="root")
