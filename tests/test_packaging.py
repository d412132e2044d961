"""The package, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv

import pytest
import runs

SOURCES = [
    "pcngd",
    "MainBlock.py",
    "CodeBlocks.py",
    "PythonRunManager.sh",
    "pyproject.toml",
    "requirements.txt",
    "README.md",
]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_console_commands_sweep_run_and_report(tmp_path, origin):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHON", "PYTHONPATH")}

    def call(*words, **variables):
        done = subprocess.run(words, cwd=tmp_path, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    (source := tmp_path / "source").mkdir()
    call("cp", "-RP", *(runs.ROOT / name for name in SOURCES), source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        call(*pip, "wheel", *offline, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        call(*git, "init"), call(*git, "add", "."), call(*git, "commit", "--no-gpg-sign", "-m", "Copy")
        package = f"git+{source.as_uri()}"
    # A new environment that borrows the dependencies, which are large.
    venv.create(tmp_path / "env")
    lent = subprocess.check_output([sys.executable, runs.ROOT / "pcngd/shell/lend_packages.py"], text=True)
    next((tmp_path / "env").glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(lent)
    programs = tmp_path / "env/bin"
    call(programs / "python", "-m", "pip", "install", "--ignore-installed", *offline, package)
    shutil.rmtree(source)

    call(programs / "pcngd-sweep", "1", "1", "--steps", "2", "--wandb", "off", Algorithm="SGD", LR="0.1")
    single = [programs / "pcngd-run"] if origin == "wheel" else [programs / "python", "-m", "MainBlock"]
    call(*single, *runs.arguments("Results", steps=2, Architecture="CNN", imbalance=10))
    call(programs / "pcngd", "report", "Results", "--figures", "overview" if origin == "wheel" else "none")
    if origin == "wheel":
        page = (runs.ROOT / "docs/trainers.md").read_text(encoding="utf-8")
        call(programs / "python", "-c", "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    summary = (tmp_path / "Results/report/summary.csv").read_text(encoding="utf-8-sig")
    assert "PCNSGD+O" in summary and len(summary.splitlines()) == 3
