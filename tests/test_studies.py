"""The studies in experiments/: their command line, and the scores that they store."""

import os
import re
import subprocess
import sys

import pandas as pd
import pytest
import runs

from experiments import class_results, pages


def set_up(name, tmp_path, *words, **settings):
    command = [runs.ROOT / "experiments" / "set-ups" / f"{name}.sh", *words]
    variables = {**os.environ, "PYTHON": sys.executable, **settings}
    return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("size", [[], ["cpu"]])
def test_options_may_follow_the_data_folder_with_or_without_a_size(tmp_path, size):
    done = set_up("horse-deer", tmp_path, "Data", *size, "--dry-run")
    assert done.returncode == 0 and "12 runs in Results/horse-deer, of which 0 are done" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", [[], ["--help"], ["--dry-run"], ["Data", "tpu"]])
def test_a_missing_data_folder_or_an_unknown_size_gets_the_usage(tmp_path, words):
    done = set_up("horse-deer", tmp_path, *words)
    assert done.returncode == 2 and done.stderr.startswith("usage: ") and "DataFolder [cpu|gpu]" in done.stderr


@pytest.mark.parametrize("name", ["automobile-truck", "animals-vehicles", "superclasses"])
def test_a_set_up_runs_only_the_rules_that_are_asked_for(tmp_path, name):
    done = set_up(name, tmp_path, "Data", "--dry-run", Rules="SGD+O")
    assert re.findall(r"(\d+) runs in", done.stdout) == ["3"]


def test_repeating_one_rule_replaces_its_scores_and_leaves_the_others_in_place(tmp_path, monkeypatch):
    stored = pd.read_csv(pages.SCORES / "ten-classes.csv")
    stored.to_csv(tmp_path / "ten-classes.csv", index=False)
    monkeypatch.setattr(pages, "SCORES", tmp_path)
    repeated = stored["algorithm"] == "PCNSGD"
    stored.loc[repeated, "chosen_macro_recall"] = 0.25
    report = tmp_path / "Results" / "ten-classes" / "report"
    report.mkdir(parents=True)
    stored[repeated].assign(best=1).to_csv(report / "runs.csv")

    class_results.collect(tmp_path / "Results")

    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "ten-classes.csv"), stored)
