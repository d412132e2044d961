"""Arjovsky et al.'s recipe on Colored MNIST, for IRM and for ERM. Its settings were tuned on the test domain."""

from typing import Any

from experiments.study import Arm, Study

FOLDER = "irm-recipe"
L2 = 1.108e-3  # the weight of ‖x‖², whose gradient is 2x


def arms(small: bool) -> list[Arm]:
    params: dict[str, Any] = {"Dataset": "ColoredMNIST", "train_domains": "0.1,0.2", "test_domains": "0.9"}
    params |= {"subsample": True, "domain_size": 25_000, "Architecture": "MLP:64x64" if small else "MLP:390x390"}
    params |= {"whole_set": True, "optimizer": "adam", "LR": 4.9e-4, "weight_decay": 2 * L2, "steps": 501}
    params |= {"measure_every": 50, "gradient_sample": 0}
    irm = {"algorithm": "IRM", "irm_weight": 91_257, "irm_warmup": 190}
    return [Arm(FOLDER, params | rule, tuned=False) for rule in (irm, {"algorithm": "ERM"})]


if __name__ == "__main__":
    study = Study(__doc__, short_runs=True)
    study.run(arms(study.small))
