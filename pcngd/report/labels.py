"""Sorts a run's settings into its problem, its method and what is tuned, and puts each in words."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath

from pcngd.data import BUILT_IN
from pcngd.report.runs import Config
from pcngd.rules import RULES
from pcngd.rules.combine import unit_projection
from pcngd.runs.declare import DATA, NETWORK, RULE
from pcngd.runs.settings import FIELDS

TUNED = ("LR", "BS", "GF", "DP", "first_lr")
PROJECTION_OPTIONS = {"refresh", "projection_floor"}
SWITCH_OPTIONS = {"first_rule", "first_steps"}
# Their values need no name in front.
SELF_EXPLAINING = {"optimizer", "schedule", "augment", "loss", "precision"}


def problem_key(config: Config) -> tuple[object, ...]:
    network = (config["Architecture"], *in_words(_changed(config, NETWORK)))
    return config["data_fingerprint"], tuple(config["classes"]), tuple(config["class_counts"]), network


def problem_name(config: Config) -> str:
    source = [] if config["Dataset"] in BUILT_IN else [PurePath(config["DataFolder"]).name]
    data = _changed({**config, "classes": config.get("class_selection")}, DATA)
    words = [config["Dataset"], *source, *in_words(data), config["Architecture"], *in_words(_changed(config, NETWORK))]
    return ", ".join(words)


def method_options(config: Config) -> tuple[str, ...]:
    """Without those that cannot act: a sweep hands `--refresh` to every rule."""
    rules = [RULES[name] for name in (config["algorithm"], config["first_rule"]) if name in RULES]
    idle = set() if any(rule.combine is unit_projection for rule in rules) else PROJECTION_OPTIONS
    changed = {name: value for name, value in _changed(config, RULE).items() if name not in {*TUNED, *idle}}
    switch = [f"after {config['first_steps']} steps of {config['first_rule']}"] if config["first_rule"] else []
    return (*in_words({name: value for name, value in changed.items() if name not in SWITCH_OPTIONS}), *switch)


def tuned_values(config: Config) -> dict[str, float]:
    return {name: config[name] for name in TUNED if config[name] is not None}


def varying(settings: Iterable[Mapping[str, float]]) -> list[str]:
    """The tuned settings that take more than one value."""
    listed = list(settings)
    return [name for name in TUNED if len({values.get(name) for values in listed}) > 1]


def rule_order(algorithm: str) -> int:
    return list(RULES).index(algorithm) if algorithm in RULES else len(RULES)


def in_words(values: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in values.items():
        text = repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
        label = name.replace("_", " ")
        words.append(label if value is True else text if name in SELF_EXPLAINING else f"{label} {text}")
    return words


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _changed(config: Config, part: str) -> dict[str, object]:
    return {
        name: config[name]
        for name, declared in FIELDS.items()
        if declared.metadata["named_in"] == part and config[name] != declared.default
    }
