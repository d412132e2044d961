"""`python -m benchmarks.gpu`, tried on the CPU."""

import subprocess
import sys

import pytest
import runs

from benchmarks import gpu

BARE = """
import sys
for name in "PIL tqdm sklearn scipy torchvision wandb tensorboard matplotlib pandas transformers lightning".split():
    sys.modules[name] = None
from benchmarks import gpu
assert gpu.check("cpu", ["fp32"], ["CNN", "LSTM", "transformers", "lightning"])
"""


def test_it_needs_torch_and_numpy_alone_and_covers_every_algorithm():
    done = subprocess.run([sys.executable, "-c", BARE], cwd=runs.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"| {name}, CNN |" in done.stdout for name in ("PCNSGD+R", "SCAFFOLD", "CORAL"))
    assert "LSTM, one example in a class" in done.stdout


@pytest.mark.filterwarnings("ignore")
def test_it_checks_both_trainers(capsys):
    assert gpu.check("cpu", ["bf16"], ["transformers", "lightning"])
    assert capsys.readouterr().out.count("| the trainer of") == 2


def test_a_wrong_result_fails_the_check(monkeypatch, capsys):
    def compute(device, precision):
        return gpu.torch.ones(3) * (1 if precision == "fp64" else 1.1)

    monkeypatch.setattr(gpu, "cases", lambda *_: [("off by a tenth", compute)])
    assert not gpu.check("cpu", ["fp64", "fp32"], []) and capsys.readouterr().out.count("WRONG") == 1
