"""The batch rules, as their formulas stand, on CIFAR-10 at R = 100 and on CIFAR-100's 20 superclasses."""

from typing import Any

from experiments.study import Arm, Study

FIRST_GUESS = {"SGD": 0.03, "SGD+O": 0.03, "PCNSGD": 0.05, "PCNSGD+O": 0.05, "PCNSGD+R": 0.03}


def long_tailed_cifar10(small: bool) -> dict[str, Any]:
    """With BS 120, every rule's batches hold 118 to 122 examples, so equal steps see equal numbers of them."""
    common = {"Dataset": "CIFAR10", "Architecture": "CNN", "imbalance": 100, "BS": 120}
    if small:
        return common | {"majority": 1000, "steps": 400, "measurements": 6, "gradient_sample": 0}
    return common | {"steps": 20_000, "measurements": 60}


def arms(small: bool) -> list[Arm]:
    cifar10 = long_tailed_cifar10(small)
    superclasses = cifar10 | {"Dataset": "CIFAR100", "classes": "superclasses", "imbalance": 22}
    found = []
    for rule, guess in FIRST_GUESS.items():
        params = {"algorithm": rule, "LR": guess, **({"refresh": 20} if rule == "PCNSGD+R" else {})}
        found.append(Arm("match", cifar10 | params))  # these are also the match's first contestants
        if rule in ("SGD", "SGD+O", "PCNSGD+O") or not small:
            found.append(Arm("superclasses", superclasses | params))
    return found


if __name__ == "__main__":
    study = Study(__doc__)
    study.run(arms(study.small))
