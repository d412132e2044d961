"""Chooses a method's best setting. Only the oracle looks at the test split."""

from dataclasses import dataclass
from functools import cached_property

from pcngd.report.runs import Config
from pcngd.report.setting import Setting
from pcngd.report.statistics import Estimate, estimate


@dataclass(frozen=True)
class Selection:
    result: str  # the highest wins
    score: str  # that result in words
    axis: str  # in at most 26 characters
    place: str  # where it is measured
    warning: str = ""  # ends the name of all that was chosen by it, so that nothing shows without it


VALIDATION = Selection("valid_macro_recall", "validation macro recall", "validation macro recall", "validation")
ORACLE = Selection(
    "mean_domain_accuracy",
    "the test domains' mean accuracy (oracle)",
    "oracle: mean test accuracy",
    "the test domains (oracle)",
    " (ORACLE: selected on the test domains)",
)


@dataclass(frozen=True, eq=False)
class Method:
    """An algorithm with its options, and every setting at which it was tried."""

    algorithm: str
    name: str  # with all its options
    label: str  # without those that every method of the problem has
    settings: list[Setting]
    config: Config  # of one of its runs
    selection: Selection

    @cached_property
    def candidates(self) -> list[Setting]:
        """The settings at which nothing diverged; failing any, those at which the smallest share did."""
        shares = {one: one.diverged / (one.diverged + len(one.runs)) for one in self.settings if one.runs}
        least = min(shares.values(), default=0)
        return [one for one, share in shares.items() if share == least]

    @cached_property
    def shared_seeds(self) -> set[int]:
        return set.intersection(*(set(one.seeds) for one in self.candidates)) if self.candidates else set()

    def score(self, setting: Setting) -> Estimate:
        """At the last step, on the shared seeds, so that more replicas neither help nor hurt."""
        values = setting.by_seed(self.selection.result)
        return estimate([values[seed] for seed in sorted(self.shared_seeds) if seed in values] or values)

    @cached_property
    def best(self) -> Setting:
        """A tie goes to the setting with more replicas, then to the lower LR."""
        if not self.candidates:
            raise LookupError(f"{self.name} has no finished run")
        return max(self.candidates, key=lambda one: (round(self.score(one).mean, 12), len(one.runs), -one.tuned["LR"]))
