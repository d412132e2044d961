"""The rules on clients equal their formulas, and keep the identities and bounds of their theory."""

import federated
import numpy as np
import pytest
import runs
import torch
from federated import after, bricks, close, flat, one_round, path
from torch import nn

import CodeBlocks
from pcngd.errors import BadInput
from pcngd.training.clients.sequential import Sequential
from pcngd.training.clients.stacked import Stacked

PARTITIONS = ["iid", "shards:2", "dirichlet:0.3", "dirichlet:1e-9", "unequal:2"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.save_arrays(tmp_path_factory.mktemp("clients") / "data.npz", federated.COUNTS)


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize("local_rule", ["SGD", "SGD+O", "GD", "PCNSGD", "PCNSGD+O"])
@pytest.mark.parametrize(
    "rule", [{"algorithm": "FedAvg", "local_epochs": 2}, {"algorithm": "LocalSGD", "local_steps": 3}]
)
def test_a_round_is_the_weighted_mean_of_the_clients_own_descents(data, rule, local_rule, engine):
    options = {"clients": 5, "partition": "unequal:1", "participation": 0.6, "weight_decay": 0.01}
    made = bricks(data, **rule, **options, local_rule=local_rule, engine=engine)
    assert isinstance(made._trainer.workers, Stacked if engine == "auto" else Sequential)
    for _ in range(2):
        start, planned = flat(made.model), one_round(made)
        ends = [path(made, start, job, [0.1] * 99, "PCN" in local_rule, 0.01)[0][-1] for job in planned.tasks]
        sizes = [made._trainer.clients.sizes[job.client] if "Avg" in rule["algorithm"] else 1 for job in planned.tasks]
        assert len(ends) == 3
        assert close(flat(made.model), sum(size * end for size, end in zip(sizes, ends, strict=True)) / sum(sizes))


def test_local_sgd_with_one_step_is_minibatch_sgd_which_applies_the_mean_gradient(data):
    made = bricks(data, algorithm="MinibatchSGD", clients=4)
    for _ in range(5):
        start, planned = flat(made.model), one_round(made)
        mean = torch.stack([path(made, start, job, [0])[1][0] for job in planned.tasks]).mean(0)
        assert close(flat(made.model), start - 0.1 * mean)
    assert torch.equal(flat(made.model), after(data, 5, algorithm="LocalSGD", local_steps=1, clients=4))


@pytest.mark.parametrize("rule", runs.RULES)
def test_one_client_is_its_local_rule_without_clients(data, rule):
    options = {"BS": 16, "LR": 0.02, "weight_decay": 0.01, "schedule": "cosine", "horizon": 20}
    alone = after(data, 4, algorithm="LocalSGD", clients=1, local_steps=3, local_rule=rule, **options)
    assert close(alone, after(data, 12, algorithm=rule, **options), 1e-8)


@pytest.mark.parametrize("partition", PARTITIONS)
@pytest.mark.parametrize(("rule", "central"), [("FedAvg", "GD"), ("FedPCN", "PCNGD")])
def test_one_whole_client_step_is_the_whole_set_rule_under_any_partition(data, partition, rule, central):
    options = {"BS": 1000, "momentum": 0.5, "weight_decay": 0.01}
    spread = after(data, 3, algorithm=rule, clients=7, partition=partition, **options)
    assert close(spread, after(data, 3, algorithm=central, **options))


def test_fedpcn_with_local_steps_normalises_each_class_summed_along_the_clients_paths(data):
    made = bricks(data, algorithm="FedPCN", clients=3, partition="shards:2", local_steps=3, local_lr=0.03)
    start, planned = flat(made.model), one_round(made)
    sums = torch.zeros(3, len(start), dtype=torch.float64)
    for job in planned.tasks:
        for weights, rows in zip(path(made, start, job, [0.03] * 3)[0], job.batches, strict=False):
            inputs, targets = federated.examples(made, rows)
            for label in targets.unique():
                own = targets == label
                sums[label] += own.sum() * federated.gradient(made.model, weights, inputs[own], targets[own])
    assert close(flat(made.model), start - 0.1 * (sums / sums.norm(dim=1, keepdim=True)).sum(0))


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_the_virtual_sequence_the_drift_bound_and_the_average_of_iterates(data, engine):
    shift, syncs, gap = 8, [1, 5, 6, 9, 12], 4
    options = {"algorithm": "LocalSGD", "clients": 4, "sync_steps": syncs[:-1], "steps": 12, "engine": engine}
    options |= {"partition": "shards:1", "schedule": "inverse", "horizon": shift}
    made, averaged = bricks(data, **options), bricks(data, **options, average_iterates=True)
    rates = [0.1 * shift / (shift + step) for step in range(12)]
    virtual, drifts, largest = [flat(made.model)], [], 0
    for end in syncs:
        start, planned = flat(made.model), one_round(made)
        one_round(averaged)
        assert planned.steps.stop == end
        paths, gradients = zip(
            *(path(made, start, job, rates[planned.steps.start :]) for job in planned.tasks), strict=True
        )
        for step, mean in zip(planned.steps, torch.stack(gradients).mean(0), strict=True):
            virtual.append(virtual[-1] - rates[step] * mean)
        assert close(flat(made.model), virtual[-1])
        drifts += torch.stack(paths).var(0, correction=0).sum(1)[1:].tolist()
        assert float(made._trainer.tally.drift) == pytest.approx(drifts[-1], rel=1e-8)
        largest = max(largest, float(torch.stack(gradients).norm(dim=2).max()))
    assert all(0 < drift <= 4 * (rate * largest * gap) ** 2 for drift, rate in zip(drifts, rates, strict=True))
    weights = torch.tensor([(shift + step) ** 2 for step in range(12)], dtype=torch.float64)
    assert close(flat(averaged.model), weights @ torch.stack(virtual[:-1]) / weights.sum())


def test_with_the_theorys_steps_the_error_falls_as_one_over_clients_times_steps(tmp_path):
    """The labels are noise, and every client holds the same examples."""
    rng, rows = np.random.default_rng(0), 512
    x, y = rng.normal(size=(rows, 24)) / 5, np.arange(rows) % 2
    inputs, targets, decay = torch.tensor(x), torch.tensor(y), 1.0

    def objective(model):
        return nn.functional.cross_entropy(model(inputs), targets) + decay / 2 * sum(
            parameter.square().sum() for parameter in model.parameters()
        )

    best = nn.Linear(24, 2).double()
    search = torch.optim.LBFGS(best.parameters(), max_iter=99, tolerance_change=0, tolerance_grad=1e-12)
    search.step(lambda: (search.zero_grad(), (value := objective(best)).backward(), value)[-1])
    np.savez(tmp_path / "noise.npz", x_train=np.tile(x, (200, 1)), y_train=np.tile(y, 200), x_test=x, y_test=y)

    def error(clients, steps):
        options = {"algorithm": "LocalSGD", "clients": clients, "local_steps": 4, "BS": 8, "weight_decay": decay}
        options |= {"schedule": "inverse", "horizon": 33, "LR": 4 / (decay * 33), "average_iterates": True}
        made = bricks({"Dataset": "Arrays", "DataFolder": tmp_path / "noise.npz"}, Architecture="Linear", **options)
        made.model.load_state_dict({f"layers.1.{key}": value for key, value in best.state_dict().items()})
        made._trainer.average.common = flat(made.model)  # from the optimum, only the variance's term is left
        for _ in range(steps // 4):
            one_round(made)
        return (objective(made.model) - objective(best)).item()

    few, more_clients, more_steps = error(2, 64), error(16, 64), error(2, 512)
    assert 3 < few / more_clients < 24 and 3 < few / more_steps < 24


class WithStatistics(CodeBlocks.Net):
    def __init__(self, spec):
        super().__init__(nn.BatchNorm1d(spec.shape[0], momentum=1.0), nn.Linear(spec.shape[0], spec.classes))


def test_floating_buffers_are_averaged_and_counted_and_integer_ones_are_not(data, monkeypatch):
    monkeypatch.setitem(CodeBlocks.NETS, "WithStatistics", WithStatistics)
    made = bricks(data, Architecture="WithStatistics", algorithm="FedAvg", clients=3, partition="shards:1", BS=99)
    one_round(made)
    norm = made.model.layers[0]
    assert close(norm.running_mean, federated.examples(made, range(63))[0].mean(0)) and norm.num_batches_tracked == 0
    assert made._trainer.tally.bytes_up == 3 * 8 * (len(flat(made.model)) + 8)
    for options, words in [({"clip": 1, "noise": 1}, "would not hide"), ({"clients": 40}, "batch of one")]:
        with pytest.raises(BadInput, match=words):
            bricks(data, Architecture="WithStatistics", algorithm="FedAvg", **options)


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_a_small_weight_decay_is_not_rounded_away_in_fp32(data, engine):
    options = {"algorithm": "LocalSGD", "local_steps": 20, "LR": 1e-3, "precision": "fp32", "engine": engine}
    plain, decayed = (after(data, 1, **options, clients=2, weight_decay=decay).double() for decay in (0, 2e-5))
    assert (plain - decayed) @ plain / (plain @ plain) == pytest.approx(20 * 1e-3 * 2e-5, rel=0.5)


@pytest.mark.parametrize("twist", [lambda x, y: y + x, lambda x, y: y.mul_(2), lambda x, y: nn.functional.gelu(y)])
def test_a_perceptron_with_a_forward_of_its_own_is_not_stacked(data, monkeypatch, twist):
    class Twisted(CodeBlocks.Net):
        def __init__(self, spec):
            super().__init__(nn.Linear(4, 4), nn.Linear(4, spec.classes))

        def forward(self, inputs):
            return self.layers[1](twist(inputs, self.layers[0](inputs)))

    monkeypatch.setitem(CodeBlocks.NETS, "Twisted", Twisted)
    options = {"Architecture": "Twisted", "BS": 99}
    assert close(after(data, 2, algorithm="FedAvg", clients=3, **options), after(data, 2, algorithm="GD", **options))


def test_the_result_does_not_depend_on_the_order_in_which_clients_answer(data):
    options = {"algorithm": "FedAvg", "clients": 5, "compress": "randk:0.5", "Architecture": "MLP:8", "DP": 0.3}
    made = bricks(data, **options)
    for _ in range(2):
        planned = made.draw_batch()
        planned.tasks.reverse()
        made.update(made.direction(planned))
    assert close(flat(made.model), after(data, 2, **options))


@pytest.mark.parametrize("architecture", ["CNN", "ResNet32", "MLP:20x10"])
@pytest.mark.parametrize(("rule", "central"), [("FedAvg", "GD"), ("FedPCN", "PCNGD")])
def test_any_network_serves(tmp_path, architecture, rule, central):
    images = runs.save_arrays(tmp_path / "images.npz", (5, 3), shape=(1, 8, 8))
    options = {"Architecture": architecture, "BS": 99, "GF": 8}
    assert close(after(images, 1, algorithm=rule, clients=2, **options), after(images, 1, algorithm=central, **options))
