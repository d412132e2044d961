"""Clients that train side by side end where they would have ended in the network itself, one after the other."""

import federated
import pytest
import runs
from federated import bricks, close, flat, one_round
from torch import nn

import CodeBlocks
from pcngd.training.clients.sequential import Sequential
from pcngd.training.clients.stacked import Stacked

UNEVEN = {"clients": 6, "partition": "unequal:1", "participation": 0.7, "algorithm": "FedAvg"}
DROPPING = {"Architecture": "MLP:7x6", "DP": 0.3}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return runs.save_arrays(tmp_path_factory.mktemp("clients") / "images.npz", federated.COUNTS, shape=(2, 8, 6))


@pytest.fixture(autouse=True)
def own_networks(monkeypatch):
    chains = {
        "Strided": lambda: [
            *(nn.Conv2d(2, 4, 3, stride=2, groups=2, bias=False), nn.ReLU(inplace=True)),
            *(nn.Conv2d(4, 3, 3, padding="same", dilation=2), nn.Flatten()),
            *(nn.Tanh(), nn.Dropout(0.2, inplace=False), nn.Linear(18, 3)),
        ],
        "DropsInputs": lambda: [nn.Flatten(), nn.Dropout(0.5), nn.Linear(96, 3, bias=False)],
        "Reflecting": lambda: [nn.Conv2d(2, 1, 3, padding=1, padding_mode="reflect"), nn.Flatten(), nn.Linear(48, 3)],
        "DropsMaps": lambda: [nn.Conv2d(2, 1, 1), nn.Dropout(0.5), nn.Flatten(), nn.Linear(48, 3)],
        "LinearOnMaps": lambda: [nn.Linear(6, 1), nn.Flatten(), nn.Linear(16, 3)],
    }
    for name, layers in chains.items():
        monkeypatch.setitem(CodeBlocks.NETS, name, lambda spec, layers=layers: nn.Sequential(*layers()))


@pytest.mark.parametrize(
    "case",
    [
        {"Architecture": "CNN"},
        {"Architecture": "CNN", "algorithm": "SCAFFOLD", "weight_decay": 0.1, "precision": "fp32", "LR": 0.01},
        {"Architecture": "CNN", "algorithm": "FedProx", "prox_mu": 1, "local_rule": "SGD+O", "loss": "focal"},
        {"Architecture": "Strided", "local_steps": 3, "schedule": "inverse", "horizon": 9, "average_iterates": True},
        {"Architecture": "DropsInputs"},
        DROPPING,
        DROPPING | {"local_rule": "PCNSGD+O", "weight_decay": 0.1},
        DROPPING | {"algorithm": "FedPCN", "local_steps": 3},
        {"algorithm": "FedPCN", "local_steps": 3, "local_rule": "PCNSGD", "weight_decay": 0.1, "compress": "topk:0.5"},
        {"algorithm": "FedPCN", "Architecture": "DropsInputs", "local_rule": "GD", "clip": 0.5},
    ],
    ids=str,
)
def test_stacked_clients_end_where_the_plain_loop_does(images, case):
    stacked, plain = (bricks(images, **UNEVEN | case, engine=engine) for engine in ("auto", "loop"))
    assert isinstance(stacked._trainer.workers, Stacked) and isinstance(plain._trainer.workers, Sequential)
    start = flat(plain.model)
    for _ in range(3):
        one_round(stacked), one_round(plain)
    assert close(flat(stacked.model) - start, flat(plain.model) - start, 1e-4 if "precision" in case else 1e-10)
    assert stacked._trainer.tally.bytes_up == plain._trainer.tally.bytes_up


@pytest.mark.parametrize(
    "case",
    [
        *({"Architecture": name} for name in ("Reflecting", "DropsMaps", "LinearOnMaps")),
        {"Architecture": "CNN", "algorithm": "FedPCN"},
        {"Architecture": "CNN", "local_rule": "PCNSGD"},
        {"Architecture": "CNN", "BS": 10**5},
        {"algorithm": "FedPCN", "local_epochs": 2},
    ],
    ids=str,
)
def test_what_a_stack_cannot_do_or_hold_trains_one_client_at_a_time(images, case):
    assert isinstance(bricks(images, **UNEVEN | case)._trainer.workers, Sequential)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", [{"Architecture": "CNN"}, DROPPING, DROPPING | {"algorithm": "FedPCN"}], ids=str)
def test_on_another_device_a_stack_stays_there_and_equals_the_plain_loop(images, case, device):
    """Tensors on the meta device have no values, and refuse to mix with the CPU's."""
    params = images | UNEVEN | case | {"seed": 0, "BS": 5, "local_steps": 2, "precision": "fp64"}
    trainers = [runs.trainer_on(device, **params, engine=engine) for engine in ("auto", "loop")]
    for trainer in trainers:
        trainer.update(trainer.direction(trainer.draw_batch()))
    stacked, plain = (flat(trainer.model) for trainer in trainers)
    assert isinstance(trainers[0].workers, Stacked) and (stacked.is_meta or close(stacked, plain, 1e-8))
