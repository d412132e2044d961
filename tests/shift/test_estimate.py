"""The estimate against closed forms, through the library call."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import runs
import torch
from scipy import stats

import pcngd
from benchmarks import shift as known
from pcngd.errors import BadInput
from pcngd.shift.integrals import Integrals
from pcngd.shift.sample import Side, sample_of, thinned
from pcngd.shift.stacking import ALONE, Stack


def measure(*sides, **options):
    return pcngd.measure_shift(*sides, **{"noise_floor": False, **options})


def test_the_oracle_agrees_with_formulas_worked_out_by_hand():
    assert known.gaussian((-1, 1), (1, -1)).correlation == pytest.approx(2 * stats.norm.cdf(1) - 1, abs=1e-6)
    assert known.discrete(known.TABLE).diversity == pytest.approx((0.2 + 0.3) / 2)
    # Colored MNIST's four values: whether the digit agrees with label 0, and whether the colour does.
    label_0 = [np.outer([0.75, 0.25], [1 - flip, flip]).ravel() for flip in (0.1, 0.9)]
    case = known.discrete([[chances, chances[::-1]] for chances in label_0])
    assert case.correlation == pytest.approx(known.colored_mnist_range(0.1, 0.9)[0])
    assert case.correlation == pytest.approx(0.655, abs=5e-4)


@pytest.mark.parametrize("name", known.CASES)
def test_both_shifts_match_their_closed_form(name):
    case = known.CASES[name]
    shift = measure(*case.sides(4000, seed=7))
    allowed = 0.03 if case.diversity or case.correlation else 0.02
    assert (shift.diversity, shift.correlation) == pytest.approx((case.diversity, case.correlation), abs=allowed)


def test_a_rare_value_of_one_side_counts_as_diversity_and_a_lopsided_one_does_not():
    first, second = [0.06, 0.5, 0.42, 0.02], [0.0, 0.5, 0.1, 0.4]
    shift = measure(*known.discrete([[first] * 2, [second] * 2]).sides(1500, seed=0))
    assert shift.diversity == pytest.approx(0.03, abs=0.01)


def test_diversity_survives_a_classifier_whose_odds_level_out():
    distance, random = 5, np.random.default_rng(0)
    labels, weights = np.arange(10_000) % 2, np.ones(10_000)
    a, b = (Side("", random.normal(sign * distance / 2, 1, (10_000, 1)), labels, weights) for sign in (-1, 1))
    sample = sample_of((a, b), random)
    timid = Stack(np.tanh(sample.features[:, 0].astype(float)), np.full((20_000, 2, 2), 0.5), gain=0)
    beyond = stats.norm.sf(ALONE, distance**2 / 2, distance)  # the true log odds are Gaussian
    assert Integrals(sample, timid).shifts(sample.weights)[0] == pytest.approx(beyond, abs=0.03)


def test_class_priors_alone_are_no_shift():
    case = known.Case(known.gaussian((-1, 1), (-1, 1)).draw, 0, 0, priors=((0.1, 0.9), (0.9, 0.1)))
    shift = measure(*case.sides(1000, seed=0))
    assert max(shift.diversity, shift.correlation) <= 0.02


def test_swapping_the_sides_changes_nothing_but_their_order():
    xa, ya, xb, yb = known.boxes(0.3, 1).sides(300, seed=0)
    one, other = measure(xa, ya, xb[:200], yb[:200]), measure(xb[:200], yb[:200], xa, ya)
    assert one.diversity_interval == other.diversity_interval and one.correlation == other.correlation > 0
    assert one.examples == other.examples[::-1] == (300, 200)
    assert np.array_equal(one.histogram, other.histogram[::-1, :, ::-1])


def test_the_interval_is_a_little_wider_than_sampling_makes_it_and_shuffled_sides_read_nothing():
    case = known.discrete([[[0.8, 0.2], [0.2, 0.8]], [[0.3, 0.7], [0.7, 0.3]]])
    shift = pcngd.measure_shift(*case.sides(1000, seed=0))
    low, high = shift.correlation_interval
    assert low < case.correlation < high
    # The estimate is the difference of two proportions.
    sampling = 1.96 * np.sqrt((0.8 * 0.2 + 0.3 * 0.7) / 1000)
    assert sampling < (high - low) / 2 < 1.5 * sampling
    assert shift.noise_floor.correlation <= 0.02 < shift.noise_floor.correlation_interval[1] < 0.1


def test_the_interval_covers_an_edge_that_the_classifiers_blur():
    case = known.rotated(known.with_noise(known.boxes(0.5, 1), 5))
    shifts = known.trials(case, range(3))
    assert all(shift.diversity < case.diversity - 0.01 for shift in shifts)
    assert known.covered(case, shifts, "diversity") >= 2 and known.covered(case, shifts, "correlation") >= 2


@pytest.mark.parametrize("count", [500, 8000])
def test_the_detection_limit_is_four_standard_errors_and_a_zero_reading_does_not_rule_it_out(count):
    shift = measure(*known.flipped_column(0).sides(count, seed=0))
    error = np.sqrt(2 * 0.2 * 0.8 / count)  # of the difference of two proportions
    assert shift.correlation_detection_limit == pytest.approx(4 * error, rel=0.1)
    assert shift.correlation == 0 and shift.correlation_interval[1] >= shift.correlation_detection_limit


def test_a_shift_at_the_detection_limit_is_mostly_found_and_one_of_a_quarter_of_it_mostly_is_not():
    def times_found(amount):
        return sum(measure(*known.flipped_column(amount).sides(1000, seed)).correlation > 0 for seed in range(5))

    limit = measure(*known.flipped_column(0).sides(1000, seed=0)).correlation_detection_limit
    assert times_found(limit) >= 3 and times_found(limit / 4) <= 1


def test_labels_without_noise_have_a_detection_limit_of_a_few_examples():
    labels = np.arange(1000) % 2
    limit = measure(labels, labels, labels, labels).correlation_detection_limit
    flipped = labels ^ (np.arange(1000) < 1000 * limit)
    assert 0.005 < limit < 0.02
    assert measure(labels, labels, flipped, labels).correlation == pytest.approx(limit, rel=0.2)


def test_units_and_an_outlier_do_not_matter():
    case = known.gaussian((-1, 1), (1, -1))
    xa, ya, xb, yb = case.sides(2000, seed=0)
    xa[0] = 1e100
    assert measure(1e6 + xa / 1e3, ya, 1e6 + xb / 1e3, yb).correlation == pytest.approx(case.correlation, abs=0.03)


@pytest.mark.parametrize(("a", "b", "diversity"), [(0, 0, 0), (0, 1, 1)])
def test_the_fewest_constant_features_give_numbers(a, b, diversity):
    labels = np.arange(20) % 4
    shift = pcngd.measure_shift(np.full((20, 6), a), labels, np.full((20, 6), b), labels)
    assert (shift.diversity, shift.correlation) == pytest.approx((diversity, 0))
    assert np.isfinite([*shift.diversity_interval, *shift.correlation_interval, shift.noise_floor.diversity]).all()


def test_a_class_that_one_side_lacks_is_left_out_and_named(capsys):
    xa, ya, xb, yb = known.REVERSED.sides(100, seed=0)
    names = np.array(["cat", "dog", "owl"])
    shift = measure(np.vstack([xa, xa + 50]), names[np.append(ya, [2] * 100)], xb, list(names[yb]))
    assert shift == replace(measure(xa, ya, xb, yb), classes_left_out=["owl"])
    assert "'owl'" in capsys.readouterr().err


def test_tensors_work_without_gradients_and_no_global_generator_moves():
    sides = known.REVERSED.sides(100, seed=0)
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert measure(*map(torch.tensor, sides)) == measure(*sides) != measure(*sides, seed=1)
    assert torch.equal(state, torch.get_rng_state())


def test_thinning_spares_a_rare_class_and_keeps_each_class_weight():
    labels = np.repeat([0, 1], [990, 10])
    kept, weights = thinned(labels, np.ones(1000), 100, seed=0)
    assert np.bincount(labels[kept]).tolist() == [90, 10]
    assert np.bincount(labels[kept], weights) == pytest.approx([990, 10])


X, Y = np.zeros((40, 2)), np.arange(40) % 2


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (X[:12], Y[:12], "side b has 12 .* needs 20"),
        (X[:4], Y[:4], "too few examples.*none has"),
        (X, Y * 0, "only '0' has"),
        (X, Y + 2, "name the classes alike"),
        (X[:, :1], Y, "2 columns and features_b 1"),
        (X, Y[:-1], "one label for each"),
        (X + np.nan, Y, "NaN or infinity in row 0"),
        (X, Y + 0.5, "whole numbers"),
        (X, Y.astype(str), "text and the other numbers"),
        (X, [None, "a"] * 20, "mixes"),
        ([[1], [1, 2]], [0, 1], "differ in length"),
        ([], [], "a row for each example"),
    ],
)
def test_bad_input_is_refused_with_its_cause(features, labels, message):
    with pytest.raises(BadInput, match=message):
        pcngd.measure_shift(X, Y, features, labels)


def test_importing_the_package_and_the_command_loads_nothing_heavy():
    code = "import sys, pcngd.shift.command; assert not {'torch', 'sklearn', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=runs.ROOT, check=True)
