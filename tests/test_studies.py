"""The command line of the studies in experiments/."""

import os
import subprocess

import numpy as np
import pytest
import runs
import torch
from torch.nn import functional as F

from benchmarks import small_cifar
from pcngd.data.source import Examples, Source


@pytest.fixture
def study(tmp_path):
    """Runs a study's script with a stand-in for Python, which prints each run's replica, rule and LR."""
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\ntr '\\0' '\\n' | paste - - - - - - - - - - - | cut -f 1,6,10\n")
    python.chmod(0o755)

    def study(name, *words, **settings):
        command = [runs.ROOT / "experiments" / f"{name}.sh", *words]
        variables = {**os.environ, "PYTHON": str(python), **settings}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return study


@pytest.mark.parametrize("size", [[], ["cpu"]])
def test_options_may_follow_the_data_folder_with_or_without_a_size(study, size):
    done = study("set-ups/horse-deer", "Data", *size, "--dry-run")
    assert done.returncode == 0 and len(set(done.stdout.splitlines())) == 12


@pytest.mark.parametrize("words", [[], ["--help"], ["--dry-run"], ["Data", "tpu"]])
def test_a_missing_data_folder_or_an_unknown_size_gets_the_usage(study, words):
    done = study("paper", *words)
    assert done.returncode == 2 and done.stderr.startswith("usage: ") and "DataFolder [cpu|gpu]" in done.stderr


@pytest.mark.parametrize("name", ["automobile-truck", "animals-vehicles", "superclasses"])
def test_a_set_up_runs_only_the_rules_that_are_asked_for(study, name):
    done = study(f"set-ups/{name}", "Data", "--dry-run", Rules="SGD+O")
    assert done.stdout.split()[2::3] == ["SGD+O"] * 3


@pytest.mark.parametrize(
    "name",
    [
        "set-ups/automobile-truck",
        "set-ups/animals-vehicles",
        "whole-set",
        "own-data",
        "skewed_clients",
        "match",
        "variants",
    ],
)
def test_a_comparison_searches_every_rate_from_a_known_one(study, name):
    rates = study(name, "Data", "--dry-run").stdout.split()[1::3]
    assert rates and all(rate.startswith("auto:") for rate in rates)


@pytest.mark.parametrize("size", ["cpu", "gpu"])
def test_the_papers_picture_has_its_four_rules(study, size):
    done = study("paper", "Data", size, "--dry-run")
    assert done.returncode == 0 and set(done.stdout.split()[2::3]) == {"GD", "PCNGD", "SGD", "PCNSGD+O"}


def test_a_small_copy_of_cifar_holds_the_means_of_squares_under_the_superclasses_names(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), dtype=np.uint8)
    examples = Examples.of(images, np.array([2, 0, 1]))
    source = Source(["apple", "bee", "pear"], examples, examples, superclasses={"fruit": [0, 2], "insects": [1]})
    monkeypatch.setitem(small_cifar.READERS, "superclasses", lambda options: source)
    small_cifar.save(tmp_path, "superclasses", 8, tmp_path / "small.npz", test_images=2)
    saved = np.load(tmp_path / "small.npz")
    assert np.array_equal(saved["x_train"], F.avg_pool2d(torch.from_numpy(images).double(), 4).floor())
    assert (saved["y_train"].tolist(), saved["y_test"].tolist()) == (["fruit", "fruit", "insects"], ["fruit", "fruit"])
