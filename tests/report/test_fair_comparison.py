"""Situations in which a report could draw a wrong conclusion, and the options that steer the comparison."""

import json

import pytest
from report.test_figures import drawn
from report.test_files import report, table, updated
from report.test_numbers import only_method, only_problem, other_cautions
from report.test_selection import curves, no_validation, numbers
from synthetic_runs import write_client_run, write_run, write_search

import pcngd
from pcngd.report import load
from pcngd.report.answer import answer


def add(root, replicas, score, **params):
    return [write_run(root, replica, valid=score, test=score, **params) for replica in replicas]


def page(root):
    return (root / "report/index.html").read_text(encoding="utf-8")


def shifted(score):
    recalls = [[score + 0.1, score - 0.1]] * 4
    return curves(
        shifted_valid_macro_recall=[score] * 4, shifted_test_macro_recall=[score] * 4, shifted_test_recall=recalls
    )


@pytest.mark.parametrize("what", ["the rule SGD", "the network CNN", "the first stage"])
def test_runs_whose_definitions_differ_are_separate_methods(tmp_path, what):
    add(tmp_path, [1, 2], 0.9, own_config={"likeness": {what: "before"}})
    add(tmp_path, [3, 4], 0.1, own_config={"likeness": {what: "after"}})
    problem = only_problem(tmp_path)
    found = {method.label: list(method.best.by_seed("macro_recall").values()) for method in problem.methods}
    assert found == {"SGD, variant 1": [0.9, 0.9], "SGD, variant 2": [0.1, 0.1]}
    (caution,) = other_cautions(problem)
    assert f"differ in {what}," in caution and "Sample3" in caution


def test_an_edit_between_two_rates_is_no_setting_but_a_network_that_follows_its_dropout_is(tmp_path):
    for rate in (0.1, 0.2):
        add(tmp_path / "edited", [1], 0.8, LR=rate, own_config={"likeness": {"the rule SGD": str(rate)}})
        network = {"likeness": {"the network VGG16": str(rate)}}
        add(tmp_path / "tuned", [1], 0.8, Architecture="VGG16", DP=rate, own_config=network)
    assert len(only_problem(tmp_path / "edited").methods) == 2
    assert len(only_method(tmp_path / "tuned").settings) == 2


def test_methods_whose_network_was_edited_between_them_get_a_caution(tmp_path):
    for rule in ("SGD", "PCNSGD"):
        add(tmp_path, [1], 0.8, algorithm=rule, own_config={"likeness": {"the network CNN": rule}})
    assert "differ in the network CNN" in other_cautions(only_problem(tmp_path))[0]


@pytest.mark.parametrize(
    ("replicas", "rate", "score"), [([1], 0.001, 0.5), ([1], 0.001, 0.99), ([9], 0.001, 0.99), ([4], 0.3, 0.99)]
)
def test_one_stray_run_changes_neither_the_setting_nor_the_ranking(tmp_path, replicas, rate, score):
    for replica, (good, lucky) in enumerate([(0.8, 0.81), (0.9, 0.6), (0.9, 0.6)], start=1):
        add(tmp_path, [replica], good, LR=0.1)
        add(tmp_path, [replica], lucky, LR=0.3)
        add(tmp_path, [replica], 0.75, algorithm="SGD+O")
    add(tmp_path, replicas, score, LR=rate)
    problem = only_problem(tmp_path)
    assert [(method.name, method.best.tuned["LR"]) for method in problem.ranking] == [("SGD", 0.1), ("SGD+O", 0.1)]
    is_named = "LR 0.001, BS 64 validates better" in " ".join(other_cautions(problem))
    assert is_named == (rate == 0.001 and score == 0.99)


def test_a_grid_on_one_replica_is_not_decided_by_one_further_run(tmp_path):
    for rate, score in ((0.01, 0.6), (0.1, 0.9), (1, 0.7)):
        add(tmp_path, [1], score, LR=rate)
    add(tmp_path, [2], 0.6, LR=0.01)
    assert only_method(tmp_path).best.tuned["LR"] == 0.1


def test_a_method_with_fewer_replicas_is_marked_and_is_the_reference_only_on_request(tmp_path, capsys):
    add(tmp_path, [1], 0.9, algorithm="PCNSGD")
    add(tmp_path, [1, 2], 0.8, algorithm="SGD+O")
    add(tmp_path, [1, 2], 0.6)
    assert only_problem(tmp_path).reference.name == "SGD+O"
    assert only_problem(tmp_path, reference="pcnsgd").reference.name == "PCNSGD"
    pairs = only_problem(tmp_path, reference="SGD").reference_pairs
    assert [pair.difference("macro_recall").mean for pair in pairs] == pytest.approx([0.3, 0.2])

    assert report(tmp_path, "--figures", "none", "--reference", "SGD") == 0
    assert {row["method"] for row in table(tmp_path, "summary.csv") if row["fewer_replicas"] == "1"} == {"PCNSGD"}
    assert "1 (fewer)" in page(tmp_path) and "compared with SGD;" in page(tmp_path)
    assert "PCNSGD (only 1 replica)" in (tmp_path / "report/summary.tex").read_text()
    assert report(tmp_path, "--reference", "SGD+0") == 2
    assert "Did you mean SGD+O?" in capsys.readouterr().err


def test_tuned_options_are_settings_of_one_method_chosen_on_validation(tmp_path, capsys):
    for decay, momentum, valid in ((0, 0, 0.7), (0.01, 0, 0.6), (0.01, 0.9, 0.8), (0.1, 0.9, 0.5)):
        write_run(tmp_path, weight_decay=decay, momentum=momentum, valid=valid, test=1 - valid)
    assert len(only_problem(tmp_path).methods) == 4
    assert report(tmp_path, "--figures", "none", "--tuned", "weight-decay,momentum,schedule") == 0
    (best,) = (row for row in table(tmp_path, "summary.csv") if row["best"] == "1")
    assert (best["method"], numbers(best, "weight_decay", "momentum", "macro_recall")) == ("SGD", [0.01, 0.9, 0.2])
    assert "SGD (weight decay 0.01, momentum 0.9) & 0.1 & 20.0" in (tmp_path / "report/summary.tex").read_text()
    for option, message in (("momentun", "Did you mean momentum?"), ("imbalance", "changes the data")):
        assert report(tmp_path, "--tuned", option) == 2
        assert message in capsys.readouterr().err


def test_scores_after_logit_adjustment_choose_their_own_rate(tmp_path):
    add(tmp_path, [1], 0.8, LR=0.1, edit=shifted(0.7))
    add(tmp_path, [1], 0.6, LR=0.3, edit=shifted(0.85))
    report(tmp_path, "--figures", "none")
    assert [numbers(row, "best", "best_shifted") for row in table(tmp_path, "runs.csv")] == [[1, 0], [0, 1]]
    latex = (tmp_path / "report/summary.tex").read_text()
    assert "SGD & 0.1 & 80.0" in latex and "SGD & 0.3 & 85.0 & 75.0" in latex
    assert ">75.0<" in page(tmp_path)
    row = answer(tmp_path).splitlines()[2].split()
    assert (row[:3], row[-1]) == (["SGD", "LR", "0.1,"], "85.0")


def test_without_validation_data_the_search_says_which_rate_serves_logit_adjustment(tmp_path):
    chosen = {}
    for scores, rate, score in (("plain", 0.3, 0.7), ("shifted", 0.1, 0.85)):

        def edit(rows, score=score):
            shifted(score)(rows)
            no_validation(rows)

        run = write_run(tmp_path, LR=rate, valid_from="none", edit=edit)
        chosen[run.relative_to(tmp_path).as_posix()] = {"chosen_for": [scores]}
    (tmp_path / "plan.json").write_text(json.dumps({"runs": chosen, "searches": {}}))
    method = only_method(tmp_path)
    assert (method.name, method.best.tuned["LR"], method.best_shifted.tuned["LR"]) == ("SGD", 0.3, 0.1)


def test_the_range_of_good_rates_is_unbroken_and_counts_trials_on_their_own_seed(tmp_path):
    scores = {0.001: 0.8, 0.003: 0.5, 0.01: 0.78, 0.03: 0.8, 0.1: 0.79, 0.3: 0.775}
    trials = {rate: write_run(tmp_path, LR=rate, valid=score) for rate, score in scores.items()}
    write_search(tmp_path, trials, 0.03, [trials[0.03], write_run(tmp_path, 2, LR=0.03, valid=0.95)])
    report(tmp_path, "--figures", "none")
    (best,) = (row for row in table(tmp_path, "summary.csv") if row["best"] == "1")
    assert numbers(best, "near_best_lr_low", "near_best_lr_high") == [0.01, 0.1]
    assert "0.01 to 0.1" in page(tmp_path)


@pytest.mark.parametrize(
    ("valid", "expected"), [([0.5, 0.5, 0.8, 0.7], [0.3, 10, 0.5, 10]), ([0.5, 0.5, 0.5, 0.5], [0.4, 90, 2, 90])]
)
def test_the_initial_drop_is_of_training_loss_and_ends_at_the_chosen_step(tmp_path, valid, expected):
    """A run that never improves on its start has not left the drop."""
    recall = [[0.5, value] for value in (0.5, 0.2, 0.6, 0.1)]
    loss = [[1, value] for value in (1, 1.5, 0.5, 3)]
    overfitted = [[1, value] for value in (1, 9, 9, 9)]
    write_run(
        tmp_path, edit=curves(valid_macro_recall=valid, test_recall=recall, train_loss=loss, test_loss=overfitted)
    )
    best = only_method(tmp_path).best
    found = [best.estimate(name).mean for name in ("recall_drop", "recall_drop_steps", "loss_rise", "loss_rise_steps")]
    assert found == pytest.approx(expected)
    assert drawn(tmp_path, "drop").axes[1].get_xlabel().replace("\n", " ") == "class dog: rise in its training loss"


def extended(state):
    finished = {"state": "finished", "step": 10, "config": {"budget": 10}}
    return updated("status.json", state=state, step=150, finished=finished)


def test_a_run_whose_extension_was_interrupted_counts_as_it_finished(tmp_path):
    extended("unfinished")(write_run(tmp_path, edit=curves(test_macro_recall=[0.5, 0.6, 0.7, 0.8])))
    assert only_method(tmp_path).best.estimate("chosen_macro_recall").mean == 0.7
    assert "counts as it finished at step 10" in other_cautions(only_problem(tmp_path))[0]
    assert pcngd.load_results(tmp_path)["step"].tolist() == [0, 1, 10]


def test_an_extension_that_diverged_counts_as_diverged_beside_longer_replicas(tmp_path):
    extended("diverged")(add(tmp_path, [1, 2], 0.8)[0])
    assert [run.state for run in load(tmp_path).left_out] == ["diverged"]
    assert only_method(tmp_path).best.diverged == 1


def test_cautions_about_the_data_and_the_copies_of_training_examples_are_shown(tmp_path, capsys):
    about_data = {"data_cautions": ["The column <b> nearly gives the label away."], "copies": {"test": [0, 12]}}
    add(tmp_path, [1, 2], 0.8, own_config=about_data)
    report(tmp_path, "--figures", "none")
    assert page(tmp_path).count("The column &lt;b&gt; nearly") == 1
    for text in (page(tmp_path), capsys.readouterr().err, answer(tmp_path)):
        assert "test split holds copies of 12 training examples (12 of “dog”)" in text
    assert [row["test_copies"] for row in table(tmp_path, "classes.csv")] == ["0", "12"]


def test_a_users_scores_are_in_the_page_the_files_and_the_figures(tmp_path):
    values = curves(test_mcc=[0, 0.1, -0.25, 0.4], test_f2=[[0.1, 0.2]] * 4, test_seed=[7] * 4)

    def edit(rows):
        values(rows)
        rows[2]["valid/macro_recall"] = 1

    write_run(tmp_path, own_config={"own_scores": ["mcc", "f2", "seed"]}, edit=edit)
    write_run(tmp_path, algorithm="PCNSGD")
    report(tmp_path, "--figures", "none")
    row = table(tmp_path, "runs.csv")[0]
    assert numbers(row, "chosen_mcc", "last_mcc", "chosen_f2[1]", "chosen_score_seed") == [-0.25, 0.4, 0.2, 7]
    assert numbers(table(tmp_path, "summary.csv")[0], "chosen_mcc", "mcc") == [-0.25, 0.4]
    assert [row["chosen_f2"] for row in table(tmp_path, "classes.csv")] == ["0.1", "0.2", "", ""]
    assert ">-0.250<" in page(tmp_path)


def test_noise_whose_epsilon_does_not_hold_shows_none(tmp_path):
    updated("config.json", private=False)(write_client_run(tmp_path, clip=1, noise=2))
    assert only_method(tmp_path).best.estimate("epsilon").count == 0
    assert "no ε holds" in other_cautions(only_problem(tmp_path))[0]
    assert "privacy/epsilon" not in pcngd.load_results(tmp_path)


def test_a_sweep_without_a_finished_run_has_no_answer(tmp_path):
    assert answer(tmp_path) == ""
    write_run(tmp_path, state="diverged")
    assert answer(tmp_path) == ""
