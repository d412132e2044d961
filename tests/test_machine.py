"""GPUs that cannot be used, and faults between processes, with stand-ins for the card."""

import pytest
import torch

from pcngd import machine
from pcngd.config.machine import MachineOptions
from pcngd.errors import BadInput, RunFailed


@pytest.fixture
def card(monkeypatch):
    """One that torch lists. Set `card.fault` to what its first kernel raises."""

    def ones(*shape, device):
        if ones.fault:
            raise RuntimeError(ones.fault)
        return torch.zeros(1)

    ones.fault = None
    stand_ins = {"is_available": True, "device_count": 1, "set_device": None, "get_device_name": "Old card"}
    for name, answer in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch, "ones", ones)
    machine._fault_of.cache_clear()
    yield ones
    machine._fault_of.cache_clear()


@pytest.mark.parametrize("fault", ["CUDA error: no kernel image is available", "The NVIDIA driver is too old"])
def test_a_card_that_cannot_run_is_refused_or_under_auto_passed_over_with_a_warning(card, fault, capsys):
    card.fault = fault
    with pytest.raises(BadInput, match=fault):
        machine.set_up_machine(MachineOptions(device="cuda"))
    assert machine.set_up_machine(MachineOptions()).device.type == "cpu" and fault in capsys.readouterr().err


def test_emulated_bf16_does_not_count(card):
    with pytest.raises(BadInput, match="has no bf16"):
        machine.set_up_machine(MachineOptions(precision="bf16"))


def test_with_more_processes_than_cards_the_first_one_refuses_too(card, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match="--nproc-per-node 1"):
        machine.set_up_machine(MachineOptions())


@pytest.mark.parametrize(
    ("error", "message"),
    [("[gloo/pair.cc] Connection closed by peer", "has died"), ("gloo: unsupported dtype", "unsupported dtype")],
)
def test_only_a_lost_peer_is_reported_as_one(error, message):
    with pytest.raises(RunFailed, match=message), machine.explain_lost_process(1):
        raise RuntimeError(error)


def test_a_small_step_takes_one_thread_unless_the_user_has_chosen(monkeypatch):
    torch.set_num_threads(2)
    try:
        with machine.threads_for(1e3):
            assert torch.get_num_threads() == 2
        monkeypatch.delenv("OMP_NUM_THREADS")
        for work, threads in ((1e3, 1), (1e9, 2)):
            with machine.threads_for(work):
                assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
