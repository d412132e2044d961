"""Which step and which setting the report chooses, and what it makes of searches, plans and early stops."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from report.test_figures import drawn
from report.test_files import report, table, updated
from report.test_numbers import only_method, only_problem, other_cautions, with_curve
from synthetic_runs import write_run, write_search

import pcngd
from pcngd.report import load
from pcngd.report.cautions import cautions

STEPS = (0, 25, 50, 75, 100)


def curves(**values):
    """`valid_macro_recall=[…]` sets valid/macro_recall."""
    return lambda rows: [with_curve(key.replace("_", "/", 1), curve)(rows) for key, curve in values.items()]


def write_curves(root, replica=1, *, valid, test, **params):
    edit = curves(valid_macro_recall=valid, test_macro_recall=test)
    return write_run(root, replica, measured=STEPS[: len(valid)], edit=edit, **params)


def numbers(row, *columns):
    return [float(row[column]) for column in columns]


def test_each_replica_is_scored_at_its_first_validation_peak_and_the_old_columns_stay_at_the_last_step(tmp_path):
    write_curves(tmp_path, 1, valid=[0.5, 0.8, 0.8, 0.7, 0.6], test=[0.5, 0.74, 0.99, 0.7, 0.62])
    write_curves(tmp_path, 2, valid=[0.5, 0.6, 0.7, 0.9, 0.6], test=[0.5, 0.99, 0.7, 0.78, 0.66])
    report(tmp_path, "--figures", "none")
    columns = ("replica", "seed", "chosen_step", "chosen_macro_recall", "last_step", "last_macro_recall")
    assert [numbers(row, *columns) for row in table(tmp_path, "runs.csv")] == [
        *([1, 101, 25, 0.74, 100, 0.62], [2, 102, 75, 0.78, 100, 0.66])
    ]
    (row,) = table(tmp_path, "summary.csv")
    columns = ("macro_recall", "valid_macro_recall", "selection_score", "chosen_macro_recall", "chosen_selection_score")
    assert numbers(row, *columns) == pytest.approx([0.64, 0.6, 0.6, 0.76, 0.85])


def test_a_setting_that_peaks_higher_beats_one_that_ends_higher(tmp_path):
    write_curves(tmp_path, LR=0.1, valid=[0.5, 0.9, 0.6], test=[0.5] * 3)
    write_curves(tmp_path, LR=0.2, valid=[0.5, 0.7, 0.8], test=[0.9] * 3)
    assert only_method(tmp_path).best.tuned["LR"] == 0.1


@pytest.mark.parametrize(("ends_at", "is_reversed"), [(0.6, True), (0.79, False)])
def test_a_last_step_that_ranks_the_methods_differently_gets_a_caution(tmp_path, ends_at, is_reversed):
    write_curves(tmp_path, valid=[0.5, 0.8, 0.7, 0.7, 0.6], test=[0.5, 0.8, 0.7, 0.7, ends_at])
    write_curves(tmp_path, algorithm="PCNSGD", valid=[0.5, 0.6, 0.7, 0.7, 0.75], test=[0.5, 0.6, 0.7, 0.7, 0.75])
    expected = "SGD is 5.0 points ahead of PCNSGD at the chosen step, and 15.0 behind at the last"
    assert [expected in caution for caution in cautions(only_problem(tmp_path))] == [True] * is_reversed


@pytest.mark.parametrize(("peak", "is_sparse"), [(1, False), (3, True), (4, True)])
def test_a_wide_gap_beside_the_chosen_step_gets_a_caution(tmp_path, peak, is_sparse):
    valid = [0.9 if place == peak else 0.5 for place in range(5)]
    write_run(tmp_path, measured=(0, 3, 10, 30, 100), edit=curves(valid_macro_recall=valid))
    assert ["too sparse" in caution for caution in cautions(only_problem(tmp_path))] == [True] * is_sparse


def test_shifted_logits_choose_their_own_step_on_validation(tmp_path):
    shifted = {"shifted_valid_macro_recall": [0.5, 0.9, 0.85], "shifted_test_macro_recall": [0.5, 0.8, 0.95]}
    write_run(tmp_path, measured=(0, 1, 2), edit=curves(valid_macro_recall=[0.5, 0.6, 0.7], **shifted))
    report(tmp_path, "--figures", "none")
    columns = ("chosen_step", "chosen_shifted_step", "chosen_shifted_macro_recall", "last_shifted_macro_recall")
    assert numbers(table(tmp_path, "runs.csv")[0], *columns) == [2, 1, 0.8, 0.95]


def test_the_shifted_worst_class_is_that_of_the_shifted_step_and_skips_an_absent_class(tmp_path):
    recalls = [[0.5, 0.5, None], [0.9, 0.7, None], [0.2, 1, None]]
    shifted = curves(shifted_valid_macro_recall=[0.5, 0.9, 0.85], shifted_test_recall=recalls)
    write_run(tmp_path, names="abc", measured=(0, 1, 2), edit=shifted)
    report(tmp_path, "--figures", "none")
    row = table(tmp_path, "runs.csv")[0]
    assert numbers(row, "chosen_shifted_worst_recall", "last_shifted_worst_recall") == [0.7, 0.2]


def test_shot_groups_end_at_20_and_100_examples(tmp_path):
    recall, counts = [0.9, 0.8, 0.6, 0.3, 0.1], [101, 100, 20, 19, 1]
    write_run(tmp_path, names="abcde", own_config={"class_counts": counts}, edit=curves(test_recall=[recall] * 4))
    best = only_method(tmp_path).best
    found = [best.estimate(f"chosen_{name}_shot_recall").mean for name in ("many", "medium", "few")]
    assert found == pytest.approx([0.9, 0.7, 0.2])


def test_replicas_that_stopped_early_are_averaged_each_with_its_own_last_step(tmp_path):
    for replica, test in enumerate([[0.5, 0.8, 0.7], [0.5, 0.6, 0.9, 0.8]]):
        run = write_curves(tmp_path, replica, valid=test, test=test, own_config={"budget": 100})
        updated("status.json", stopped_early=True)(run)
        write_curves(tmp_path, replica, algorithm="PCNSGD", valid=[0.5] * 5, test=[0.5] * 5)
    problem = only_problem(tmp_path)
    best = problem.method("SGD").best
    assert [best.estimate(name).mean for name in ("chosen_macro_recall", "macro_recall")] == pytest.approx([0.85, 0.75])
    assert np.array_equal(best.curves("test/macro_recall")[:, -1], [np.nan, 0.8], equal_nan=True)
    assert [caution.partition(",")[0] for caution in cautions(problem)] == ["Replicas stopped early"]


def no_validation(rows):
    for row in rows:
        row |= {"valid/macro_recall": None, "valid/accuracy": None, "valid/recall": [None] * 2}


def test_without_validation_data_nothing_is_chosen_and_each_setting_is_a_method(tmp_path):
    for rate, test in ((0.1, 0.6), (0.3, 0.9)):
        write_run(tmp_path, LR=rate, test=test, valid_from="none", edit=no_validation)
    problem = only_problem(tmp_path)
    assert [(one.name, one.best.median("chosen_step")) for one in problem.ranking] == [
        *(("SGD, LR 0.1", 100), ("SGD, LR 0.3", 100))
    ]
    assert "no validation data" in cautions(problem)[0]
    report(tmp_path, "--figures", "none")
    for name in ("index.html", "summary.tex"):
        assert "chosen step" not in (tmp_path / "report" / name).read_text(encoding="utf-8").lower()


def searched(root, winner=0.1):
    """The loser at 0.3 ran to the end, and is the highest on the searched replica's validation data."""
    trials = {
        0.01: write_run(root, LR=0.01, valid=0.6, measured=(0, 25), state="unfinished", own_config={"budget": 100}),
        0.1: write_run(root, LR=0.1, valid=0.8, test=0.7),
        0.3: write_run(root, LR=0.3, valid=0.81, test=0.99),
        1: write_run(root, LR=1, state="diverged"),
    }
    planned = [trials[0.1], write_run(root, 2, LR=0.1, valid=0.7, test=0.8)] if winner else []
    write_search(root, trials, winner, planned)


def test_a_searchs_winner_is_the_setting_and_its_other_trials_are_neither_averaged_nor_left_out(tmp_path, capsys):
    searched(tmp_path)
    report(tmp_path, "--figures", "none")
    assert [numbers(row, "LR", "best", "chosen_macro_recall") for row in table(tmp_path, "runs.csv")] == [
        *([0.1, 1, 0.7], [0.1, 1, 0.8])
    ]
    assert [(row["replicas"], row["trial_score"]) for row in table(tmp_path, "summary.csv")] == [
        *(("0", "0.6"), ("2", ""), ("0", "0.81"), ("0", ""))
    ]
    assert table(tmp_path, "left_out.csv") == other_cautions(only_problem(tmp_path)) == []
    assert "unfinished" not in capsys.readouterr().err + (tmp_path / "report/index.html").read_text(encoding="utf-8")


def test_the_rates_of_a_search_are_drawn_on_the_searched_replica(tmp_path):
    searched(tmp_path)
    (axes,) = drawn(tmp_path, "sweep").axes
    line, dropped, chosen, diverged = ([(10**x, y) for x, y in one.get_xydata()] for one in axes.lines)
    assert np.allclose(line + dropped + chosen, [(0.01, 0.6), (0.1, 0.8), (0.3, 0.81), (0.01, 0.6), (0.1, 0.8)])
    assert diverged[0][0] == 1


def test_a_search_is_known_above_and_below_its_folder(tmp_path):
    searched(tmp_path / "sweep")
    for folder in (tmp_path, next(tmp_path.glob("sweep/Digits*"))):
        sweep = load(folder)
        assert (sweep.finished, sweep.trials, sweep.left_out) == (2, 3, [])


def test_a_search_without_a_winner_gives_no_result(tmp_path):
    searched(tmp_path, winner=None)
    assert cautions(only_problem(tmp_path)) == ["SGD has no finished run, only trials of its search."]


def test_trials_that_stand_in_for_runs_without_validation_data_are_no_problem_of_their_own(tmp_path):
    other_data = {"valid_from": "train", "own_config": {"data_fingerprint": "other"}}
    trials = {
        rate: write_run(tmp_path, LR=rate, valid=0.8 - abs(rate - 0.1), **other_data) for rate in (0.03, 0.1, 0.3)
    }
    run = write_run(tmp_path, LR=0.1, test=0.6, valid_from="none", edit=no_validation)
    write_search(tmp_path, trials, 0.1, [run])
    method = only_method(tmp_path)
    assert (method.name, method.best.estimate("chosen_macro_recall").mean) == ("SGD", pytest.approx(0.6))
    assert drawn(tmp_path, "sweep").axes[0].lines[0].get_ydata() == pytest.approx([0.73, 0.8, 0.6])


def test_planned_runs_that_never_started_are_named(tmp_path):
    first = write_run(tmp_path)
    runs = {"Sample1": {}, "Sample2": {"label": "replica 2: SGD"}, "Sample3": {"crashed": True}}
    runs = {first.with_name(name).relative_to(tmp_path).as_posix(): entry for name, entry in runs.items()}
    (tmp_path / "plan.json").write_text(json.dumps({"runs": runs, "searches": {}}))
    missing, crashed = load(tmp_path).left_out
    assert (missing.folder.name, missing.state, crashed.state) == ("Sample2", "not started", "failed")
    assert missing.cause.startswith("replica 2: SGD")
    (tmp_path / "plan.json").write_text("{")
    assert [(one.folder.name, one.state) for one in load(tmp_path).left_out] == [("plan.json", "damaged")]


def test_second_stages_that_each_name_their_own_first_stage_are_replicas(tmp_path):
    for replica in (1, 2):
        write_run(tmp_path, replica, init_from=f"first/SGD_LR0.1_BS64/Sample{replica}")
    method = only_method(tmp_path)
    assert (method.name, len(method.best.runs)) == ("SGD, from SGD_LR0.1_BS64", 2)


def test_a_folder_of_the_first_release_is_scored_at_its_best_measured_step(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "runs")
    (path,) = tmp_path.rglob("metrics.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows[0]["valid/macro_recall"] = 1.0
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    report(tmp_path, "--figures", "none")
    (row,) = table(tmp_path, "runs.csv")
    expected = [0, rows[0]["test/macro_recall"], rows[-1]["test/macro_recall"]]
    assert numbers(row, "chosen_step", "chosen_macro_recall", "last_macro_recall") == pytest.approx(expected)
    assert row["chosen_shifted_macro_recall"] == ""


def test_load_results_has_every_line_of_every_readable_run_with_its_settings(tmp_path):
    searched(tmp_path)
    (write_run(tmp_path, algorithm="PCNSGD") / "metrics.jsonl").write_text("")
    with pytest.warns(UserWarning, match="PCNSGD.*holds no measurement"):
        frame = pcngd.load_results(tmp_path)
    for folder, own in frame.groupby("folder"):
        rows = [json.loads(line) for line in (tmp_path / folder / "metrics.jsonl").read_text().splitlines()]
        assert own[list(rows[0])].to_dict("records") == rows
    runs = frame[["LR", "seed", "state", "best"]].drop_duplicates().to_numpy().tolist()
    assert runs == [
        *([0.01, 101, "trial", False], [0.1, 101, "finished", True], [0.1, 102, "finished", True]),
        *([0.3, 101, "trial", False], [1, 101, "trial", False]),
    ]


def test_load_results_keeps_only_the_measures_that_are_asked_for(tmp_path):
    write_run(tmp_path)
    assert [name for name in pcngd.load_results(str(tmp_path), ["test/recall"]) if "/" in name] == ["test/recall"]
    with pytest.raises(ValueError, match="has the measure 'recall'"):
        pcngd.load_results(tmp_path, ["recall"])
