"""The rules for data split over clients. Each says how long clients work alone, and what the server does then."""

from dataclasses import dataclass

ONE_STEP, STEPS, EPOCHS = "one step", "steps", "epochs"


@dataclass(frozen=True)
class ClientRule:
    works_for: str  # by default
    by_size: bool  # the clients count by their examples, not equally
    by_class: bool = False  # they send each class's gradient sum, not their change of the weights


# fmt: off
CLIENT_RULES = {
    "MinibatchSGD": ClientRule(ONE_STEP, by_size=False),
    "LocalSGD":     ClientRule(STEPS,    by_size=False),
    "FedAvg":       ClientRule(EPOCHS,   by_size=True),
    "FedPCN":       ClientRule(STEPS,    by_size=False, by_class=True),
}
# fmt: on
