"""The settings of runs on domains, and which of them go together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pcngd.data import WITH_DOMAINS
from pcngd.errors import BadInput
from pcngd.rules.domains import DOMAIN_RULES
from pcngd.runs import checks
from pcngd.runs.checks import integer, number
from pcngd.runs.declare import DATA, option, setting

if TYPE_CHECKING:
    from pcngd.runs.settings import Settings

USUAL_TRAIN, USUAL_TEST = "0.1,0.2", "0.9"  # ColoredMNIST's
SPREAD = "spread"

probability = number(lambda value: 0 <= value <= 1, "from 0 to 1")


def probabilities(listed: str, name: str) -> list[float]:
    return [probability(word.strip() or "nothing", name) for word in listed.split(",")]


def intensities(value: Any, name: str) -> str:
    listed = checks.names(value, name)
    return listed if listed == SPREAD else ",".join(f"{one:g}" for one in probabilities(listed, f"each of {name}"))


# fmt: off
@dataclass(frozen=True)
class DomainSettings:
    train_domains: str | None = setting(None, checks.names, "by name or number; default: all but the test domains. "
                                        f"ColoredMNIST: flip probabilities; default: {USUAL_TRAIN}", DATA)
    test_domains: str | None = setting(None, checks.names, "likewise; default: all but the training domains, or "
                                       f"{USUAL_TEST}", DATA)
    blue: str | None = setting(None, intensities, "ColoredMNIST: a blue channel, with this mean intensity in each "
                               "domain; given alone, spread from 0 to 1", DATA, alone=SPREAD)
    subsample: bool = setting(False, checks.switch, "ColoredMNIST: every second pixel, 14×14", DATA, alone=True)
    domain_size: int | None = setting(None, integer(1), "ColoredMNIST: each training domain's training examples; "
                                      "default: all domains get equally many digits", DATA)
# fmt: on


def check_domain_settings(settings: Settings) -> None:
    if (asking := needs_domains(settings)) and settings.Dataset not in (*WITH_DOMAINS, "Arrays"):
        raise BadInput(
            f"{asking} needs domains, and {settings.Dataset} has none; use {', '.join(WITH_DOMAINS)}, or Arrays with "
            "domain_train and domain_test."
        )
    if settings.Dataset == "ColoredMNIST":
        blue_intensities(settings)  # checks both lists
    for name in ("blue", "subsample", "domain_size"):
        if getattr(settings, name) and settings.Dataset != "ColoredMNIST":
            raise BadInput(f"{option(name)} is for the Dataset ColoredMNIST, not {settings.Dataset}; leave it out.")


def needs_domains(settings: Settings) -> str | None:
    """What in the settings does, as the user spelled it."""
    if settings.algorithm in DOMAIN_RULES:
        return settings.algorithm
    return next((option(name) for name in ("train_domains", "test_domains") if getattr(settings, name)), None)


def flip_probabilities(settings: Settings) -> tuple[list[float], list[float]]:
    """Of ColoredMNIST's training domains, and of its test domains."""
    return (
        probabilities(settings.train_domains or USUAL_TRAIN, "each flip probability in --train-domains"),
        probabilities(settings.test_domains or USUAL_TEST, "each flip probability in --test-domains"),
    )


def blue_intensities(settings: Settings) -> list[float]:
    """The training domains' first. Empty without --blue."""
    count = sum(map(len, flip_probabilities(settings)))
    if settings.blue is None:
        return []
    if settings.blue == SPREAD:
        return [place / (count - 1) for place in range(count)]
    listed = probabilities(settings.blue, "--blue")
    if len(listed) != count:
        raise BadInput(f"--blue lists {len(listed)} intensities for {count} domains; give one for each, test last.")
    return listed
