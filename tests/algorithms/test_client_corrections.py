"""FedProx and SCAFFOLD against plain loops, and against their theory."""

import federated
import pytest
import runs
import torch
from federated import after, bricks, close, examples, flat, gradient, one_round

from pcngd.errors import BadInput

SKEWED = {"clients": 5, "partition": "unequal:1", "participation": 0.6, "failure_rate": 0.2, "local_epochs": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.save_arrays(tmp_path_factory.mktemp("clients") / "data.npz", federated.COUNTS)


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_fedprox_without_its_pull_is_fedavg(data, engine):
    plain = after(data, 3, algorithm="FedAvg", engine=engine, **SKEWED)
    assert torch.equal(after(data, 3, algorithm="FedProx", prox_mu=0, engine=engine, **SKEWED), plain)


@pytest.mark.parametrize("decay", [0, 0.05])
@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize("algorithm", ["FedProx", "SCAFFOLD"])
def test_rounds_equal_a_plain_loop(data, algorithm, engine, decay):
    made = bricks(data, algorithm=algorithm, prox_mu=0.7, engine=engine, weight_decay=decay, **SKEWED)
    sizes, x = torch.from_numpy(made._trainer.clients.sizes).double(), flat(made.model)
    own = torch.zeros(5, len(x), dtype=torch.float64)
    for _ in range(5):
        c, ends, tasks = sizes @ own / sizes.sum(), {}, one_round(made).tasks
        for task in tasks:
            y, k = x, task.client
            for rows in task.batches:
                correction = 0.7 * (y - x) if algorithm == "FedProx" else c - own[k]
                y = y - 0.1 * (gradient(made.model, y, *examples(made, rows)) + decay * y + correction)
            ends[k], own[k] = y, own[k] - c + (x - y) / (0.1 * len(task.batches))
        x = sum(sizes[k] * y for k, y in ends.items()) / sizes[list(ends)].sum() if ends else x
        assert close(flat(made.model), x)


@pytest.mark.parametrize("codec", [None, "topk:0.5", "randk:0.3", "quantize:2"])
def test_on_clients_with_different_quadratics_scaffold_reaches_the_optimum_and_fedavg_does_not(data, codec):
    options = {"Architecture": "Linear", "clients": 3, "partition": "shards:1", "local_rule": "GD", "local_steps": 5}
    errors = {}
    for name in ("FedAvg", "SCAFFOLD"):
        made = bricks(data, algorithm=name, LR=0.08, compress=codec, **options)
        workers = made._trainer.workers
        workers.loss = lambda logits, targets: (logits - torch.eye(3)[targets]).square().sum(1) / 2
        for _ in range(220):
            one_round(made)
        inputs, targets = examples(made, range(63))
        design = torch.cat([inputs, torch.ones(63, 1)], 1)[:, 1:]
        best = design @ torch.linalg.lstsq(design, torch.eye(3).double()[targets]).solution
        errors[name] = float((made.model(inputs).detach() - best).norm() / best.norm())
    assert errors["SCAFFOLD"] < 2e-3 and errors["FedAvg"] > 10 * errors["SCAFFOLD"], errors


@pytest.mark.parametrize("codec", [None, "topk:0.2", "quantize:3"])
def test_scaffold_sends_twice_the_bytes_and_its_mean_stays_that_of_the_clients_that_took_part(data, codec):
    options = {"clients": 20, "participation": 0.1, "compress": codec, "compress_down": codec}
    plain, made = (bricks(data, algorithm=name, **options) for name in ("FedAvg", "SCAFFOLD"))
    seen = {task.client for _ in range(4) for task in (one_round(plain), one_round(made))[1].tasks}
    trainer = made._trainer
    assert set(trainer.states.by_client) == seen and len(seen) <= 8
    assert close(
        trainer.states.mean, sum(trainer.clients.sizes[k] * own for k, own in trainer.states.by_client.items()) / 63
    )
    for way in ("bytes_up", "bytes_down"):
        assert getattr(trainer.tally, way) == 2 * getattr(plain._trainer.tally, way)


def test_scaffold_is_refused_where_its_states_cannot_fit_or_noise_would_not_cover_them(data, monkeypatch):
    with pytest.raises(BadInput, match="would not hide"):
        bricks(data, algorithm="SCAFFOLD", clip=1, noise=1)
    monkeypatch.setattr("pcngd.machine.Machine.memory", lambda self: 2 * 10**5)
    bricks(data, algorithm="SCAFFOLD", clients=50, participation=0.02, rounds=3)
    with pytest.raises(BadInput, match="each of up to 50 clients"):
        bricks(data, algorithm="SCAFFOLD", clients=50)


def test_a_candidate_that_is_not_chosen_is_sent_the_model_and_not_scaffolds_mean(data):
    made = bricks(data, algorithm="SCAFFOLD", clients=10, participation=0.2, selection="loss", candidates=5)
    one_round(made)
    assert made._trainer.tally.bytes_down == (5 + 2) * flat(made.model).nbytes


def test_a_pull_beyond_all_range_ends_the_run_as_diverged(tmp_path, data):
    runs.run(tmp_path, status=1, algorithm="FedProx", prox_mu=1e300, local_steps=4, rounds=2, **data)
