"""Small runs for the tests, in this process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import CodeBlocks
import MainBlock
from pcngd.machine import Machine
from pcngd.runner.assembly import assemble

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(encoding="utf-8"), re.DOTALL)
DEFINITIONS = "\n".join(EXAMPLES[:-1])
RULES = ["GD", "SGD", "SGD+O", "PCNGD", "PCNSGD", "PCNSGD+O", "PCNSGD+R"]
POSITIONAL = {"Dataset": "Digits", "Architecture": "MultiPerceptron", "DataFolder": "none"}
POSITIONAL |= {"LR": 0.1, "BS": 64, "GF": 0, "DP": 0}


def arguments(folder, replica=1, **settings):
    words = [replica, folder, *(settings.pop(name, default) for name, default in POSITIONAL.items())]
    for name, value in {"wandb": "off", "device": "cpu", "seed": 5, "measurements": 2, **settings}.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    return [*map(str, words), "--no-defaults"]


def data_options(params):
    return CodeBlocks.checked(params).data


def trainer_on(device, processes=1, **params):
    settings = CodeBlocks.checked(params)
    machine = Machine(torch.device(device), settings.machine.precision, 0, processes)
    return assemble(settings, CodeBlocks.new_net, machine, Path("nowhere"))[0]


def run(folder, status=0, **settings):
    """Returns the folder of the only run in `folder`."""
    assert MainBlock.main(arguments(folder, **settings)) == status
    return only_run(folder)


def command(folder, **settings):
    return [sys.executable, str(ROOT / "MainBlock.py"), *arguments(folder, **settings)]


def only_run(folder):
    (config,) = Path(folder).rglob("Sample*/config.json")
    return config.parent


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def metrics(folder, without=("seconds",)):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=refuse_constant) for line in lines]
    return [{key: value for key, value in row.items() if key not in without} for row in rows]


def config(folder):
    return json.loads((folder / "config.json").read_text())


def weights(folder):
    return torch.cat([tensor.flatten() for tensor in torch.load(folder / "weights.pt", weights_only=True).values()])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def save_arrays(path, counts, shape=(4,), test=6, seed=0):
    """Gaussian classes with different means. The first number of each training input is its row."""
    rng = np.random.default_rng(seed)
    labels = {"train": np.repeat(np.arange(len(counts)), counts), "test": np.repeat(np.arange(len(counts)), test)}
    means = rng.normal(size=(len(counts), *shape))
    arrays = {f"x_{split}": means[y] + rng.normal(size=(len(y), *shape)) for split, y in labels.items()}
    arrays["x_train"].reshape(sum(counts), -1)[:, 0] = np.arange(sum(counts)) / 2**14
    np.savez(path, **arrays, **{f"y_{split}": y for split, y in labels.items()})
    return {"Dataset": "Arrays", "DataFolder": str(path)}


def rows_of(inputs):
    return (inputs.flatten(1)[:, 0] * 2**14).round().long().tolist()


def unpack_shared(folder, *names):
    script = ROOT.parent / "shared/data/unpack"
    if not script.exists():
        pytest.skip("needs the real data sets in ../shared/data")
    subprocess.run([sys.executable, script, folder, *names], check=True, capture_output=True)
    return folder


WORKER = """
import json, sys
sys.path.insert(0, sys.argv[1])
import CodeBlocks
import MainBlock
from pcngd.machine import Machine
from pcngd.runner.assembly import assemble
sys.exit(max(MainBlock.main(words) for words in json.loads(sys.argv[2])))
"""


def torchrun(tmp_path, processes, script, *words):
    (tmp_path / "worker.py").write_text(script)
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--nnodes=1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*launcher, tmp_path / "worker.py", ROOT, *words], capture_output=True, text=True, timeout=300
    )
