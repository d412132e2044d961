"""GPUs that cannot be used, and faults between processes, with stand-ins for the card."""

import warnings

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


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("fault", "is_available", "listed_by"),
    [
        ("CUDA error: no kernel image is available", True, "device_count"),
        ("The NVIDIA driver on your system is too old", False, "device_count"),
        ("The NVIDIA driver on your system is too old", False, None),
        ("Error 804: forward compatibility was attempted", False, None),
        ("Torch not compiled with CUDA enabled", False, "_device_count_nvml"),
    ],
)
def test_a_card_that_cannot_run_is_refused_with_the_cause(card, fault, is_available, listed_by, device, monkeypatch):
    def answer():
        if listed_by is None:
            warnings.warn(f"CUDA initialization: {fault}", stacklevel=1)
        return is_available

    card.fault = fault
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", answer)
    for counter in ("device_count", "_device_count_nvml"):
        monkeypatch.setattr(torch.cuda, counter, lambda counter=counter: int(counter == listed_by))
    with pytest.raises(BadInput, match=f"{fault}.*--device cpu"):
        machine.set_up_machine(MachineOptions(device=device))
    assert machine.set_up_machine(MachineOptions(device="cpu")).device.type == "cpu"


def test_without_a_card_auto_takes_the_cpu(monkeypatch):
    for name, answer in {"is_available": False, "device_count": 0, "_device_count_nvml": -1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert machine.set_up_machine(MachineOptions()).device.type == "cpu"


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
