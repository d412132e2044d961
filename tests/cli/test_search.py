"""The search for a rate, on made-up curves whose best rate is known."""

import math

import pytest

from pcngd.cli.search import rate_at, search

FULL_GRID = 3 * 11  # runs: 0.001 to 1 in steps of 2, on 3 replicas


def searched(recall, shifted=None, replicas=(1, 2, 3)):
    """`recall(rate, share, replica)` is None where that run has diverged by then."""
    spent = {}

    def rows(rate, share, replica):
        spent[rate, replica] = max(share, spent.get((rate, replica), 0))
        parts = [part for part in (0.01, 0.25, 0.5, 1) if part <= share]
        if any(recall(rate, part, replica) is None for part in parts):
            return None
        return [
            {
                "step": 100 * part,
                "valid/macro_recall": recall(rate, part, replica) if part else 0.5,
                "shifted/valid_macro_recall": shifted and shifted(rate),
                "valid/recall": [0, 0],
                "train/accuracy": 0.9,
                "train/loss": [1 + abs(math.log(rate / 0.03)), 9],
            }
            for part in (0, *parts)
        ]

    return search(lambda rate, share, asked: [rows(rate, share, replica) for replica in asked], replicas), spent


def hill(top, rate):
    return 0.5 + 0.4 * math.exp(-(math.log10(rate / top) ** 2) / 2)


@pytest.mark.parametrize("top", [0.001, 0.018, 0.03, 0.055, 0.3, 1])
def test_the_top_of_a_hill_is_found_to_a_factor_of_two_for_a_third_of_a_full_grid(top):
    outcome, spent = searched(lambda rate, share, replica: hill(top, rate))
    assert outcome == (top, top, True) and sum(spent.values()) <= 0.35 * FULL_GRID
    rates = {rate for rate, _ in spent}
    assert any(1 < rate / top <= 2 for rate in rates) and any(1 < top / rate <= 2 for rate in rates)
    assert spent[top, 2] == spent[top, 3] == 1


def test_a_clear_winner_alone_runs_on_the_other_replicas():
    _, spent = searched(lambda rate, share, replica: hill(0.03, rate) + 0.05 * (rate == 0.03))
    assert {rate for rate, replica in spent if replica > 1} == {0.03}


def test_a_runner_up_within_noise_wins_if_the_other_replicas_prefer_it():
    def recall(rate, share, replica):
        return hill(0.085 if replica == 1 else 0.055, rate) + replica / 50

    assert searched(recall, replicas=[1])[0].rate == 0.1 and searched(recall)[0].rate == 0.055


@pytest.mark.parametrize("failure", [None, 0.5, 0.6], ids=["diverges", "stays at chance", "stalls"])
def test_a_rate_at_which_another_replica_fails_gives_way(failure):
    outcome, _ = searched(lambda rate, share, replica: failure if replica == 3 and rate > 0.1 else hill(0.3, rate))
    assert outcome.rate == 0.1


def test_a_first_replica_that_stalls_at_the_stable_rates_does_not_decide():
    def recall(rate, share, replica):
        return 0.75 if (replica == 1) == (rate > 0.04) and 0.01 < rate < 0.2 else 0.5

    assert searched(recall)[0].rate in (0.018, 0.03)


def test_the_scores_after_logit_adjustment_choose_their_own_rate():
    outcome, spent = searched(lambda rate, share, replica: hill(0.3, rate) - 0.05, lambda rate: hill(0.018, rate))
    assert outcome == (0.3, 0.018, True) and spent[0.018, 3] == 1


def test_a_slow_starter_that_ends_higher_wins():
    outcome, _ = searched(lambda rate, share, replica: hill(0.1 if share < 0.5 else 0.03, rate) - (1 - share) / 10)
    assert outcome.rate == 0.03


def test_a_leader_that_diverges_late_gives_way():
    assert (
        searched(lambda rate, share, replica: None if rate > 0.05 and share == 1 else hill(0.1, rate))[0].rate == 0.03
    )


@pytest.mark.parametrize("learns_from", [0.25, 1])
def test_the_luck_of_the_initial_weights_does_not_keep_the_search_among_rates_at_chance(learns_from):
    def recall(rate, share, replica):
        if share < 0.1:
            return 0.56 if rate == 0.03 else 0.5
        return hill(1, rate) if rate > 0.4 and share >= learns_from else 0.5

    assert searched(recall)[0].rate == 1


def test_the_search_ends_and_says_so_when_all_diverge_or_the_best_runs_away():
    assert searched(lambda rate, share, replica: None)[0].rate is None
    outcome, spent = searched(lambda rate, share, replica: 0.7 + math.log10(rate) / 50)
    assert outcome.rate == max(spent)[0] == 30 and not outcome.is_inside


@pytest.mark.parametrize("start", [0.03, 1, 4.9e-4, 3.5])
def test_no_step_of_the_ladder_is_above_two(start):
    assert all(1.5 < rate_at(start, rung + 1) / rate_at(start, rung) < 2 for rung in range(-12, 12))
