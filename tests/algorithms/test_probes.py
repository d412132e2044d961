"""The numbers by which an edit to an algorithm on clients or domains is noticed."""

import torch

import CodeBlocks
from pcngd.training.probes import probe_federated, probe_objective

PROBES = {"clients": probe_federated, "domains": probe_objective}


def probed(algorithm):
    return tuple(torch.cat([result.flatten() for result in PROBES[algorithm.kind](algorithm)]).tolist())


def test_probes_repeat_tell_all_algorithms_apart_and_leave_no_trace(capsys):
    algorithms = [entry for entry in CodeBlocks.definitions().algorithms().values() if entry.kind in PROBES]
    state = torch.get_rng_state()
    first = [probed(algorithm) for algorithm in algorithms]
    assert torch.equal(torch.get_rng_state(), state) and not any(capsys.readouterr())
    torch.manual_seed(1)
    assert [probed(algorithm) for algorithm in algorithms] == first and len(set(first)) == len(algorithms)
