from collections import Counter

import numpy as np
import pytest
import runs
from algorithms.test_rules import bricks_for
from hypothesis import given
from hypothesis import strategies as st

from pcngd.data import samplers as batches


def epoch(bricks):
    """The rows that each class gives at each step."""
    return [[runs.rows_of(inputs) for inputs, _ in loader] for loader in bricks.loaders]


@pytest.mark.parametrize("rule", ["SGD", "PCNSGD", "PCNSGD+R"])
def test_9000_and_1000_at_bs_100_give_100_steps_of_90_and_10_and_each_example_once(tmp_path, rule, capsys):
    bricks = bricks_for(tmp_path, [9000, 1000], (2,), Architecture="Linear", algorithm=rule, BS=100)
    first, second = epoch(bricks), epoch(bricks)
    for majority, minority in (first, second):
        assert [len(rows) for rows in majority] == [90] * 100
        assert [len(rows) for rows in minority] == [10] * 100
        assert sorted(np.ravel(majority)) == list(range(9000))
        assert sorted(np.ravel(minority)) == list(range(9000, 10_000))
    assert first != second
    assert "warning" not in capsys.readouterr().err


def test_oversampling_balances_the_batches_and_not_the_data(tmp_path):
    bricks = bricks_for(tmp_path, [100, 30, 4], (2,), Architecture="Linear", algorithm="PCNSGD+O", BS=32)
    classes = epoch(bricks)
    assert np.shape(classes) == (3, 10, 10)
    assert [len(set(np.ravel(rows))) for rows in classes] == [100, 30, 4]
    assert set(Counter(np.ravel(classes[2])).values()) == {25}
    assert len({tuple(rows) for rows in np.reshape(classes[2], (25, 4))}) > 1


@pytest.mark.parametrize("rule", runs.RULES)
def test_training_draws_what_the_loaders_show(tmp_path, rule):
    bricks = bricks_for(tmp_path, [23, 9, 8, 2], (2,), Architecture="Linear", algorithm=rule, BS=8)
    for step, parts in enumerate(parts for _ in range(2) for parts in zip(*epoch(bricks), strict=True)):
        batch = bricks._trainer.batches.at(step)
        inputs, targets = batch.fetch(range(sum(batch.sizes)))
        assert sorted(runs.rows_of(inputs)) == sorted(row for rows in parts for row in rows)
        assert targets.tolist() == np.repeat(batch.numbers.numpy(), batch.sizes).tolist()


@given(st.lists(st.integers(1, 200), min_size=2, max_size=12), st.integers(1, 150))
def test_proportional_batches_are_as_even_as_can_be(counts, size):
    table = batches.proportional(np.array(counts), size)
    assert len(table) == -(-sum(counts) // size)
    assert table.sum(0).tolist() == counts
    assert np.ptp(table, axis=0).max() <= 1 and np.ptp(table.sum(1)) <= 1
    assert 1 <= table.sum(1).min() <= table.sum(1).max() <= size
    ideal = np.arange(1, len(table) + 1)[:, None] * np.array(counts) / len(table)
    assert np.abs(table.cumsum(0) - ideal).max() < 2 + len(table) / 2 * (sum(counts) % len(table) > 0)


def test_under_sgd_a_short_class_is_spread_over_the_epoch():
    steps = np.flatnonzero(batches.proportional(np.array([995, 5]), 10)[:, 1])
    assert np.diff(steps).tolist() == [20] * 4


CIFAR_AT_100 = [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]


@pytest.mark.parametrize(("counts", "enough"), [([9000, 1000], 10), (CIFAR_AT_100, 249)])
def test_the_warning_names_the_smallest_batch_that_holds_every_class(counts, enough, capsys):
    assert batches.proportional(np.array(counts), enough).min() == 1
    batches.proportional.warn_if_small(np.array(counts), enough)
    assert not capsys.readouterr().err
    assert batches.proportional(np.array(counts), enough - 1).min() == 0
    batches.proportional.warn_if_small(np.array(counts), enough - 1)
    assert capsys.readouterr().err.count(f"BS={enough} holds them all") == 1
    assert batches.proportional_with_every_class(np.array(counts), enough - 1)[:, -1].tolist().count(1) > counts[-1]


def test_oversampling_with_fewer_places_than_classes_gives_one_each_and_warns(capsys):
    assert batches.oversampled(np.array([4, 3, 2]), 2).tolist() == [[1, 1, 1]] * 4
    batches.oversampled.warn_if_small(np.array([4, 3, 2]), 2)
    assert "BS=3 holds them all" in capsys.readouterr().err
