"""What a weighting needs to know of the groups. The less it needs, the cheaper the route that calls it."""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from pcngd.gradients.weighting import GroupStatistics, Weighting

Function = TypeVar("Function", bound=Callable[..., Any])


class Needs(Enum):
    SIZES = auto()  # one ordinary backward pass serves it
    OWN_NORM = auto()  # the groups may come a few at a time
    ALL_GROUPS = auto()


def needs_no_gradients(weighting: Function) -> Function:
    """Declares that a weighting keeps no state, and reads only `groups.sizes` and `groups.numbers`, in any order."""
    vars(weighting)["needs"] = Needs.SIZES
    return weighting


def weighs_each_class_alone(weighting: Function) -> Function:
    """Declares that a weighting keeps no state, and that a class's weight does not depend on the other classes.

    It may then be called for a few classes at a time, in any order, so that not all their gradients are held at once.
    The declaration is tried out first. If an edit has made it untrue, the weighting gets all classes together.
    """
    vars(weighting)["needs"] = Needs.OWN_NORM
    return weighting


def needs_of(weighting: Weighting) -> Needs:
    """What it declares. An edit may have outdated the declaration, so it counts only if it holds on a trial."""
    declared = getattr(weighting, "needs", None)
    if isinstance(declared, Needs) and _holds(weighting, declared):
        return declared
    return Needs.ALL_GROUPS


def weights_of_some(weighting: Weighting, numbers: Tensor, sizes: Tensor, norms: Tensor | None = None) -> Tensor:
    """Calls a weighting with no more than it has declared that it needs."""
    known_norms: Any = norms
    weights = weighting(GroupStatistics(numbers, sizes, known_norms, _no_gram))
    weights = torch.as_tensor(weights, dtype=torch.float64, device=sizes.device)
    if norms is None:
        return weights
    return weights.masked_fill(norms == 0, 0)  # a zero gradient adds nothing, even at an infinite weight


def cancels_scale(weighting: Weighting) -> bool:
    """Whether a factor on a group's losses leaves its part of the step as it was."""
    if needs_of(weighting) is not Needs.OWN_NORM:
        return False
    numbers = torch.arange(3)
    norms = torch.tensor([0.1, 1, 10], dtype=torch.float64)
    lengths = norms * weights_of_some(weighting, numbers * 0, numbers * 0 + 1, norms)
    return bool(torch.allclose(lengths, lengths[0]))


@lru_cache(maxsize=64)
def _holds(weighting: Weighting, declared: Needs) -> bool:
    numbers = torch.arange(20)
    sizes = 1 + numbers * 7 % 20
    norms = torch.logspace(-14, 5, 20, dtype=torch.float64)
    try:
        if declared is Needs.SIZES:
            together = weights_of_some(weighting, numbers, sizes)
            apart = weights_of_some(weighting, numbers.flip(0), sizes.flip(0)).flip(0)
        else:
            together = weights_of_some(weighting, numbers, sizes, norms)
            groups = zip(numbers.split(1), sizes.split(1), norms.split(1), strict=True)
            apart = torch.cat([weights_of_some(weighting, *group) for group in groups])
    except Exception:  # it reads more than it was given; a fault of its own shows at the first step
        return False
    return together.shape == numbers.shape and torch.allclose(together, apart, rtol=1e-12, atol=0)


def _no_gram() -> NoReturn:
    raise ValueError("this weighting reads groups.gram, so remove the decorator that says that it does not")
