"""The standard long-tail recipe, for a GPU: ResNet-32 for 200 epochs on CIFAR-10 at R = 100.

The small size only checks that the script runs.
"""

from typing import Any

from experiments.match import BASELINE_LOSSES
from experiments.study import Arm, Study

STEPS = 200 * 97  # 12,406 examples at BS 128; the oversampled rules get the same number of steps


def arms(small: bool) -> list[Arm]:
    recipe = {"Dataset": "CIFAR10", "Architecture": "ResNet32", "imbalance": 100, "BS": 128, "GF": 8, "LR": 0.1}
    recipe |= {"momentum": 0.9, "weight_decay": 2e-4, "schedule": "step", "augment": "crop+flip", "steps": STEPS}
    if small:
        recipe |= {"classes": "0,1", "majority": 200, "steps": 2, "measurements": 0, "gradient_sample": 0}
    contestants: list[dict[str, Any]] = [
        {"algorithm": "SGD", "loss": loss} for loss in ["cross-entropy", *BASELINE_LOSSES]
    ]
    contestants += [{"algorithm": "SGD+O"}, {"algorithm": "PCNSGD", "LR": 0.03}, {"algorithm": "PCNSGD+O", "LR": 0.03}]
    return [Arm("resnet32", recipe | entry, replicas=1 if small else 3, tuned=not small) for entry in contestants]


if __name__ == "__main__":
    study = Study(__doc__)
    study.run(arms(study.small))
