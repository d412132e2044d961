"""PythonRunManager.sh. Most tests run a copy of it beside a stand-in MainBlock.py that notes its arguments."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import runs
import torch

import MainBlock
from pcngd import cli
from pcngd.cli.board import short_names
from pcngd.cli.jobs import Jobs
from pcngd.cli.sweep import sweep as run_sweep
from pcngd.store.plan import Plan

STAND_IN = """
import json, os, sys, time
from pathlib import Path
DEFAULTS = {}
if __name__ == "__main__":
    here, rate = Path(__file__).parent, sys.argv[6]
    with (here / "calls").open("a") as calls:
        given = map(os.environ.get, ["OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"])
        print(json.dumps([*sys.argv[1:], *given]), file=calls)
    print("hello from LR", rate)
    (here / rate).touch()
    while rate in ("0.01", "0.02") and not ((here / "0.01").exists() and (here / "0.02").exists()):
        time.sleep(0.05)
    sys.exit(rate == "666")
"""
SMALL = ["--wandb", "off", "--gradient-sample", "0", "--no-defaults"]


@pytest.fixture
def sweep(tmp_path):
    copy, work = tmp_path / "checkout", tmp_path / "work"
    copy.mkdir(), work.mkdir(), shutil.copy(runs.ROOT / "PythonRunManager.sh", copy)
    (copy / "MainBlock.py").write_text(STAND_IN)
    for name in ("pcngd", "CodeBlocks.py"):
        (copy / name).symlink_to(runs.ROOT / name)

    def start(*words, real=False, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        usual = {"Dataset": "Digits", "Architecture": "Linear", "Algorithm": "SGD", "LR": "0.1", "BS": "128"}
        environment |= {"PYTHON": sys.executable, **usual, **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        # A test run in the background inherits an ignored SIGINT, which a terminal's command does not.
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        script = (runs.ROOT if real else copy) / "PythonRunManager.sh"
        return subprocess.Popen([script, *words], cwd=work, env=environment, **pipes)

    def finish(*words, **variables):
        with start(*words, **variables) as process:
            output = process.communicate()[0]
        return process.returncode, output

    finish.start, finish.work = start, work
    finish.calls = lambda: (
        list(map(json.loads, (copy / "calls").read_text().splitlines())) if (copy / "calls").exists() else []
    )
    return finish


def counts(folder, capsys):
    capsys.readouterr()
    assert cli.main(["status", str(folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    return [found[key] for key in ("planned", "finished", "unfinished", "failed", "not_started")]


def test_vary_runs_every_combination_once_and_an_option_that_cannot_act_repeats_nothing(sweep):
    vary = "momentum=0|0.9 --refresh=2|3"
    assert sweep("1", "1", Vary=vary, Imbalance="none", Algorithm="SGD PCNSGD+R")[0] == 0
    assert [[call[10], *call[13:-2]] for call in sweep.calls()] == [
        [rule, f"--momentum={momentum}", f"--refresh={refresh}"]
        for rule, refreshes in (("SGD", "2"), ("PCNSGD+R", "23"))
        for momentum in ("0", "0.9")
        for refresh in refreshes
    ]


def test_the_replica_is_the_outer_loop_and_every_word_arrives_whole(sweep):
    places = {"FolderName": "my $results *", "DataFolder": "my data"}
    status, output = sweep("08", "9", "--classes", "a b,c", LR="0.1 0.2", BS="8", GF="-1", Seed="100", **places)
    assert status == 0 and "run 4 of 4, about 0:00:0" in output
    assert [call[:-2] for call in sweep.calls()] == [
        [
            *(str(i), "my $results *", "Digits", "Linear", "my data", rate, "8", "-1", "0"),
            *("--algorithm", "SGD", "--seed", str(100 + i), "--imbalance", "10", "--classes", "a b,c"),
        ]
        for i in (8, 9)
        for rate in ("0.1", "0.2")
    ]


def test_only_the_published_sets_are_cut_unasked_and_a_folders_seed_is_drawn_once(sweep):
    sweep("1", "1", Dataset="cifar10 Arrays"), sweep("2", "2", Dataset="Arrays", Imbalance="5 none")
    assert [call[13:-2] for call in sweep.calls()] == [["--imbalance", "10"], [], ["--imbalance", "5"], []]
    assert int(sweep.calls()[2][12]) == int(sweep.calls()[0][12]) + 1


def test_an_option_replaces_its_variables_list_and_a_fixed_seed_gets_a_warning(sweep):
    _, output = sweep("1", "2", "--algorithm=GD", "--imbalance", "3", "--seed", "1", Algorithm="a b", Imbalance="1 2")
    assert len(sweep.calls()) == 2 and "set Seed instead" in output


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_failed_or_refused_run_is_listed_and_does_not_stop_the_sweep(sweep, jobs, capsys):
    status, output = sweep("1", "1", LR="666 -1 0.1 0.2", Jobs=jobs)
    failed = output.partition("Failed:")[2]
    assert (
        status == 1 and len(sweep.calls()) == 3 and "LR=666" in failed and "LR=-1" in failed and "LR=0.1" not in failed
    )
    assert counts(sweep.work / "Results", capsys) == [3, 0, 0, 1, 2]


def test_jobs_run_side_by_side_each_on_its_own_gpu_with_labelled_output(sweep):
    status, output = sweep("1", "1", LR="0.01 0.02", Jobs="2", CUDA_VISIBLE_DEVICES="3,5")
    assert status == 0 and "[2] hello from LR 0.02" in output
    assert sorted(call[-1] for call in sweep.calls()) == ["3", "5"]
    cores = int(subprocess.getoutput("env -i nproc || sysctl -n hw.ncpu"))
    assert {int(call[-2]) for call in sweep.calls()} == {max(1, cores // 2)}


@pytest.mark.parametrize(("jobs", "send", "number"), [(1, os.killpg, signal.SIGINT), (2, os.kill, signal.SIGTERM)])
def test_a_signal_stops_the_whole_sweep(sweep, jobs, send, number):
    with sweep.start("1", "9", LR="0.01", Jobs=str(jobs)) as process:
        while len(sweep.calls()) < jobs:
            time.sleep(0.02)
        send(process.pid, number)
        process.communicate(timeout=30)
    assert process.returncode == 128 + number and len(sweep.calls()) == jobs


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["3", "2"], {}, "i1 (3) is above i2 (2)"),
        (["1"], {}, "usage"),
        (["1", "x[$(touch ran)]"], {}, "whole numbers"),
        (["1", "1"], {"Jobs": "0"}, "Jobs must be"),
        (["1", "1"], {"Seed": "abc"}, "Seed must be"),
        *((["1", "1"], {"Vary": vary}, "Vary") for vary in ("momentum", "momentum=|", "seed=1|2", "loss=a loss=b")),
        (["1", "2"], {"Dataset": "Digts", "LR": "0.1 0.2"}, "Did you mean Digits?"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(sweep, words, variables, message):
    status, output = sweep(*words, **variables)
    assert status == 2 and len(output.splitlines()) == 1 and message in output
    assert not list(sweep.work.iterdir())


def test_a_refusal_that_needs_the_data_is_said_once_and_leaves_nothing(sweep):
    status, output = sweep("1", "1", "--classes", "3,12", *SMALL, LR="auto 0.1", real=True)
    assert status == 2 and output.count("error:") == 1 and not list(sweep.work.iterdir())


def test_a_real_sweep_pairs_its_rules_skips_what_is_finished_and_knows_where_it_stands(sweep, capsys):
    variables, results = {"Algorithm": "SGD pcnsgd", "Jobs": "2", "real": True}, sweep.work / "Results"
    assert "of which 0 are done" in sweep("1", "1", "--dry-run", **variables)[1] and not results.exists()
    assert sweep("1", "1", "--steps", "3", *SMALL, **variables)[0] == 0
    plain, normalised = (runs.metrics(path.parent) for path in results.rglob("metrics.jsonl"))
    assert plain[0]["test/loss"] == normalised[0]["test/loss"] and plain[1]["test/loss"] != normalised[1]["test/loss"]
    before = runs.contents(results)
    status, output = sweep("1", "1", "--steps", "3", *SMALL, **variables)
    assert status == 0 and output.count("skipped") == 2
    assert "4 runs in Results, of which 2 are done" in sweep("1", "2", "--steps", "3", "--dry-run", **variables)[1]
    assert "of which 0 are done" in sweep("1", "1", "--dry-run", "--epochs", "1", **variables)[1]
    assert runs.contents(results) == before and counts(results, capsys) == [2, 2, 0, 0, 0]


@pytest.fixture
def search_into(tmp_path, monkeypatch):
    """A sweep at LR=auto:1 whose runs stay in this process, since a search makes many."""
    monkeypatch.setattr(Jobs, "run", lambda self, command, prefix: MainBlock.main(command[2:]))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def sweep(name, replicas, algorithm, *options):
        settings = [str(tmp_path / name), "Digits", "MultiPerceptron", "-", "auto:1", "64", "0", "0", algorithm, "10"]
        listed = [word for replica in replicas for word in (str(replica), *settings)]
        assert run_sweep(listed, "1", "1", "", ["--wandb", "off", *options]) == 0
        return tmp_path / name

    return sweep


def test_lr_auto_brackets_its_winner_runs_the_other_replicas_there_and_resumes(search_into, capsys):
    results = search_into("Results", [1, 2], "PCNSGD+O", "--steps", "40")
    assert "Trying" in capsys.readouterr().out
    (second,) = results.rglob("Sample2")
    trials = {runs.config(path)["LR"]: runs.metrics(path) for path in results.rglob("Sample1")}
    winner = runs.config(second)["LR"]
    best = {rate: max(row["valid/macro_recall"] for row in rows) for rate, rows in trials.items()}
    assert (
        min(trials) < winner < max(trials) and best[winner] == max(best.values()) and trials[winner][-1]["step"] == 40
    )
    assert counts(results, capsys) == [2, 2, 0, 0, 0]
    search_into("Results", [2, 3], "PCNSGD+O", "--steps", "40")
    assert "Trying" not in capsys.readouterr().out and counts(results, capsys) == [3, 3, 0, 0, 0]


def test_tensorboards_names_keep_what_tells_the_runs_apart():
    folders = [f"CIFAR10_imbalance-10/CNN_GF0_DP0/{rule}_BS64/Sample1" for rule in ("SGD_LR0.1", "PCNSGD+O_LR0.3")]
    assert short_names(folders) == ["SGD LR0.1/1", "PCNSGD+O LR0.3/1"]


def test_without_validation_data_the_search_holds_examples_out_and_its_winner_trains_on_all(search_into, tmp_path):
    def sweep_into(name, algorithm, *options):
        plan = Plan(search_into(name, [1], algorithm, "--steps", "12", "--valid-from", "none", *options))
        ((final,), (winner,)) = [plan.root / run for run in plan.runs], plan.winning_trials()
        return final, winner

    final, winner = sweep_into("first", "SGD")
    assert runs.config(final)["LR"] == runs.config(winner)["LR"]
    assert sum(runs.config(winner)["class_counts"]) < sum(runs.config(final)["class_counts"])
    assert {row["shifted/tau"] for row in runs.metrics(final)} == {runs.metrics(winner)[-1]["shifted/tau"]}
    second_stages = sweep_into("second", "SGD+O", "--init-from", str(tmp_path / "first"), "--retrain-head")
    for first, second in zip((final, winner), second_stages, strict=True):
        before, after = (next(iter(torch.load(run / "weights.pt").values())) for run in (first, second))
        assert torch.equal(before, after)
