"""`python -m benchmarks.gpu`, tried on the CPU."""

import subprocess
import sys

import runs

from benchmarks import gpu

BARE = """
import runpy, sys
for name in "PIL tqdm sklearn scipy torchvision wandb tensorboard matplotlib pandas timm".split():
    sys.modules[name] = None
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_it_needs_torch_and_numpy_alone_and_covers_every_algorithm():
    command = [sys.executable, "-c", BARE, "--device", "cpu", "--networks", "MultiPerceptron", "--minutes", "0"]
    done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"| {name}, CNN |" in done.stdout for name in ("PCNSGD+R", "SCAFFOLD", "CORAL"))


def test_a_wrong_result_fails_the_check(monkeypatch, capsys):
    def compute(device, precision):
        return gpu.torch.ones(3) * (1 if precision == "fp64" else 1.1)

    monkeypatch.setattr(gpu, "cases", lambda *_: [("off by a tenth", compute)])
    assert not gpu.check("cpu", ["fp64", "fp32"], []) and capsys.readouterr().out.count("WRONG") == 1
