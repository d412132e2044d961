"""PythonRunManager.sh. Most tests give it a stand-in interpreter that notes its arguments."""

import os
import signal
import subprocess
import sys
import time

import pytest
import runs

STAND_IN = """#!/bin/sh
echo "$(printf '%s|' "$@")$OMP_NUM_THREADS|$CUDA_VISIBLE_DEVICES" >> "$(dirname "$0")/calls"
echo "hello from LR $7"
case $7 in
    fail) exit 1 ;;
    meet*)
        touch "$0.$7"
        for _ in $(seq 100); do [ -e "$0.meet1" ] && [ -e "$0.meet2" ] && exit 0; sleep 0.1; done
        exit 1 ;;
    slow) exec sleep 60 ;;
esac
"""


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "python").write_text(STAND_IN)
    (tmp_path / "python").chmod(0o755)

    def start(*words, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        environment |= {"PYTHON": str(tmp_path / "python"), "Algorithm": "SGD", "LR": "0.1", **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        # A test run in the background inherits an ignored SIGINT, which a terminal's command does not.
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen([runs.ROOT / "PythonRunManager.sh", *words], cwd=tmp_path, env=environment, **pipes)

    def finish(*words, **variables):
        with start(*words, **variables) as process:
            output = process.communicate()[0]
        return process.returncode, output

    finish.start = start
    finish.calls = lambda: [line.split("|")[1:] for line in (tmp_path / "calls").read_text().splitlines()]
    return finish


def test_vary_runs_every_combination_of_its_lists_and_refuses_what_it_cannot_mean(sweep):
    assert sweep("1", "1", Vary="momentum=0|0.9 --local_steps=1|*", Imbalance="none")[0] == 0
    assert [call[13:-2] for call in sweep.calls()] == [
        [f"--momentum={momentum}", f"--local-steps={steps}"] for momentum in ("0", "0.9") for steps in "1*"
    ]
    for vary in ("momentum", "momentum=|", "seed=1|2", "loss=focal loss=focal", "steps=1|2"):
        assert sweep("1", "1", "--steps", "3", Vary=vary)[0] == 2
    assert len(sweep.calls()) == 4


def test_the_replica_is_the_outer_loop_and_every_word_arrives_whole(sweep):
    places = {"FolderName": "my $results *", "DataFolder": "my data"}
    status, _ = sweep("08", "9", "--classes", "a b,c", LR="0.1 0.2", BS="8", GF="-1", Seed="100", **places)
    assert status == 0
    assert [call[:-2] for call in sweep.calls()] == [
        [
            *(str(i), "my $results *", "Digits", "CNN", "my data", rate, "8", "-1", "0"),
            *("--algorithm", "SGD", "--seed", str(100 + i), "--imbalance", "10", "--classes", "a b,c"),
        ]
        for i in (8, 9)
        for rate in ("0.1", "0.2")
    ]


def test_only_the_built_in_sets_are_cut_unasked(sweep):
    sweep("1", "1", Dataset="cifar10 Arrays")
    sweep("1", "1", Dataset="Arrays", Imbalance="5 none")
    assert [call[13:-2] for call in sweep.calls()] == [["--imbalance", "10"], [], ["--imbalance", "5"], []]


def test_an_option_replaces_its_variables_list_and_a_fixed_seed_gets_a_warning(sweep):
    _, output = sweep("1", "2", "--algorithm=GD", "--imbalance", "3", "--seed", "1", Algorithm="a b", Imbalance="1 2")
    assert len(sweep.calls()) == 2 and "set Seed instead" in output


def test_the_seed_is_drawn_once_for_a_folder(sweep):
    sweep("1", "1"), sweep("2", "2"), sweep("1", "1", FolderName="other")
    first, second, other = (int(call[12]) for call in sweep.calls())
    assert second == first + 1 and other != first


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_failed_run_is_listed_and_does_not_stop_the_sweep(sweep, jobs):
    status, output = sweep("1", "1", LR="fail 0.1 0.2", Jobs=jobs)
    assert status == 1 and len(sweep.calls()) == 3
    assert "LR=fail" in output.partition("Failed:")[2] and "LR=0.1" not in output.partition("Failed:")[2]


def test_jobs_run_side_by_side_each_on_its_own_gpu_with_labelled_output(sweep):
    status, output = sweep("1", "1", LR="meet1 meet2", Jobs="2", CUDA_VISIBLE_DEVICES="3,5")
    assert status == 0 and "[2] hello from LR meet2" in output
    assert sorted(call[-1] for call in sweep.calls()) == ["3", "5"]
    assert {int(call[-2]) for call in sweep.calls()} == {
        max(1, int(subprocess.getoutput("env -i nproc || sysctl -n hw.ncpu")) // 2)
    }


@pytest.mark.parametrize("jobs", [1, 2])
def test_ctrl_c_stops_the_whole_sweep(sweep, tmp_path, jobs):
    with sweep.start("1", "9", LR="slow", Jobs=str(jobs)) as process:
        while not (tmp_path / "calls").exists() or len(sweep.calls()) < jobs:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=30)
    assert process.returncode == 130 and len(sweep.calls()) == jobs


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["3", "2"], {}, "i1 (3) is above i2 (2)"),
        (["1"], {}, "usage"),
        (["1", "x[$(touch ran)]"], {}, "whole numbers"),
        (["1", "1"], {"Jobs": "0"}, "Jobs must be"),
        (["1", "1"], {"Seed": "abc"}, "Seed must be"),
        (["1", "2"], {"PYTHON": sys.executable, "Dataset": "Digts", "LR": "0.1 0.2"}, "Did you mean Digits?"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(sweep, tmp_path, words, variables, message):
    status, output = sweep(*words, **variables)
    assert status == 2 and len(output.splitlines()) == 1 and message in output
    assert [path.name for path in tmp_path.iterdir()] == ["python"]


def test_a_real_sweep_pairs_its_rules_and_skips_what_is_finished(sweep, tmp_path):
    words = ["1", "1", "--wandb", "off", "--steps", "3"]
    variables = {"PYTHON": sys.executable, "Algorithm": "SGD pcnsgd", "Jobs": "2"}
    assert sweep(*words, **variables)[0] == 0
    plain, normalised = (runs.metrics(path.parent) for path in (tmp_path / "Results").rglob("metrics.jsonl"))
    assert plain[0]["test/loss"] == normalised[0]["test/loss"] and plain[1]["test/loss"] != normalised[1]["test/loss"]
    before = runs.contents(tmp_path / "Results")
    status, output = sweep(*words, **variables)
    assert status == 0 and output.count("skipped") == 2 and runs.contents(tmp_path / "Results") == before
