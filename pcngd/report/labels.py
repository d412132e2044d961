"""Sorts a run's settings into its problem, its method and what is tuned, and puts each in words."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from pcngd.report.metrics import Config
from pcngd.store.names import LONGEST_NAME, shortened

KINDS = ("clients", "domains", "classes")
COMMON_TUNED = ("LR", "BS", "GF", "DP", "first_lr")
DOMAIN_LISTS = {"train_domains", "test_domains"}
DOMAIN_MAKERS = {"blue"}  # like the lists, it says which domains these are, not which data set
MOST_NAMED_DOMAINS = 4
# Their values need no name in front. In a paper, these nouns follow them.
SELF_EXPLAINING = {
    "optimizer": "optimiser",
    "schedule": "schedule",
    "augment": "augmentation",
    "loss": "loss",
    "precision": "precision",
}


def problem_key(config: Config) -> tuple[object, ...]:
    """The number of clients comes last, since a speed-up is among problems that share all the rest."""
    data = config["data_fingerprint"], tuple(config["classes"]), tuple(config["class_counts"])
    domains = tuple(config.get("train_domain_names", ())), tuple(config.get("test_domain_names", ()))
    # The fingerprint is of the pooled data, so it does not tell partitions apart.
    partition = (config["partition"], config["data_seed"]) if "client_names" in config else None
    return data, _network(config), domains, partition, len(config.get("client_names", ()))


def problem_name(config: Config, with_clients: bool = True, with_domains: bool = True) -> str:
    source = [] if config["data_path"] is None else [PurePath(config["DataFolder"]).name]
    of_split = DOMAIN_MAKERS if "test_domain_names" in config else set()
    data = {name: value for name, value in data_options(config).items() if name not in of_split}
    words = [config["Dataset"], *source, *in_words(data)]
    if with_domains and "test_domain_names" in config:
        words.append(split_name(config, config["test_domain_names"]))
    if with_clients and "client_names" in config:
        words.append(counted(len(config["client_names"]), "client"))
    return ", ".join([*words, *_network(config)])


def split_name(config: Config, test_domains: Sequence[str]) -> str:
    makers = in_words({name: value for name, value in data_options(config).items() if name in DOMAIN_MAKERS})
    sides = f"train on {_domains(config['train_domain_names'])}", f"test on {_domains(test_domains)}"
    return ", ".join([*makers, *sides])


def data_options(config: Config) -> dict[str, object]:
    """The data settings that are not at their default, but for those that a run gives as lists of names."""
    listed = {"clients", *(DOMAIN_LISTS if "test_domain_names" in config else ())}
    changed = _changed({**config, "classes": config.get("class_selection")}, "data")
    return {name: value for name, value in changed.items() if name not in listed}


def method_options(config: Config) -> tuple[str, ...]:
    # A client's work, where it only spells out the algorithm's own default, makes no other method.
    default_work = [config["works_for"]] if config.get(config["works_for"]) == 1 else []
    ignored = {*config["tuned"], *default_work, "first_rule", "first_steps", "init_from"}
    words = in_words({name: value for name, value in _changed(config, "rule").items() if name not in ignored})
    if config["first_rule"]:
        words.append(f"after {config['first_steps']} steps of {config['first_rule']}")
    if stage := first_stage(config):
        words.append(f"from {PurePath(stage).name}")
    return tuple(words)


def first_stage(config: Config) -> str | None:
    """`--init-from`, without a replica's own folder."""
    return config.get("init_from") and re.sub(r"/Sample\d+/?$", "", config["init_from"])


def shared_options(methods: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(option for option in methods[0] if all(option in options for options in methods))


def short_names(methods: Mapping[str, tuple[str, Sequence[str]]]) -> dict[str, str]:
    """From each name to its algorithm and those of its options that not all of them have."""
    shared = shared_options([options for _, options in methods.values()])
    return {name: method_name(algorithm, options, shared) for name, (algorithm, options) in methods.items()}


def method_name(algorithm: str, options: Sequence[str], without: Sequence[str] = ()) -> str:
    return ", ".join([algorithm, *(option for option in options if option not in without)])


def in_full(label: str, config: Config) -> str:
    """For a reader who does not know the options: `SGD, focal:2.0` becomes `SGD, focal loss (2)`."""
    parts = label.split(", ")
    for option, noun in SELF_EXPLAINING.items():
        if config.get(option) in parts[1:]:
            name, _, strength = config[option].partition(":")
            strength = strength and f" ({strength.removesuffix('.0')})"
            parts[parts.index(config[option], 1)] = f"{name} {noun}{strength}"
    return ", ".join(parts)


def with_warning(name: str, warning: str) -> str:
    return f"{name} ({warning})" if warning else name


def tuned_values(config: Config) -> dict[str, float]:
    return {name: config[name] for name in dict.fromkeys([*COMMON_TUNED, *config["tuned"]]) if config[name] is not None}


def local_steps(config: Config) -> int | None:
    """H; None where a round is not a fixed number of steps."""
    if config["kind"] != "clients" or config["local_epochs"] or config["sync_steps"]:
        return None
    return config["local_steps"] or (None if config["works_for"] == "local_epochs" else 1)


def varying(settings: Iterable[Mapping[str, float]]) -> list[str]:
    """The tuned settings that take more than one value."""
    listed = list(settings)
    return [name for name in tuned_names(listed) if len({values.get(name) for values in listed}) > 1]


def tuned_names(settings: Iterable[Mapping[str, float]]) -> list[str]:
    return list(dict.fromkeys([*COMMON_TUNED, *(name for values in settings for name in values)]))


def rule_order(config: Config) -> tuple[int, int]:
    return KINDS.index(config["kind"]), config["rule_order"]


def in_words(values: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in values.items():
        text = repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
        label = name.replace("_", " ")
        if isinstance(value, bool):
            words.append(label if value else f"{label} off")
        else:
            words.append(text if name in SELF_EXPLAINING else f"{label} {text}")
    return words


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def slug(name: str) -> str:
    """`name` as a folder's."""
    return shortened(re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-"), LONGEST_NAME)


def distinct(names: Sequence[str], numbered: str = "{}_{}") -> list[str]:
    counts = Counter(names)
    return [
        numbered.format(name, names[: index + 1].count(name)) if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]


def _network(config: Config) -> tuple[str, ...]:
    return config["Architecture"], *in_words(_changed(config, "network"))


def _domains(names: Sequence[str]) -> str:
    return " + ".join(names) if len(names) <= MOST_NAMED_DOMAINS else counted(len(names), "domain")


def _changed(config: Config, part: str) -> dict[str, object]:
    return {name: config[name] for name in config["named"][part] if config[name] is not None}
