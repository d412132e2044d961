"""The search for a rate, on made-up curves whose best rate is known."""

import math

import pytest

from pcngd.cli.search import MOST_TRIALS, rate_at, search


def searched(recall, start=0.03):
    """`recall(rate, share)` is None where that rate has diverged by then."""
    spent = {}

    def trial(rate, share):
        spent[rate] = max(share, spent.get(rate, 0))
        scores = [recall(rate, part) if part else 0.5 for part in (0, 0.25, 0.5, 1) if part <= share]
        fit = {"valid/recall": [0, 0], "train/accuracy": 0.9, "train/loss": [1 / (1 + rate), 1]}
        return None if None in scores else [{"valid/macro_recall": score, **fit} for score in scores]

    return search(trial, start), spent


def hill(top, rate):
    return 0.5 + 0.4 * math.exp(-(math.log10(rate / top) ** 2) / 2)


@pytest.mark.parametrize("top", [0.001, 0.01, 0.03, 0.3, 1])
def test_the_top_of_a_hill_is_found_inside_the_grid_for_under_half_of_a_full_grid(top):
    outcome, spent = searched(lambda rate, share: hill(top, rate))
    assert outcome == (top, True) and min(spent) < top < max(spent) and sum(spent.values()) <= 9 / 2


def test_a_slow_starter_that_ends_higher_wins():
    assert searched(lambda rate, share: hill(0.1 if share < 0.5 else 0.03, rate) - (1 - share) / 10)[0] == (0.03, True)


def test_a_leader_that_diverges_late_gives_way():
    assert searched(lambda rate, share: None if rate > 0.05 and share == 1 else hill(0.1, rate))[0] == (0.03, True)


def test_while_all_are_at_chance_the_training_loss_leads_the_way():
    assert searched(lambda rate, share: None if rate > 1 else hill(0.3, rate) if share == 1 else 0.5)[0].rate == 0.3


def test_the_search_ends_and_says_so_when_all_diverge_or_the_best_runs_away():
    outcome, spent = searched(lambda rate, share: None)
    assert outcome.rate is None and len(spent) <= MOST_TRIALS
    outcome, spent = searched(lambda rate, share: 0.7 + math.log10(rate) / 50)
    assert outcome == (max(spent), False) and len(spent) == MOST_TRIALS


def test_the_ladder_keeps_to_round_rates():
    assert [rate_at(0.03, rung) for rung in range(-2, 3)] == [0.003, 0.01, 0.03, 0.1, 0.3]
    assert [rate_at(1, rung) for rung in range(-2, 3)] == [0.1, 0.3, 1, 3, 10]
