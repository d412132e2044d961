"""The settings of runs on domains, and which of them go together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pcngd.data import WITH_DOMAINS
from pcngd.errors import BadInput, notice
from pcngd.rules import RULES
from pcngd.rules.domains import DOMAIN_RULES
from pcngd.runs import checks
from pcngd.runs.checks import integer, not_negative, number, one_of, positive
from pcngd.runs.declare import DATA, NETWORK, RULE, option, setting

if TYPE_CHECKING:
    from pcngd.runs.settings import Settings

USUAL_TRAIN, USUAL_TEST = "0.1,0.2", "0.9"  # ColoredMNIST's
SPREAD = "spread"
WHERE_DOMAINS_ARE = f"use {', '.join(WITH_DOMAINS)}, or Arrays with domain_train and domain_test"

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

    head_width: int | None = setting(None, integer(1, 2**16), "timm: a hidden layer this wide before the last", NETWORK)

    group_by: str = setting("class", one_of(["class", "domain", "class+domain"]), "the groups of the per-class rules: "
                            "class, domain or class+domain", RULE)
    whole_set: bool = setting(False, checks.switch, "a domain rule takes all training examples at every step", RULE,
                              alone=True)
    irm_weight: float = setting(100.0, not_negative, "IRM: the penalty's weight λ after the warm-up", RULE)
    irm_warmup: int = setting(500, integer(0), "IRM: the first steps, in which λ is 1", RULE)
    irm_switch: str = setting("divide", one_of(["divide", "reset"]), "IRM, after the warm-up: divide the objective by "
                              "λ, or reset the optimiser", RULE)
    dro_rate: float = setting(0.01, not_negative, "GroupDRO: the step size of the domains' weights", RULE)
    mixup_alpha: float = setting(0.2, positive, "Mixup: λ is drawn from Beta(alpha, alpha)", RULE)
    dann_weight: float = setting(1.0, not_negative, "DANN: the weight λ of the reversed gradient", RULE)
    dann_ramp: int = setting(1000, integer(0), "DANN: the steps over which λ rises from 0", RULE)
    dann_width: int = setting(64, integer(1, 2**16), "DANN: the domain classifier's hidden layer", RULE)
# fmt: on


def check_domain_settings(settings: Settings) -> None:
    if (asking := needs_domains(settings)) and settings.Dataset not in (*WITH_DOMAINS, "Arrays"):
        raise BadInput(f"{asking} needs domains, and {settings.Dataset} has none; {WHERE_DOMAINS_ARE}.")
    if settings.Dataset == "ColoredMNIST":
        blue_intensities(settings)  # checks both lists
    for name in ("blue", "subsample", "domain_size"):
        if getattr(settings, name) and settings.Dataset != "ColoredMNIST":
            raise BadInput(f"{option(name)} is for the Dataset ColoredMNIST, not {settings.Dataset}; leave it out.")
    if settings.head_width and not checks.is_pretrained(settings.Architecture):
        raise BadInput("--head-width is for an Architecture timm:NAME; leave it out, or use one such as MLP:256.")
    for name in ("first_rule", "compile"):
        if getattr(settings, name) and settings.algorithm in DOMAIN_RULES:
            raise BadInput(f"{option(name)} is for the per-class rules, not {settings.algorithm}; leave it out.")


def notice_idle_options(settings: Settings) -> None:
    """They are not refused, so that one sweep can cover several rules."""
    acts_on = {name: [rule] for rule, declared in DOMAIN_RULES.items() for name in declared.options}
    for name, rules in (acts_on | {"whole_set": list(DOMAIN_RULES), "group_by": list(RULES)}).items():
        if settings.algorithm not in rules and getattr(settings, name) != getattr(DomainSettings, name):
            notice(f"{option(name)} is for {', '.join(rules)}, and changes nothing under {settings.algorithm}.")


def needs_domains(settings: Settings) -> str | None:
    """What in the settings does, as the user spelled it."""
    if settings.algorithm in DOMAIN_RULES:
        return settings.algorithm
    if settings.group_by != "class":
        return f"--group-by {settings.group_by}"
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
