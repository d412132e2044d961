"""The seven rules on two classes of CIFAR-10, at 7:1 and at 60:1."""

from typing import Any

from experiments.study import Arm, Study

PROBLEMS = {
    "two-classes-7": {"classes": "automobile,truck", "imbalance": 7},
    "two-classes-60": {"classes": "2+3+4+5+6+7,0+1+8+9", "imbalance": 60},  # animals against vehicles
}
BATCH_RULES = {"SGD": 0.02, "SGD+O": 0.02, "PCNSGD": 0.1, "PCNSGD+O": 0.1, "PCNSGD+R": 0.1}  # first guesses at LR
# The two classes' unit gradients are nearly opposite, so their sum is short and PCNGD wants a large LR.
WHOLE_SET_RULES = {"GD": 0.02, "PCNGD": 1.0}
SMALL_STEP = 1e-3  # the theory is about small steps
EVERY_EXAMPLE = 50_000


def arms(small: bool) -> list[Arm]:
    batch_arms, whole_set_arms = [], []
    for folder, problem in PROBLEMS.items():
        common: dict[str, Any] = {"Dataset": "CIFAR10", "Architecture": "CNN", **problem}
        common |= {"majority": 1000, "measurements": 10} if small else {"measurements": 60}
        for rule, guess in BATCH_RULES.items():
            params = common | {"algorithm": rule, "LR": guess, "BS": 64, "steps": 300 if small else 20_000}
            # p_l needs the whole set's gradients. On 2 cores, only the rule that a claim asks about pays for them.
            params["gradient_sample"] = EVERY_EXAMPLE if rule == "PCNSGD" or not small else 0
            batch_arms.append(Arm(folder, params | ({"refresh": 10} if rule == "PCNSGD+R" and small else {}), 5))
        for rule, guess in WHOLE_SET_RULES.items():
            params = common | {"algorithm": rule, "BS": 256, "gradient_sample": EVERY_EXAMPLE}
            first_steps = {"LR": SMALL_STEP, "steps": 5 if small else 100, "measure_every": 1}
            whole_set_arms.append(Arm(f"{folder}-small-steps", params | first_steps, 5, tuned=False))
            whole_set_arms.append(
                Arm(f"{folder}-whole-set", params | {"LR": guess, "steps": 100 if small else 3000}, 5)
            )
    return batch_arms + whole_set_arms + recovery_arms(small)


def recovery_arms(small: bool) -> list[Arm]:
    """How long SGD's drop lasts. Only the ratio changes: the classes and the learning rate stay."""
    params: dict[str, Any] = {"Dataset": "CIFAR10", "Architecture": "CNN", "classes": "automobile,truck"}
    params |= {"algorithm": "SGD", "LR": 0.02, "BS": 64, "gradient_sample": 0}
    params |= {"majority": 1000, "steps": 1500, "measurements": 20} if small else {"steps": 20_000, "measurements": 60}
    return [Arm(f"two-classes-{ratio}-recovery", params | {"imbalance": ratio}, 5, tuned=False) for ratio in (7, 60)]


if __name__ == "__main__":
    study = Study(__doc__)
    study.run(arms(study.small))
