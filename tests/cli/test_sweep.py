"""PythonRunManager.sh at given rates: its combinations, its processes and its plan."""

import importlib.util
import os
import signal
import subprocess
import sys
import time

import pytest
import runs
import torch

from pcngd import cli
from pcngd.cli.board import short_names
from pcngd.cli.jobs import share_cores
from pcngd.cli.planning import libraries_for
from pcngd.runner.command_line import read_command_line
from pcngd.store import files
from pcngd.store.plan import Plan

SMALL = ["--wandb", "off", "--gradient-sample", "0", "--measurements", "0", "--no-defaults"]


def test_vary_runs_every_combination_once_and_an_option_that_cannot_act_repeats_nothing(sweep):
    vary = "momentum=0|0.9 --refresh=2|3"
    assert sweep("1", "1", Vary=vary, Imbalance="none", Algorithm="SGD PCNSGD+R", stand_in=True)[0] == 0
    assert [[call[10], *call[13:-1]] for call in sweep.calls()] == [
        [rule, f"--momentum={momentum}", *refresh]
        for rule, refreshes in (("SGD", [[]]), ("PCNSGD+R", [["--refresh=2"], ["--refresh=3"]]))
        for momentum in ("0", "0.9")
        for refresh in refreshes
    ]


def test_the_replica_is_the_outer_loop_and_every_word_arrives_whole(sweep):
    settings = {"FolderName": "my $results *", "DataFolder": "my data", "BS": "8", "GF": "-1", "Seed": "100"}
    status, output = sweep("08", "9", "--classes", "a b,c", LR="0.1 0.2", stand_in=True, **settings)
    assert status == 0 and "run 4 of 4, about 0:00:0" in output
    assert [call[:-1] for call in sweep.calls()] == [
        [
            *(str(i), "my $results *", "Digits", "Linear", "my data", rate, "8", "-1", "0"),
            *("--algorithm", "SGD", "--seed", str(100 + i), "--imbalance", "10", "--classes", "a b,c"),
        ]
        for i in (8, 9)
        for rate in ("0.1", "0.2")
    ]


def test_only_the_published_sets_are_cut_unasked_and_a_folders_seed_is_drawn_once(sweep):
    sweep("1", "1", Dataset="cifar10 Arrays", stand_in=True)
    sweep("2", "2", Dataset="Arrays", Imbalance="5 none", stand_in=True)
    assert [call[13:-1] for call in sweep.calls()] == [["--imbalance", "10"], [], ["--imbalance", "5"], []]
    assert int(sweep.calls()[2][12]) == int(sweep.calls()[0][12]) + 1


def test_an_option_replaces_its_variables_list_and_a_fixed_seed_gets_a_warning(sweep):
    options = ["--algorithm=GD", "--imbalance", "3", "--seed", "1"]
    _, output = sweep("1", "2", *options, Algorithm="a b", Imbalance="1 2", stand_in=True)
    assert len(sweep.calls()) == 2 and "set Seed instead" in output


def test_without_an_architecture_a_table_gets_a_perceptron(sweep):
    status, output = sweep("1", "1", "--dry-run", Dataset="table Digits", Architecture="auto")
    assert status == 0 and "table imbalance=none MultiPerceptron" in output and "Digits imbalance=10 CNN" in output


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_run_that_fails_crashes_or_is_refused_is_listed_and_does_not_stop_the_sweep(sweep, jobs):
    status, output = sweep("1", "1", LR="666 9 -1 0.1 0.2", Jobs=jobs, stand_in=True)
    failed = output.partition("Failed:")[2]
    assert status == 1 and len(sweep.calls()) == 4
    assert [f"LR={rate} " in failed for rate in (666, 9, -1, 0.1)] == [True, True, True, False]
    assert sweep.counts() == [4, 0, 0, 2, 2]


def test_jobs_run_side_by_side_each_on_its_own_gpu_with_labelled_output(sweep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    status, output = sweep("1", "1", LR="0.01 0.02", Jobs="2", stand_in=True)
    assert status == 0 and "[2] hello from LR 0.02" in output
    assert sorted(call[-1] for call in sweep.calls()) == ["3", "5"]


def test_jobs_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    share_cores(2)
    cores = int(subprocess.getoutput("env -i nproc || sysctl -n hw.ncpu"))
    assert os.environ["OMP_NUM_THREADS"] == str(max(1, cores // 2))


@pytest.mark.parametrize(
    ("jobs", "send", "number"),
    [(1, os.killpg, signal.SIGINT), (2, os.killpg, signal.SIGTERM), (1, os.kill, signal.SIGKILL)],
)
def test_a_signal_stops_the_whole_sweep_and_its_runs_save_their_step(sweep, jobs, send, number):
    def measured():
        return [path.parent for path in sweep.results.rglob("metrics.jsonl") if files.read_metrics(path.parent)]

    with sweep.start("1", "9", "--steps", "10000000", *SMALL, Jobs=str(jobs)) as process:
        while len(measured()) < jobs and process.poll() is None:
            time.sleep(0.02)
        time.sleep(0.3)
        send(process.pid, number)
        output = process.communicate(timeout=30)[0]  # until no process is left that could write
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in output and "Warning" not in output and len(measured()) == jobs
    assert all(torch.load(folder / "checkpoint.pt")["step"] > 0 for folder in measured())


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
    status, output = sweep("1", "1", "--classes", "3,12", *SMALL, LR="auto 0.1", Jobs="2")
    assert status == 2 and output.count("error:") == 1 and not list(sweep.work.iterdir())


def test_the_help_explains_every_setting_of_the_script(sweep):
    with sweep.start("1", "2", "--help", LR="0.7") as process:
        output = process.communicate()[0]
    script = (runs.ROOT / "PythonRunManager.sh").read_text()
    settings = [line.split("{")[1].split(":")[0] for line in script.splitlines() if line.startswith(": ")]
    assert process.returncode == 0 and "${" not in output and "0.7" in output
    assert len(settings) > 10 and all(f"\n  {name} " in output for name in settings)


def test_a_sweep_pairs_its_rules_skips_what_is_finished_and_knows_where_it_stands(sweep):
    variables = {"Algorithm": "SGD pcnsgd", "Jobs": "2"}
    assert "of which 0 are done" in sweep("1", "1", "--dry-run", **variables)[1] and not sweep.results.exists()
    status, output = sweep("1", "1", "--steps", "3", *SMALL, **variables)
    assert status == 0 and f"-m pcngd report {sweep.results}" in output
    plain, normalised = (runs.metrics(path.parent) for path in sweep.results.rglob("metrics.jsonl"))
    assert plain[0]["test/loss"] == normalised[0]["test/loss"] and plain[1]["test/loss"] != normalised[1]["test/loss"]
    before = runs.contents(sweep.results)
    status, output = sweep("1", "1", "--steps", "3", *SMALL, **variables)
    assert status == 0 and output.count("skipped") == 2
    assert "4 runs in Results, of which 2 are done" in sweep("1", "2", "--steps", "3", "--dry-run", **variables)[1]
    assert "of which 0 are done" in sweep("1", "1", "--dry-run", "--steps", "4", **variables)[1]
    assert runs.contents(sweep.results) == before and sweep.counts() == [2, 2, 0, 0, 0]


def test_a_run_gives_the_bits_of_its_command_alone_whatever_the_run_before_it_defined(sweep, tmp_path):
    (tmp_path / "a.py").write_text(
        "import CodeBlocks, torch\n"
        "CodeBlocks.RULES['PCNSGD'] = CodeBlocks.RULES['SGD']\n"
        "CodeBlocks.log = open('unflushed', 'w')\n"
        "CodeBlocks.log.write('kept')\n"
    )
    options = ["--steps", "5", *SMALL]
    assert sweep("1", "1", *options, "--define", str(tmp_path / "a.py"), Algorithm="PCNSGD", FolderName="A")[0] == 0
    assert (sweep.work / "unflushed").read_text() == "kept"
    assert sweep("2", "2", *options, Algorithm="PCNSGD", Architecture="MLP:8", DP="0.5", Seed="3")[0] == 0
    same = {"algorithm": "PCNSGD", "Architecture": "MLP:8", "DP": 0.5, "BS": 128, "imbalance": 10, "seed": 5}
    alone = runs.run(tmp_path / "alone", steps=5, **same)
    assert torch.equal(runs.weights(runs.only_run(sweep.results)), runs.weights(alone))


def test_the_modules_that_are_imported_in_advance_exist():
    """The fork server would pass over one that has been renamed, and every run would be slow."""
    modules = libraries_for({"Dataset": "Table", "Architecture": "timm:x", "momentum": 0.9})
    assert all(importlib.util.find_spec(name) for name in modules)
    subprocess.run([sys.executable, "-c", "import pcngd.cli.warm"], cwd=runs.ROOT, check=True)


def test_only_the_demonstration_gets_a_longer_budget_and_an_option_overrides_it(sweep):
    sweep("1", "1", Dataset="", stand_in=True)
    sweep("1", "1", "--epochs", "3", Dataset="", stand_in=True)
    sweep("1", "1", Dataset="Digits", stand_in=True)
    assert [read_command_line(call[:-1], {}).get("epochs") for call in sweep.calls()] == [100, 3, None]


def test_dropped_runs_leave_the_plan_and_keep_their_files_until_a_sweep_asks_again(sweep):
    sweep("1", "1", "--steps", "2", *SMALL)
    sweep("1", "1", "--steps", "2", "--pause-at", "0.5", *SMALL, "--measure-every", "1", LR="0.2")
    sweep("1", "2", "--steps", "4", *SMALL, LR="0.1 0.2", stand_in=True)
    before = runs.contents(sweep.results / "Digits_imbalance-10")
    assert cli.main(["drop", "Results", "LR0"]) == 2 and cli.main(["drop", "Results", "--dry-run"]) == 0
    assert sweep.counts() == [4, 0, 2, 0, 2]
    assert cli.main(["drop", "Results", "lr0.2", "Sample2"]) == 0 and sweep.counts() == [3, 0, 2, 0, 1]
    assert cli.main(["drop", "Results"]) == 0 and sweep.counts() == [1, 1, 0, 0, 0]
    assert list(Plan(sweep.results).left_behind().values()) == ["it was dropped from the plan"]
    assert runs.contents(sweep.results / "Digits_imbalance-10") == before
    sweep("1", "1", "--steps", "2", *SMALL, LR="0.2")
    assert sweep.counts() == [2, 2, 0, 0, 0] and not Plan(sweep.results).left_behind()


def test_tensorboards_names_keep_what_tells_the_runs_apart():
    folders = [f"CIFAR10_imbalance-10/CNN_GF0_DP0/{rule}_BS64/Sample1" for rule in ("SGD_LR0.1", "PCNSGD+O_LR0.3")]
    assert short_names(folders) == ["SGD LR0.1/1", "PCNSGD+O LR0.3/1"]
