"""The rules for data split over domains. An objective is imported when it is used, so that refusals stay quick."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DomainRule:
    objective: str  # its class
    options: tuple[str, ...] = ()  # the settings that act on this rule alone
    with_one_domain: str | None = None  # what becomes of it


# fmt: off
DOMAIN_RULES = {
    "ERM":      DomainRule("pcngd.domains.objectives:Objective"),
    "IRM":      DomainRule("pcngd.domains.objectives:IRM", ("irm_weight", "irm_warmup", "irm_switch")),
    "GroupDRO": DomainRule("pcngd.domains.objectives:GroupDRO", ("dro_rate",), "is ERM"),
    "Mixup":    DomainRule("pcngd.domains.objectives:Mixup", ("mixup_alpha",), "mixes examples within it"),
    "DANN":     DomainRule("pcngd.domains.objectives:DANN", ("dann_weight", "dann_ramp", "dann_width"), "is ERM"),
}
# fmt: on
