"""Partitions, batches, selection, compression, devices and privacy, each against its definition."""

import math

import federated
import numpy as np
import pytest
import runs
import torch
from federated import after, bricks, close, flat, one_round
from hypothesis import given, settings
from hypothesis import strategies as st

from pcngd.data.samplers import oversampled, proportional
from pcngd.training.clients.batches import PADDING, ClientBatches
from pcngd.training.clients.compression import Channel, Quantised, RandomK, TopK
from pcngd.training.clients.partition import PARTITIONS
from pcngd.training.clients.privacy import clipped
from pcngd.training.clients.selection import inclusion_chances, systematic_sample

LABELS = np.repeat(np.arange(10), 600)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.save_arrays(tmp_path_factory.mktemp("clients") / "data.npz", federated.COUNTS)


def holdings(kind, clients, value):
    counts = np.zeros((clients, 10), int)
    np.add.at(counts, (PARTITIONS[kind](LABELS, clients, value, np.random.default_rng(0)), LABELS), 1)
    assert counts.sum() == len(LABELS)
    return counts


def test_partitions_have_the_shapes_that_their_names_promise():
    assert set(holdings("iid", 7, 0).sum(1)) == {857, 858} and holdings("iid", 7, 0).min() > 50
    assert set(holdings("shards", 100, 2).ravel()) == {0, 30, 60} and set(holdings("shards", 100, 2).sum(1)) == {60}
    assert np.log(holdings("unequal", 100, 1).sum(1)).std() == pytest.approx(1, abs=0.2)
    assert holdings("unequal", 100, 100).sum(1).min() == 1
    for alpha in (0.1, 1, 10):  # a Dirichlet's variance
        assert (holdings("dirichlet", 50, alpha) / 600).var() == pytest.approx(49 / 2500 / (50 * alpha + 1), rel=0.25)
    for alpha in (1e-5, 1e-300, 5e-324):
        assert holdings("dirichlet", 50, alpha).max(0).tolist() == [600] * 10


@settings(max_examples=40)
@given(st.lists(st.integers(0, 20), min_size=2, max_size=4).filter(any), st.integers(1, 30), st.integers(0, 2**63 - 1))
def test_a_clients_epoch_holds_each_example_once_however_its_steps_are_asked_for(counts, size, seed):
    share, labels = 7 + 3 * np.arange(sum(counts)), np.repeat(np.arange(len(counts)), counts)
    batches = ClientBatches([share, share], np.array([counts, counts]), [0, 1], proportional, size, seed)
    rows, steps = batches.epochs(1, range(3)), math.ceil(len(share) / size)
    assert rows.shape[0] == 3 * steps and rows.shape[1] <= size
    assert all(sorted(epoch[epoch != PADDING]) == share.tolist() for epoch in np.split(rows, 3))
    assert np.array_equal(np.concatenate([batches.steps(1, range(t, t + 1)) for t in range(3 * steps)]), rows)
    assert np.array_equal(batches.steps(1, range(1, 3 * steps)), rows[1:])
    even = ClientBatches([share, share], np.array([counts, counts]), [0, 1], oversampled, size, seed).epochs(
        1, range(1)
    )
    assert set(even.ravel()) == set(share)
    assert all(len(set(np.bincount(labels[(batch - 7) // 3])) - {0}) == 1 for batch in even)


def test_a_clients_shuffle_is_uniform():
    batches = ClientBatches([np.arange(4)] * 2, np.array([[4], [4]]), [0, 1], proportional, 1, 0)
    _, counts = np.unique(batches.epochs(0, range(12_000)).reshape(-1, 4), axis=0, return_counts=True)
    assert len(counts) == 24 and abs(counts - 500).max() < 80


def test_selection_by_size_draws_each_client_with_its_chance():
    chances, rng = inclusion_chances(np.array([100, 0, 10, 5, 3, 2]), 3), np.random.default_rng(0)
    assert chances == pytest.approx([1, 0, 1, 0.5, 0.3, 0.2])
    draws = np.array([systematic_sample(chances, rng) for _ in range(4000)])
    assert draws.shape == (4000, 3) and np.bincount(draws.ravel()) / 4000 == pytest.approx(chances, abs=0.025)


def test_selection_by_size_does_not_count_a_large_client_twice(data):
    made = bricks(data, algorithm="FedAvg", clients=6, partition="unequal:0.4", participation=0.33, selection="size")
    assert list(one_round(made).shares.values()) == pytest.approx([0.5, 0.5])


def test_selection_by_loss_keeps_the_worst_candidates_and_pays_for_asking_all(data):
    options = {"clients": 9, "partition": "shards:1", "participation": 0.22, "selection": "loss", "candidates": 5}
    made = bricks(data, algorithm="FedAvg", **options)
    planned, shares = made.draw_batch(), made._trainer.clients.rows

    def loss(client):
        inputs, targets = federated.examples(made, shares[client])
        return torch.nn.functional.cross_entropy(made.model(inputs), targets).item()

    assert set(planned.shares) == set(sorted(planned.contacted, key=loss)[-2:]) and len(planned.contacted) == 5
    assert planned.bytes_down == 5 * 8 * len(flat(made.model))


def round_trips(codec, vector, count):
    rng = np.random.default_rng(1)
    return np.array([codec.decode(codec.encode(vector, rng), len(vector), vector.dtype) for _ in range(count)])


@pytest.mark.parametrize("codec", [RandomK(0.2), Quantised(2), Quantised(5), Quantised(16)])
@pytest.mark.parametrize("length", [5, 600])
def test_random_codecs_are_unbiased_and_within_their_error_bounds(codec, length):
    vector = np.random.default_rng(0).standard_t(3, length)
    errors = round_trips(codec, vector, 1500) - vector
    relative = np.square(errors).sum(1).mean() / np.square(vector).sum()
    assert np.square(errors.mean(0)).sum() / np.square(vector).sum() < 4 * relative / 1500
    if isinstance(codec, RandomK):
        assert relative == pytest.approx(1 / 0.2 - 1, rel=0.1)
    else:
        assert relative <= min(length / codec.levels**2, math.sqrt(length) / codec.levels)


def test_messages_are_as_long_as_their_content_and_zero_stays_zero():
    vector, rng = np.zeros(1000, np.float32), np.random.default_rng(0)
    sizes = {TopK(0.07): 70 * 4 + math.ceil(70 * 10 / 8), RandomK(0.07): 8 + 70 * 4, Quantised(3): 2 * 4 + 375}
    for codec, size in sizes.items():
        assert len(codec.encode(vector, rng)) == size and not round_trips(codec, vector, 1).any()


def test_top_k_sends_the_largest_and_error_feedback_loses_nothing():
    vectors = torch.randn(20, 50, dtype=torch.float64)
    channel = Channel("topk:0.1", vectors[0])
    received = torch.cat([channel.receive(channel.send(vector[None], [(4, 0)], [0])) for vector in vectors])
    assert torch.equal(received[0], vectors[0] * (vectors[0].abs() >= vectors[0].abs().sort().values[-5]))
    assert (received[0] - vectors[0]).square().sum() <= 0.9 * vectors[0].square().sum()
    assert close(received.sum(0) + channel.unsent[4, 0], vectors.sum(0))


@pytest.mark.parametrize("rule", ["FedAvg", "FedPCN"])
def test_codecs_that_keep_everything_change_nothing(data, rule):
    options = {"algorithm": rule, "clients": 4, "participation": 0.5}
    assert close(after(data, 3, **options, compress="topk:1", compress_down="randk:1"), after(data, 3, **options))


def test_bytes_follow_the_messages_and_a_client_catches_up_on_what_it_missed(data):
    made = bricks(
        data, algorithm="FedAvg", clients=6, participation=0.33, compress="randk:0.1", compress_down="topk:0.2"
    )
    length, last_seen, down = len(flat(made.model)), {}, 0
    kept = math.ceil(length / 5)
    for number in range(12):
        before, planned = flat(made.model), one_round(made)
        assert kept / 2 < (flat(made.model) != before).sum() <= kept
        for client in planned.shares:
            down += min(8 * length, (number - last_seen.get(client, -99)) * (8 * kept + math.ceil(11 * kept / 8)))
            last_seen[client] = number
    assert made._trainer.tally.bytes_down == down
    assert made._trainer.tally.bytes_up == 24 * (8 + 8 * math.ceil(length / 10))


def test_fedpcn_pays_for_the_classes_that_a_client_holds(data):
    made = bricks(data, algorithm="FedPCN", clients=7, partition="shards:1", BS=99)
    one_round(made)
    held = np.count_nonzero(made._trainer.clients.counts)
    assert held == 9 and made._trainer.tally.bytes_up == held * (8 * len(flat(made.model)) + 4)


def test_a_round_lasts_as_long_as_its_slowest_client_or_until_the_deadline(data):
    options = {"algorithm": "FedAvg", "clients": 9, "client_speed": 2, "bandwidth": 1e4, "device_spread": 1}
    made = bricks(data, **options)
    devices, size = made._trainer.planner.devices, 8 * len(flat(made.model))
    needed = 7 / devices.speed + 2 * size / devices.bandwidth
    assert one_round(made).seconds == pytest.approx(needed.max()) and needed.std() > 1
    hurried = bricks(data, **options, deadline=np.sort(needed)[3:5].mean())
    planned = one_round(hurried)
    assert set(planned.shares) == set(np.argsort(needed)[:4]) and planned.seconds == np.sort(needed)[3:5].mean()
    assert (hurried._trainer.tally.bytes_up, hurried._trainer.tally.bytes_down) == (4 * size, 9 * size)


def test_clients_fail_at_their_rate_and_a_round_with_no_survivor_changes_nothing(data):
    made = bricks(data, algorithm="FedAvg", clients=2, failure_rate=0.7, momentum=0.9, weight_decay=0.1, BS=99)
    answered = []
    for _ in range(150):
        before = flat(made.model)
        answered.append(len(one_round(made).tasks))
        assert torch.equal(flat(made.model), before) == (answered[-1] == 0)
    assert np.mean(answered) / 2 == pytest.approx(0.3, abs=0.07)


def test_each_update_is_clipped_before_the_mean(data):
    made = bricks(data, algorithm="LocalSGD", clients=4, partition="shards:1", local_steps=2, clip=0.3)
    start, planned = flat(made.model), one_round(made)
    changes = torch.stack([federated.path(made, start, job, [0.1] * 2)[0][-1] - start for job in planned.tasks])
    norms = changes.norm(dim=1, keepdim=True)
    assert norms.min() < 0.3 < norms.max()
    assert close(flat(made.model), start + (changes * (0.3 / norms).clamp(max=1)).mean(0))


def test_fedpcn_clips_all_of_a_clients_classes_together():
    vectors = torch.tensor([[3.0, 0], [0, 4], [0.1, 0]])
    assert torch.allclose(clipped(vectors, [4, 4, 7], 1), torch.tensor([[0.6, 0], [0, 0.8], [0.1, 0]]))


def test_the_poll_for_losses_keeps_to_the_deadline(data):
    options = {"clients": 9, "participation": 0.33, "selection": "loss", "device_spread": 2}
    assert one_round(bricks(data, algorithm="FedAvg", **options)).seconds > 0.2
    assert one_round(bricks(data, algorithm="FedAvg", **options, deadline=0.05)).seconds <= 0.1
    assert not one_round(bricks(data, algorithm="FedAvg", **options, deadline=1e-9)).tasks


def test_a_local_rules_whole_set_passes_take_simulated_time(data):
    options = {"algorithm": "LocalSGD", "clients": 3, "local_steps": 5, "refresh": 2, "client_speed": 1}
    plain, projecting = (bricks(data, **options, local_rule=rule).draw_batch() for rule in ("PCNSGD", "PCNSGD+R"))
    assert projecting.seconds - plain.seconds == pytest.approx(3 * 21)


@pytest.mark.parametrize("local_rule", ["SGD", "PCNSGD+O", "GD"])
@pytest.mark.parametrize("rule", ["LocalSGD", "FedAvg"])
def test_an_epoch_is_as_many_examples_as_the_training_set_holds(data, rule, local_rule):
    made = bricks(data, algorithm=rule, local_rule=local_rule, clients=4, BS=14, partition="dirichlet:1")
    seen = sum(one_round(made).examples for _ in range(12))
    assert 12 / made._trainer.steps_per_epoch == pytest.approx(seen / 63, rel=0.02)
