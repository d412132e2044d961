"""What an algorithm on clients or domains computes on a tiny fixed problem, in fp64.

A stored run keeps a digest of these numbers. So an edit to the algorithm is noticed, and a refactoring is not.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn

from pcngd import seeds
from pcngd.algorithms.domain import DomainBatch, DomainRun, Objective
from pcngd.algorithms.federated import EPOCHS, ONE_STEP, STEPS, Clients, Federated
from pcngd.gradients.gradient import cross_entropy

PROBED_STEPS = (0, 1, 10**9)  # within any warm-up, and after it


def probe_federated(prototype: Federated) -> list[Tensor]:
    algorithm = deepcopy(prototype)
    algorithm.start()
    flags = [algorithm.by_size, algorithm.sends_class_gradients, algorithm.has_client_state]
    flags += [algorithm.works_for == length for length in (ONE_STEP, STEPS, EPOCHS)]
    clients = Clients(_numbers(2, 5, phase=0), _numbers(5, phase=1), _numbers(2, 5, phase=2), _numbers(5, phase=3))
    algorithm.correct(clients, 0.1)
    results = [torch.tensor(flags, dtype=torch.float64), clients.weights.clone()]
    if algorithm.has_client_state:
        results.append(algorithm.state_change(clients, _numbers(2, 1, phase=4).abs()))
    if algorithm.sends_class_gradients:
        results.append(algorithm.direction_from_classes(_numbers(3, 5, phase=5), torch.tensor([5, 2, 1])))
    else:
        results.append(algorithm.server_direction(_numbers(1, 5, phase=5), 0.1))
    return results


@torch.enable_grad()
def probe_objective(prototype: Objective) -> list[Tensor]:
    """For each probed step, on batches and on the whole set: the gradient that it descends, and any restart."""
    weights = [_numbers(4, 3, phase=1).requires_grad_(), _numbers(3, 2, phase=2).requires_grad_()]
    batch = DomainBatch(_numbers(12, 4, phase=0), torch.arange(12) * 3 // 4 % 2, sizes=(4, 4, 4))

    def logits_and_features(inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = (inputs @ weights[0]).tanh()
        return features @ weights[1], features

    results: list[Tensor] = []
    for takes_whole_set in (False, True):
        objective = deepcopy(prototype)
        objective.run = DomainRun(
            logits=lambda inputs: logits_and_features(inputs)[0],
            logits_and_features=logits_and_features,
            loss=cross_entropy,
            counts=torch.tensor(batch.sizes, dtype=torch.float64),
            feature_width=3,
            budget=0,
            seed=0,
            takes_whole_set=takes_whole_set,
        )
        with seeds.kept_as_they_are():
            objective.start()
        modules = nn.ModuleList(value for value in vars(objective).values() if isinstance(value, nn.Module))
        for parameter in modules.double().parameters():  # torch's random numbers may change between its versions
            parameter.detach().copy_(_numbers(*parameter.shape, phase=3))
        for step in PROBED_STEPS:
            value = objective.value(batch, step) * objective.scale(step)
            results += torch.autograd.grad(value, weights, materialize_grads=True)
            results.append(torch.tensor([objective.restarts_optimiser(step)], dtype=torch.float64))
    return results


def _numbers(*shape: int, phase: int) -> Tensor:
    """Irregular, between −1 and 1, and the same on any machine."""
    places = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (places * (places + 2) + phase + 0.5).sin().view(shape)
