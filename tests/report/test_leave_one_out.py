"""Selection by leaving out one training domain."""

import os
import subprocess

import numpy as np
import pytest
from report.test_files import report, table
from report.test_numbers import only_problem, with_curve
from report.test_selection import numbers
from synthetic_runs import write_domain_run

import MainBlock
from pcngd.report import load
from pcngd.report.cautions import cautions

# By rate and left-out domain. The means peak at 0.6 for the rate 0.1, and at 0.7, at step 10, for 0.2.
LEFT_OUT = {
    0.1: {"art": [0.5, 0.9, 0.5, 0.6], "photo": [0.5, 0.1, 0.5, 0.6]},
    0.2: {"art": [0.5, 0.8, 0.7, 0.5], "photo": [0.5, 0.4, 0.7, 0.8]},
}


def write_main_runs(root):
    """Validation and the oracle both prefer the rate 0.1."""
    for rate, valid, test in ((0.1, 0.9, [0.5, 0.5, 0.6, 0.8]), (0.2, 0.8, [0.5, 0.4, 0.45, 0.3])):
        edit = with_curve("test/domain_accuracy", [[one] for one in test])
        write_domain_run(root, LR=rate, valid=valid, accuracies={"sketch": 0}, edit=edit)


def write_auxiliary(root, rate, name, **params):
    edit = with_curve("test/domain_accuracy", [[1 - one, one] for one in LEFT_OUT[rate][name]])
    train = [other for other in LEFT_OUT[rate] if other != name]
    write_domain_run(root, LR=rate, train=train, accuracies={"sketch": 0, name: 0}, edit=edit, **params)


def write_all(root, place="leave-one-out"):
    write_main_runs(root)
    for rate, names in LEFT_OUT.items():
        for name in names:
            write_auxiliary(root / place, rate, name)


@pytest.mark.parametrize("place", ["leave-one-out", "."])
def test_setting_and_step_are_those_with_the_best_mean_over_the_left_out_domains(tmp_path, place):
    write_all(tmp_path, place)
    (method,) = only_problem(tmp_path, leave_one_out=True).methods
    found = [
        method.best.estimate(name).mean
        for name in ("chosen_selection_score", "chosen_step", "chosen_mean_domain_accuracy")
    ]
    assert [method.best.tuned["LR"], *found] == pytest.approx([0.2, 0.7, 10, 0.45])


def test_the_three_ways_stand_side_by_side_and_auxiliary_runs_are_in_no_table(tmp_path):
    write_all(tmp_path)
    report(tmp_path, "--figures", "none")
    columns = (
        "LR",
        "best",
        "validation_best",
        "leave_one_out_best",
        "oracle_best",
        "leave_one_out_mean_domain_accuracy",
    )
    assert [numbers(row, *columns) for row in table(tmp_path, "runs.csv")] == [
        [0.1, 1, 1, 0, 1, 0.8],
        [0.2, 0, 0, 1, 0, 0.45],
    ]
    assert "LR 0.2, BS 64, step 10" in (tmp_path / "report/index.html").read_text(encoding="utf-8")
    assert not (tmp_path / "report/leave_one_out.sh").exists()


@pytest.mark.parametrize(
    ("params", "missing"), [({"state": "diverged"}, 0), ({"measured": (0, 1, 10, 50)}, 1), ({"momentum": 0.9}, 1)]
)
def test_a_setting_whose_auxiliary_run_diverged_or_differs_is_not_chosen(tmp_path, params, missing):
    write_main_runs(tmp_path)
    for rate, name in ((0.1, "art"), (0.1, "photo"), (0.2, "art")):
        write_auxiliary(tmp_path / "leave-one-out", rate, name)
    write_auxiliary(tmp_path / "leave-one-out", 0.2, "photo", **params)
    sweep = load(tmp_path, leave_one_out=True)
    assert (sweep.problems[0].methods[0].best.tuned["LR"], len(sweep.missing_auxiliaries)) == (0.1, missing)


def test_with_one_training_domain_nothing_is_chosen_and_the_report_says_why(tmp_path):
    write_domain_run(tmp_path, train=["photo"], accuracies={"sketch": 0.5})
    problem = only_problem(tmp_path, leave_one_out=True)
    assert (problem.methods, "only one training domain" in cautions(problem)[0]) == ([], True)


def test_splits_share_their_auxiliary_runs_and_a_repeated_flip_probability_is_typed_plainly(tmp_path):
    for test in "abcd":
        write_domain_run(tmp_path / "four", train=sorted(set("abcd") - {test}), accuracies={test: 0.5})
    assert len(load(tmp_path / "four").missing_auxiliaries) == 6
    lists = {"Dataset": "ColoredMNIST", "train_domains": "0.1,0.1"}
    write_domain_run(tmp_path / "twice", train=["0.1", "0.1#2"], accuracies={"0.9": 0.5}, **lists)
    (command,) = load(tmp_path / "twice").missing_auxiliaries
    assert command.endswith("--train-domains=0.1 --test-domains=0.1,0.9")


def test_the_script_makes_the_missing_runs(tmp_path, capsys):
    inputs, places = np.random.default_rng(0).normal(size=(240, 3)), np.arange(240)
    arrays = {"x": inputs, "y": (inputs[:, 0] > 0).astype(int), "domain": np.array(["a $(b)", "c", "d"])[places % 3]}
    np.savez(tmp_path / "d.npz", **{f"{key}_{split}": arrays[key] for key in arrays for split in ("train", "test")})
    options = "0.1 8 0 0 --algorithm ERM --test-domains d --epochs 1 --measurements 1 --seed 1 --wandb off"
    assert (
        MainBlock.main(["1", str(tmp_path / "my runs"), "Arrays", "Linear", str(tmp_path / "d.npz"), *options.split()])
        == 0
    )
    report(tmp_path / "my runs", "--figures", "none", "--leave-one-out")
    advice = capsys.readouterr().err.partition("to make 2 missing auxiliary runs, run: ")[2].splitlines()[0]
    # The script's runs are made in this process, from the words that its shell passes on.
    recorder = tmp_path / "python"
    recorder.write_text('#!/bin/sh\nprintf "%s\\t" "$@"; echo\n')
    recorder.chmod(0o755)
    calls = subprocess.check_output(advice, shell=True, env=os.environ | {"PYTHON": recorder}, text=True)
    for line in calls.splitlines():
        flag, module, *words = line.split("\t")[:-1]
        assert (flag, module, MainBlock.main(words)) == ("-m", "MainBlock", 0)
    sweep = load(tmp_path / "my runs", leave_one_out=True)
    assert (len(sweep.problems[0].methods), sweep.auxiliary, sweep.missing_auxiliaries) == (1, 2, [])
