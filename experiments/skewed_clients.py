"""Imbalanced classes on skewed clients: FedAvg against FedPCN, and against a per-class rule on each client."""

from typing import Any

from experiments.study import Arm, Study


def arms(small: bool) -> list[Arm]:
    problem: dict[str, Any] = {"imbalance": 100, "clients": 20, "partition": "dirichlet:0.3", "participation": 0.5}
    problem |= {"gradient_sample": 0, "measurements": 8}
    if small:
        problem |= {"Dataset": "MNIST", "Architecture": "MLP:200x200", "rounds": 100}
    else:
        problem |= {"Dataset": "CIFAR10", "Architecture": "CNN", "rounds": 1000}
    # Either way, a client sees about as many examples in a round as the average client holds.
    local = problem | {"algorithm": "FedAvg", "local_steps": 15, "BS": 50, "LR": 0.1}
    contestants = [
        local,
        local | {"loss": "balanced-softmax"},
        local | {"local_rule": "SGD+O"},
        local | {"local_rule": "PCNSGD+O", "LR": 0.0033},
        problem | {"algorithm": "FedPCN", "BS": 750, "LR": 0.1},
    ]
    return [Arm("skewed-clients", params) for params in contestants]


if __name__ == "__main__":
    study = Study(__doc__, short_runs=True)
    study.run(arms(study.small))
