"""Compares the best settings of two methods, seed by seed."""

from dataclasses import dataclass
from itertools import combinations

from pcngd.report.cautions import unequal_budgets
from pcngd.report.problems import Problem
from pcngd.report.selection import Method
from pcngd.report.statistics import Estimate, paired

COMPARED = {"macro_recall": "macro recall", "worst_recall": "worst-class recall", "accuracy": "accuracy"}
COMPARED_ON_DOMAINS = {
    "mean_domain_accuracy": "mean domain accuracy",
    "worst_domain_accuracy": "worst domain accuracy",
    "macro_recall": "macro recall",
}


@dataclass(frozen=True)
class Pair:
    first: Method
    second: Method

    def difference(self, result: str) -> Estimate:
        return paired(self.first.best.by_seed(result), self.second.best.by_seed(result))

    @property
    def caution(self) -> str:
        both = [self.first.best, self.second.best]
        causes = {
            "no shared seed": not set(both[0].seeds) & set(both[1].seeds),
            "unequal budgets": bool(unequal_budgets(both)),
            "survivors only": any(setting.diverged for setting in both),
        }
        return ", ".join(cause for cause, holds in causes.items() if holds)


def compared(problem: Problem) -> dict[str, str]:
    """The results by which its methods are compared, and their names in words."""
    return COMPARED_ON_DOMAINS if problem.test_domains else COMPARED


def all_pairs(problem: Problem) -> list[Pair]:
    """The better by the selection's score comes first, and so do the pairs of the leader."""
    return [Pair(*methods) for methods in combinations(problem.ranking, 2)]


def leader_pairs(problem: Problem) -> list[Pair]:
    return all_pairs(problem)[: len(problem.methods) - 1]
