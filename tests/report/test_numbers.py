"""What the report averages, chooses and compares."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from synthetic_runs import write_run

from pcngd.report import load
from pcngd.report.cautions import cautions, pair_caution
from pcngd.report.statistics import band, estimate, paired

scores = st.integers(0, 1000).map(lambda value: value / 1000)


def only_problem(folder, **options):
    (problem,) = load(folder, **options).problems
    return problem


def only_method(folder, **options):
    (method,) = only_problem(folder, **options).methods
    return method


def other_cautions(problem):
    """Four measurements are always too few."""
    return [caution for caution in cautions(problem) if "too sparse" not in caution]


def with_curve(key, values):
    return lambda rows: [row.update({key: value}) for row, value in zip(rows, values, strict=True)]


@pytest.mark.filterwarnings("ignore:Precision loss")
@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(scores, scores), min_size=2, max_size=8))
def test_paired_interval_is_scipys_whatever_the_order_of_seeds(pairs):
    first = {seed: pair[0] for seed, pair in enumerate(pairs)} | {98: 0.0}
    second = {99: 1.0} | {seed: pairs[seed][1] for seed in reversed(range(len(pairs)))}
    expected = stats.ttest_rel(*zip(*pairs, strict=True)).confidence_interval(0.95)
    if not math.isnan(expected.low):
        assert paired(first, second).interval == pytest.approx(tuple(expected), abs=1e-9)
    assert paired(first, second).count == len(pairs)


def test_band_is_the_standard_error_of_the_known_values():
    values = np.random.default_rng(0).normal(size=(5, 3))
    values[1, 2] = np.nan
    mean, error = band(values)
    assert mean == pytest.approx(np.nanmean(values, 0))
    assert error == pytest.approx(stats.sem(values, nan_policy="omit"))


def test_one_replica_has_a_mean_and_no_interval():
    single = estimate([0.4])
    assert (single.mean, single.count, single.excludes_zero) == (0.4, 1, False)
    assert np.isnan(single.interval).all()


def test_best_setting_is_chosen_on_validation_and_reported_on_test(tmp_path):
    write_run(tmp_path, LR=0.1, valid=0.7, test=0.95)
    write_run(tmp_path, LR=0.2, valid=0.8, test=0.6)
    best = only_method(tmp_path).best
    assert (best.tuned["LR"], best.estimate("macro_recall").mean) == (0.2, pytest.approx(0.6))


def test_settings_compete_on_shared_seeds_and_the_winner_reports_all_its_replicas(tmp_path):
    for replica in (1, 2):
        write_run(tmp_path, replica, LR=0.1, valid=0.8)
    for replica, (valid, test) in enumerate([(0.85, 0.9), (0.85, 0.6), (0.6, 0.6)], start=1):
        write_run(tmp_path, replica, LR=0.2, valid=valid, test=test)
    best = only_method(tmp_path).best
    assert (best.tuned["LR"], best.estimate("macro_recall").mean) == (0.2, pytest.approx(0.7))


def test_settings_without_a_shared_seed_are_scored_apart_with_a_caution(tmp_path):
    write_run(tmp_path, 1, LR=0.1, valid=0.7)
    write_run(tmp_path, 2, LR=0.2, valid=0.8)
    assert only_method(tmp_path).best.tuned["LR"] == 0.2
    assert "share no seed" in " ".join(cautions(only_problem(tmp_path)))


def test_a_setting_with_a_diverged_replica_loses_to_a_worse_stable_one(tmp_path):
    write_run(tmp_path, 1, LR=0.1, valid=0.6)
    write_run(tmp_path, 1, LR=1, valid=0.99)
    write_run(tmp_path, 2, LR=1, state="diverged")
    assert only_method(tmp_path).best.tuned["LR"] == 0.1


def test_a_method_with_survivors_only_is_flagged_and_ranked_last(tmp_path):
    write_run(tmp_path, 1, valid=0.99)
    write_run(tmp_path, 2, state="diverged")
    write_run(tmp_path, 1, algorithm="PCNSGD", valid=0.6)
    write_run(tmp_path, 1, algorithm="GD", state="diverged")
    problem = only_problem(tmp_path)
    assert [method.name for method in problem.ranking] == ["PCNSGD", "SGD"]
    assert "GD has no finished run." in cautions(problem)
    assert pair_caution(problem.pairs[0]) == "survivors only"


def test_options_make_methods_and_tuned_settings_do_not(tmp_path):
    switch = {"algorithm": "PCNSGD", "first_rule": "SGD", "first_steps": 50}
    for params in (
        *({}, {"LR": 0.5}, {"BS": 8}, {"GF": 4}, {"DP": 0.5}, {"refresh": 5}),
        *({"loss": "focal"}, {"algorithm": "PCNSGD+R", "refresh": 5}),
        *(switch | {"first_lr": 0.2}, switch | {"first_lr": 0.3}),
    ):
        write_run(tmp_path, Architecture="VGG16", momentum=0.9, **params)
    problem = only_problem(tmp_path)
    assert {method.label: len(method.settings) for method in problem.methods} == {
        "SGD": 5,
        "SGD, focal:2.0": 1,
        "PCNSGD, after 50 steps of SGD": 2,
        "PCNSGD+R, refresh 5": 1,
    }
    assert problem.method("SGD").name == "SGD, momentum 0.9"


def test_other_data_or_another_network_is_another_problem(tmp_path):
    for params in ({"imbalance": 60}, {"imbalance": 7}, {"imbalance": 7, "Architecture": "Linear"}):
        write_run(tmp_path, **params)
    write_run(tmp_path, 2, imbalance=60, names=["other", "data"])
    assert [problem.name for problem in load(tmp_path).problems] == [
        "Digits, imbalance 7, CNN",
        "Digits, imbalance 7, Linear",
        "Digits, imbalance 60, CNN (data 1)",
        "Digits, imbalance 60, CNN (data 2)",
    ]


def test_a_replica_with_another_budget_or_a_repeated_seed_is_listed_and_not_averaged(tmp_path):
    write_run(tmp_path, 1, test=0.6)
    write_run(tmp_path, 2, test=0.7)
    write_run(tmp_path, 3, test=0.9, measured=(0, 1, 10, 100, 200))
    write_run(tmp_path, 4, test=0.9, seed=101)
    longer, repeated = load(tmp_path).left_out
    assert only_method(tmp_path).best.estimate("macro_recall").mean == pytest.approx(0.65)
    assert "200 steps" in longer.cause
    assert "seed of Sample1" in repeated.cause


def test_replicas_measured_at_different_steps_are_averaged_where_they_meet(tmp_path):
    write_run(tmp_path, 1, measured=(0, 5, 10, 100), edit=with_curve("test/accuracy", [0.1, 0.9, 0.2, 0.3]))
    write_run(tmp_path, 2, measured=(0, 10, 50, 100), edit=with_curve("test/accuracy", [0.4, 0.5, 0.9, 0.6]))
    best = only_method(tmp_path).best
    assert (best.steps, best.curves("test/accuracy").tolist()) == ([0, 10, 100], [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])
    assert "measured at different steps" in " ".join(cautions(only_problem(tmp_path)))


@pytest.mark.parametrize(("batch", "flagged"), [(65, False), (128, True)])
def test_budgets_are_compared_in_examples_seen(tmp_path, batch, flagged):
    write_run(tmp_path, BS=64)
    write_run(tmp_path, BS=batch, algorithm="SGD+O")
    problem = only_problem(tmp_path)
    assert other_cautions(problem) == flagged * [
        "The methods are compared at unequal budgets: 6,400 to 12,800 examples seen."
    ]
    assert pair_caution(problem.pairs[0]) == flagged * "unequal budgets"


@pytest.mark.parametrize(("threshold", "median", "reached"), [(None, 100, 2), (0.85, math.inf, 1), (0.55, 10, 3)])
def test_tau_counts_replicas_that_never_reach_the_threshold(tmp_path, threshold, median, reached):
    for replica, curve in enumerate([[0.5, 0.7, 0.8, 0.9], [0.5, 0.5, 0.6, 0.8], [0.5, None, 0.5, 0.6]], start=1):
        write_run(tmp_path, replica, edit=with_curve("test/macro_recall", curve))
    best = only_method(tmp_path, threshold=threshold).best
    assert (best.median("tau"), best.reached_tau) == (median, reached)


def test_drop_is_the_rarest_classs_and_worst_recall_skips_absent_classes(tmp_path):
    recall = [[0.9, None, 0.5], [0.0, None, 0.2], [0.9, None, 0.6], [0.4, None, 0.7]]
    write_run(tmp_path, names="abc", edit=with_curve("test/recall", recall))
    best = only_method(tmp_path).best
    found = [best.estimate(name).mean for name in ("recall_drop", "recall_drop_steps", "worst_recall", "rare_recall")]
    assert found == pytest.approx([0.3, 10, 0.4, 0.7])
