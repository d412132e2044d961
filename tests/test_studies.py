"""The command line of the studies in experiments/."""

import os
import subprocess
import sys

import pytest
import runs


def horse_deer(tmp_path, *words):
    command = [runs.ROOT / "experiments" / "set-ups" / "horse-deer.sh", *words]
    variables = {**os.environ, "PYTHON": sys.executable}
    return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("size", [[], ["cpu"]])
def test_options_may_follow_the_data_folder_with_or_without_a_size(tmp_path, size):
    done = horse_deer(tmp_path, "Data", *size, "--dry-run")
    assert done.returncode == 0 and "12 runs in Results/horse-deer, of which 0 are done" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", [[], ["--help"], ["--dry-run"], ["Data", "tpu"]])
def test_a_missing_data_folder_or_an_unknown_size_gets_the_usage(tmp_path, words):
    done = horse_deer(tmp_path, *words)
    assert done.returncode == 2 and done.stderr.startswith("usage: ") and "DataFolder [cpu|gpu]" in done.stderr
