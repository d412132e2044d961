"""The report on runs with clients."""

import json
import math

import numpy as np
import pytest
from report.test_figures import drawn, overlapping
from report.test_files import last_row_with, report, table, updated
from report.test_numbers import only_problem, other_cautions, with_curve
from synthetic_runs import write_client_run, write_run

from pcngd.errors import BadInput
from pcngd.report import load
from pcngd.report.figures import FIGURES, render
from pcngd.report.speedup import speedups

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:matplotlib")  # of its old versions


def last_row(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def reaching(valid, test):
    """Macro recall passes the threshold at these measurements."""

    def edit(rows):
        for place, row in enumerate(rows):
            row |= {"valid/macro_recall": 0.75 * (place >= valid), "test/macro_recall": 0.75 * (place >= test)}

    return edit


def write_point(root, clients, local_steps, steps, **params):
    rounds, edit = (0, (steps or 800) // local_steps), reaching(*[1 if steps else 2] * 2)
    write_client_run(root, holdings=[[5, 5]] * clients, local_steps=local_steps, rounds=rounds, edit=edit, **params)


def test_each_partition_is_a_problem_apart_from_the_pooled_data(tmp_path):
    write_run(tmp_path)
    for params in ({}, {"clients": None}, {"partition": "shards:2"}, {"data_seed": 1}, {"holdings": [[1, 1]] * 3}):
        write_client_run(tmp_path, **params)
    assert [problem.name.removeprefix("Digits, imbalance 10, ") for problem in load(tmp_path).problems] == [
        *("2 clients, CNN", "3 clients, CNN", "CNN"),
        *("data seed 1, 2 clients, CNN", "partition shards:2, 2 clients, CNN"),
    ]


def test_local_lr_is_tuned_and_a_spelled_out_default_makes_no_method(tmp_path):
    for params in ({"local_steps": 16}, {"local_steps": 4}, {"local_steps": 1}, {"delta": 0.1}):
        write_client_run(tmp_path, **params)
    for rate, valid in ((0.1, 0.7), (0.3, 0.9)):
        write_client_run(tmp_path, algorithm="FedAvg", local_lr=rate, valid=valid)
    write_client_run(tmp_path, algorithm="FedAvg", local_steps=1)
    problem = only_problem(tmp_path)
    assert [(method.name, len(method.settings)) for method in problem.methods] == [
        *(("LocalSGD", 2), ("LocalSGD, local steps 4", 1), ("LocalSGD, local steps 16", 1)),
        *(("FedAvg", 2), ("FedAvg, local steps 1", 1)),
    ]
    assert problem.method("FedAvg").best.tuned["local_lr"] == 0.3
    assert other_cautions(problem) == ["The best local lr is the highest that was tried: FedAvg."]


@pytest.mark.parametrize(
    ("rounds", "spread"), [(100, None), (25, None), (50, "50 to 100 rounds and 6,400 to 12,800 examples seen")]
)
def test_equal_rounds_or_equal_examples_are_equal_budgets(tmp_path, rounds, spread):
    write_client_run(tmp_path)
    write_client_run(tmp_path, local_steps=4, rounds=(0, rounds))
    expected = [f"The methods are compared at unequal budgets: {spread}."] if spread else []
    assert other_cautions(only_problem(tmp_path)) == expected


def test_summary_has_the_costs_in_all_and_until_the_threshold(tmp_path):
    for replica, reached in enumerate([1, 2, 9]):
        write_client_run(tmp_path, replica, local_steps=5, clip=1, noise=2, edit=reaching(reached, reached))
    write_run(tmp_path)
    report(tmp_path, "--figures", "none")
    on_clients, pooled = table(tmp_path, "summary.csv")
    expected = {
        "rounds": 100,
        "bytes_up": 2e5,
        "bytes_down": 2e5,
        "simulated_seconds": 100,
        "epsilon": 5,
        "drift": 0.16,
    }
    expected |= {"tau_median": 50, "tau_rounds_median": 10, "tau_bytes_median": 4e4, "tau_simulated_seconds_median": 10}
    assert {column: float(on_clients[column]) for column in expected} == pytest.approx(expected)
    assert (pooled["rounds"], pooled["tau_rounds_median"]) == ("", "")


def test_accuracy_is_drawn_against_rounds_bytes_seconds_and_epsilon(tmp_path):
    accuracy = [0.1, 0.2, 0.3, 0.4]
    write_client_run(tmp_path, local_steps=5, compress="topk", edit=with_curve("test/accuracy", accuracy))
    rounds = np.array([0, 1, 10, 100])
    for axes, each in zip(drawn(tmp_path, "communication").axes, (1, 2200, 1), strict=True):
        assert axes.lines[0].get_xydata() == pytest.approx(np.column_stack([each * rounds, accuracy]))
    assert drawn(tmp_path, "drift").axes[0].lines[0].get_ydata()[1:] == pytest.approx(16 / rounds[1:])
    assert drawn(tmp_path, "privacy") is None
    write_client_run(tmp_path, clip=1, noise=2)
    assert drawn(tmp_path, "privacy").axes[1].lines[0].get_xdata() == pytest.approx(rounds**0.5 / 2)


def test_clients_keep_their_names_and_an_empty_one_has_no_accuracy(tmp_path):
    names, held = ["=1+1", "<b>$x$", "猫"], [[30, 10], [0, 5], [0, 0]]
    rows = [last_row(write_client_run(tmp_path, replica, holdings=held, client_names=names)) for replica in (1, 2)]
    means = [(first + second) / 2 for first, second in zip(*(row["clients/accuracy"][:2] for row in rows), strict=True)]
    report(tmp_path, "--figures", "none")
    listed = table(tmp_path, "clients.csv")
    assert [(row["name"], row["training_examples"]) for row in listed] == [
        *(("client =1+1", "40"), ("client <b>$x$", "5"), ("client 猫", "0"))
    ]
    assert ([float(row["accuracy"]) for row in listed[:2]], listed[2]["accuracy"]) == (pytest.approx(means), "")
    assert "<b>$x$" not in (tmp_path / "report/index.html").read_text(encoding="utf-8")
    (axes,) = drawn(tmp_path, "client_accuracy").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["=1+1 (40)", "<b>$x$ (5)", "#2 (0)"]
    assert axes.lines[0].get_xdata()[:2] == pytest.approx(means)
    assert drawn(tmp_path, "holdings").axes[0].images[0].get_array().tolist() == [[0.75, None, None], [0.25, 1, None]]
    recall = drawn(tmp_path, "client_recall").axes[0].images[0].get_array()
    assert recall[1, 0] == pytest.approx(np.mean([row["clients/recall"][0][1] for row in rows]))


def test_many_clients_are_sampled_in_order_of_their_class_and_ranked_by_accuracy(tmp_path):
    run = write_client_run(tmp_path, holdings=[[0, 3], [4, 0], [4, 0], [4, 0]] * 500, rounds=(0, 1))
    shares = drawn(tmp_path, "holdings").axes[0].images[0].get_array()
    assert shares[0].tolist() == [1] * 150 + [None] * 50
    percents, values = drawn(tmp_path, "client_accuracy").axes[0].lines[0].get_data()
    ranked = sorted(last_row(run)["clients/accuracy"])
    assert [values[percents == at][0] for at in (0, 25, 100)] == [ranked[0], ranked[499], ranked[-1]]


def test_a_run_without_a_round_or_recalls_gives_fewer_figures_and_no_error(tmp_path):
    write_client_run(tmp_path, rounds=[0], edit=with_curve("clients/recall", [None]))
    problem = only_problem(tmp_path)
    assert [name for name in ("communication", "drift", "client_recall") if render(problem, name)] == ["communication"]
    with pytest.raises(BadInput, match="has no figure domain_accuracy"):
        render(problem, "domain_accuracy")


@pytest.mark.parametrize("name", ["holdings", "client_accuracy"])
def test_long_client_names_stay_inside_the_figure(tmp_path, name):
    names = [f"the savings bank of town {number}" for number in range(20)]
    write_client_run(tmp_path, holdings=[[4, 2]] * 20, client_names=names)
    assert not overlapping(drawn(tmp_path, name))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (updated("config.json", client_names=[1, 2]), "config.json: client_names"),
        (updated("config.json", client_class_counts=[[1, 2], [3, -4]]), "client_class_counts"),
        (last_row_with("clients/accuracy", [0.5]), "clients/accuracy should be 2 numbers"),
        (last_row_with("clients/recall", [[0.5, 7], [0, 0]]), "clients/recall should lie between 0 and 1"),
        (last_row_with("round", None), "round is missing or negative"),
    ],
)
def test_a_run_with_damaged_client_measures_is_listed(tmp_path, harm, cause):
    harm(write_client_run(tmp_path))
    assert cause in load(tmp_path).left_out[0].cause


def test_speedup_is_relative_to_the_smallest_k_and_h_among_runs_that_differ_in_nothing_else(tmp_path):
    steps = {(2, 2): 800, (2, 8): 1600, (10, 2): 200, (10, 8): None}
    for point, taken in steps.items():
        write_point(tmp_path, *point, taken)
    for other in ({"partition": "shards:2"}, {"compress": "topk"}, {"Architecture": "Linear"}):
        write_point(tmp_path, 1, 1, 8, **other)
    for clients in (2, 10):
        write_client_run(tmp_path, algorithm="FedAvg", holdings=[[5, 5]] * clients)  # its steps are rounds
    (study,) = speedups(load(tmp_path))
    assert [(point.clients, point.local_steps) for point in study.points] == list(steps)
    by_k, by_h = FIGURES["speedup"].draw(study).axes
    assert [line.get_ydata()[0] for line in by_k.lines if line.get_marker() not in ("x", "None")] == [1, 0.5]
    assert [line.get_ydata()[0] for line in by_h.lines if line.get_marker() not in ("x", "None")] == [1, 4]
    assert [list(line.get_xdata()) for line in by_k.lines if line.get_marker() == "x"] == [[10]]
    report(tmp_path, "--figures", "none")
    assert [(row["speedup"], row["cautions"]) for row in table(tmp_path, "speedup.csv")] == [
        *(("1.0", ""), ("0.5", ""), ("4.0", ""), ("", "not reached"))
    ]


@pytest.mark.parametrize(("state", "cause"), [("finished", "does not reach"), ("diverged", "has no finished run")])
def test_a_base_that_never_gets_there_gives_no_speedup_and_says_so(tmp_path, capsys, state, cause):
    write_point(tmp_path, 2, 1, None, state=state)
    write_point(tmp_path, 4, 1, 100)
    (study,) = speedups(load(tmp_path))
    assert math.isnan(study.of(study.points[1]))
    assert render(study, "speedup") == {}
    report(tmp_path, "--figures", "none")
    for text in (capsys.readouterr().err, (tmp_path / "report/index.html").read_text(encoding="utf-8")):
        assert f"the base (K = 2, H = 1) {cause}" in text


def test_speedup_takes_the_setting_that_is_first_on_validation(tmp_path):
    write_client_run(tmp_path, LR=0.1, edit=reaching(valid=3, test=1))
    write_client_run(tmp_path, LR=0.2, edit=reaching(valid=1, test=2))
    write_client_run(tmp_path, local_steps=2)
    sweep = load(tmp_path)
    assert (speedups(sweep)[0].base.setting.tuned["LR"], speedups(sweep)[0].base.steps) == (0.2, 10)
