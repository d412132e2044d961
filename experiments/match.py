"""The batch rules against SGD with the long-tail losses, on CIFAR-10 at R = 100."""

from typing import Any

from experiments import many_classes
from experiments.study import Arm, Study

BASELINE_LOSSES = ["inverse-frequency", "effective-number", "focal", "balanced-softmax"]
# The second round gives every contestant these.
EXTRAS = {"momentum": 0.9, "schedule": "cosine", "augment": "crop+flip"}
TIMED_STEPS = 100


def arms(small: bool) -> list[Arm]:
    problem = many_classes.long_tailed_cifar10(small)
    first_round = [arm for arm in many_classes.arms(small) if arm.folder == "match"]
    first_round += [Arm("match", problem | {"algorithm": "SGD", "loss": loss, "LR": 0.03}) for loss in BASELINE_LOSSES]
    late_switch = {"first_rule": "SGD", "first_steps": problem["steps"] * 3 // 5}
    contestants: list[dict[str, Any]] = [
        {"algorithm": "SGD", "loss": "balanced-softmax"},
        {"algorithm": "SGD+O"},
        {"algorithm": "PCNSGD+O"},
        {"algorithm": "PCNSGD+O", "loss": "logit-adjustment:0.25"},
        {"algorithm": "PCNSGD+O", **late_switch},
    ]
    if not small:
        contestants += [{"algorithm": "SGD", "loss": loss} for loss in ["cross-entropy", *BASELINE_LOSSES[:-1]]]
        contestants += [{"algorithm": "PCNSGD"}, {"algorithm": "PCNSGD+R", "refresh": 20}]
    return first_round + [Arm("match-extras", problem | EXTRAS | {"LR": 0.01} | entry) for entry in contestants]


if __name__ == "__main__":
    study = Study(__doc__)
    contestants = arms(study.small)
    # Runs side by side slow each other down, so each contestant is timed alone, over a short run.
    for arm, rate in zip(contestants, study.run(contestants), strict=True):
        alone = Arm(f"{arm.folder}-seconds", arm.params)
        short = {"steps": TIMED_STEPS} | ({"first_steps": TIMED_STEPS * 3 // 5} if "first_rule" in arm.params else {})
        study.measurements(study.params(alone, LR=rate, SampleIndex=1, measurements=0, **short))
