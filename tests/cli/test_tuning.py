"""LR=auto in a real sweep: what it runs, what it keeps in the plan, and when it starts anew."""

import json
import threading
from statistics import fmean

import numpy as np
import pytest
import runs
import torch

import MainBlock
from pcngd.cli import search
from pcngd.cli.jobs import Jobs
from pcngd.store.plan import Plan

SMALL = ["--wandb", "off", "--gradient-sample", "0", "--measurements", "0", "--even-measurements", "4", "--no-defaults"]
SMALL += ["--classes", "3,8", "--steps", "8"]


@pytest.fixture(autouse=True)
def _runs_stay_here(monkeypatch):
    """A search makes many."""
    turn = threading.Lock()

    def run(self, arguments, prefix):
        with turn:
            return MainBlock.main(arguments)

    monkeypatch.setattr(Jobs, "run", run)


@pytest.fixture
def choose(monkeypatch):
    """Puts a short search in the real one's place: it tries these rates on all replicas, and takes the first two."""

    def choose(*rates):
        def short(trial, replicas, start):
            for rate in rates:
                trial(rate, 1, replicas)
            return search.Outcome(rates[0], rates[:2][-1], True)

        monkeypatch.setattr(search, "search", short)

    return choose


def planned(results):
    plan = Plan(results)
    return {(runs.config(results / name)["LR"], int(name[-1])): plan.runs[name].get("chosen_for") for name in plan.runs}


def test_the_winner_validates_best_over_the_replicas_and_a_repeated_sweep_trains_nothing(sweep):
    settings = {"LR": "auto:0.3", "Algorithm": "PCNSGD+O", "Seed": "1"}
    assert sweep("1", "2", *SMALL, **settings)[0] == 0
    (record,) = Plan(sweep.results).searches.values()
    means = {}
    for second in sweep.results.rglob("Sample2"):
        curves = [runs.metrics(folder)[1:] for folder in (second, second.with_name("Sample1"))]
        means[runs.config(second)["LR"]] = fmean(max(row["valid/macro_recall"] for row in rows) for rows in curves)
    assert means[record["winner"]] == pytest.approx(max(means.values()))
    assert min(map(float, record["trials"])) < record["winner"] < max(map(float, record["trials"]))
    assert {rate for rate, _ in planned(sweep.results)} == {record["winner"], record["shifted_winner"]}
    assert sweep.counts()[2:] == [0, 0, 0]
    before = runs.contents(sweep.results)
    status, output = sweep("2", "2", *SMALL, **settings)
    assert status == 0 and "Trying" not in output and runs.contents(sweep.results) == before


def test_a_later_replica_joins_the_search_and_the_plan_follows_a_new_winner(sweep, choose):
    choose(0.1, 0.2)
    sweep("1", "1", *SMALL, LR="auto 0.2")
    assert planned(sweep.results) == {(0.1, 1): ["plain"], (0.2, 1): ["shifted"]}
    choose(0.3)
    sweep("2", "2", *SMALL, LR="auto")
    assert planned(sweep.results) == {(0.2, 1): None, (0.3, 1): ["plain", "shifted"], (0.3, 2): ["plain", "shifted"]}
    ((folder, reason),) = Plan(sweep.results).left_behind().items()
    assert runs.config(folder)["LR"] == 0.1 and reason == "its search has since chosen LR=0.3"


@pytest.mark.parametrize("changed", ["the data", "the network Mine", "the rule Mine"])
def test_a_search_is_not_reused_after_its_data_network_or_rule_has_changed(sweep, choose, changed):
    def write(edited):
        labels = np.repeat([3, 8], 20)
        inputs = np.random.default_rng(edited == "the data").normal(size=(40, 2)) + labels[:, None]
        np.savez("d.npz", x_train=inputs, y_train=labels, x_test=inputs, y_test=labels)
        (sweep.work / "mine.py").write_text(
            "import CodeBlocks as C\nfrom torch import nn\n"
            f"C.RULES['Mine'] = C.Rule(C.oversampled, lambda g: {1 + (edited == 'the rule Mine')} / g.norms)\n"
            f"C.NETS['Mine'] = lambda spec: nn.Linear(2, 2, bias={edited != 'the network Mine'})\n"
        )

    def replica(number):
        settings = {"Dataset": "Arrays", "DataFolder": "d.npz", "Algorithm": "Mine", "Architecture": "Mine"}
        return sweep(number, number, *SMALL, "--define", "mine.py", LR="auto", **settings)

    write(None), choose(0.1), replica("1")
    before = runs.contents(sweep.results)
    write(changed), choose(0.2)
    status, output = replica("1")
    assert status == 2 and f"error: {changed} ha" in output and "replicas from 2 on" in output
    assert runs.contents(sweep.results) == before
    assert replica("2")[0] == 0 and list(planned(sweep.results)) == [(0.2, 2)]
    ((folder, reason),) = Plan(sweep.results).left_behind().items()
    assert folder.name == "Sample1" and reason.startswith(changed)


def test_a_run_on_other_data_is_not_taken_for_a_trial(sweep, choose):
    settings = runs.save_arrays("d.npz", [20, 10])
    sweep("1", "1", *SMALL[:-4], LR="0.3", **settings)
    runs.save_arrays("d.npz", [20, 10], seed=1), choose(0.1, 0.1, 0.3)
    status, output = sweep("1", "1", *SMALL[:-4], LR="auto", **settings)
    assert status == 2 and "the data have changed" in output


def test_a_search_stored_by_version_0_1_keeps_its_winner(sweep):
    sweep("1", "1", *SMALL, LR="0.1 0.3")
    loser, winner = Plan(sweep.results).runs
    key = winner.replace("LR0.3", "LRauto").removesuffix("/Sample1")
    searches = {key: {"replica": 1, "trials": {"0.1": loser, "0.3": winner}, "winner": 0.3}}
    stored = {"format": 1, "runs": {winner: {"label": "", "budget": {"steps": 8}}}, "searches": searches}
    (sweep.results / "plan.json").write_text(json.dumps(stored))
    status, output = sweep("1", "2", *SMALL, LR="auto")
    assert status == 0 and "Trying" not in output and list(planned(sweep.results)) == [(0.3, 1), (0.3, 2)]
    assert Plan(sweep.results).trials() == {sweep.results / loser: False}


def test_without_validation_data_the_search_holds_examples_out_and_its_winners_train_on_all(sweep, choose):
    def sweep_into(name, algorithm, *options):
        settings = {"FolderName": name, "Algorithm": algorithm, "Architecture": "MLP:4", "LR": "auto"}
        assert sweep("1", "2", *SMALL, "--valid-from", "none", *options, **settings)[0] == 0
        plan = Plan(sweep.work / name)
        (final,) = [plan.root / run for run in plan.runs if "LR0.1_" in run and run.endswith("2")]
        return final, plan.winning_trials()[-1]

    choose(0.1, 0.2)
    final, winner = sweep_into("first", "SGD")
    assert sum(runs.config(winner)["class_counts"]) < sum(runs.config(final)["class_counts"])
    assert {row["shifted/tau"] for row in runs.metrics(final)} == {runs.metrics(winner)[-1]["shifted/tau"]}
    choose(0.1)
    second_stages = sweep_into("second", "SGD+O", "--init-from", str(sweep.work / "first"), "--retrain-head")
    for first, second in zip((final, winner), second_stages, strict=True):
        before, after = (next(iter(torch.load(run / "weights.pt").values())) for run in (first, second))
        assert torch.equal(before, after)
