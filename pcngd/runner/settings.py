"""From `params` to a run's checked options, in the groups that its parts are handed.

An option that cannot act on this run is checked, and then set aside: it gets a notice, names no folder, and is
neither stored nor shown. So one sweep can cover algorithms, networks and data of several kinds.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeVar

from pcngd.algorithms import Algorithm
from pcngd.algorithms.domain import Objective
from pcngd.algorithms.federated import ONE_STEP, Federated
from pcngd.algorithms.federated.options import ClientOptions
from pcngd.algorithms.per_class import Rule
from pcngd.config.entries import chosen_entry
from pcngd.config.machine import MachineOptions
from pcngd.config.network import AUTO, NetworkOptions
from pcngd.config.options import Option, Options, spelling
from pcngd.config.run import MeasuringOptions, RunOptions
from pcngd.config.training import TrainingOptions
from pcngd.data.options import DataOptions
from pcngd.errors import BadInput, choose, notice
from pcngd.runner.definitions import Definitions

Group = TypeVar("Group", bound=Options)

GROUPS = (RunOptions, DataOptions, NetworkOptions, TrainingOptions, MeasuringOptions, MachineOptions)
SHARED = {name: declared for group in GROUPS for name, declared in group.declared().items()}
POSITIONAL = ["SampleIndex", "FolderName", "Dataset", "Architecture", "DataFolder", "LR", "BS", "GF", "DP"]
ROLES = ("first_rule", "local_rule")  # options that name a per-class rule, which brings its own options
RESERVED = ("help", "list", "format", "name", "run", "kind")
DEFERRED_WEIGHTS = "effective-number:0.9999"  # Cao et al., NeurIPS 2019


@dataclass(frozen=True)
class Settings:
    run: RunOptions
    data: DataOptions
    network: NetworkOptions
    training: TrainingOptions
    measuring: MeasuringOptions
    machine: MachineOptions
    family: Options  # those of the algorithm's kind
    algorithms: dict[str, Algorithm]  # by role, with their options set
    defaults: dict[str, Any]
    idle: dict[str, str] = field(default_factory=dict)  # the options that cannot act, and what each is for
    set_aside: dict[str, Any] = field(default_factory=dict)  # the values that were given for those

    @property
    def algorithm(self) -> Algorithm:
        return self.algorithms["algorithm"]

    def groups(self) -> list[Options]:
        shared = [self.run, self.data, self.network, self.training, self.measuring, self.machine]
        return [*shared, self.family, *self.algorithms.values()]

    def values(self) -> dict[str, Any]:
        """Those that are idle have their defaults."""
        return {name: value for group in reversed(self.groups()) for name, value in group.values().items()}

    def active(self) -> Iterator[tuple[str, Option, Any]]:
        """The name, the declaration and the value of each option that acts."""
        declared = {name: option for group in self.groups() for name, option in group.declared().items()}
        values = self.values()
        return ((name, option, values[name]) for name, option in declared.items() if name not in self.idle)

    def notice_idle_options(self) -> None:
        for name, value in self.set_aside.items():
            given = f"{name}={value}" if name in POSITIONAL else spelling(name)
            notice(f"{given} is for {self.idle[name]}, and changes nothing in this run.")


def check_params(params: Mapping[str, Any], definitions: Definitions) -> Settings:
    """A key that is left out, or None, takes its default."""
    of_algorithms = _options_of_algorithms(definitions)
    given = {name: value for name, value in params.items() if value is not None}
    training = _training_options(given, definitions)
    _refuse_unknown(params, [*SHARED, *of_algorithms], training)

    run = _filled(RunOptions(), given)
    data = _data_options(given, definitions, results=run.FolderName)
    network = _network_options(given, definitions, data)
    measuring = _filled(MeasuringOptions(), given)
    machine = _filled(MachineOptions(), given)
    family, prototypes = _family_and_prototypes(given, definitions, run.algorithm)
    run.algorithm = prototypes["algorithm"].name
    algorithms = {role: _filled(prototype, given) for role, prototype in prototypes.items()}

    defaults = {name: option.default for name, option in (SHARED | family.declared()).items()}
    for prototype in reversed(prototypes.values()):
        defaults |= prototype.values()
    settings = Settings(run, data, network, training, measuring, machine, family, algorithms, defaults)
    _set_aside_idle(settings, definitions)
    for name in of_algorithms.keys() - defaults.keys():
        _set_aside_foreign(settings, name, *of_algorithms[name], given.get(name))
    _check_together(settings)
    return settings


def _refuse_unknown(params: Iterable[str], known: list[str], training: TrainingOptions) -> None:
    for key in params:
        if key in known:
            continue
        for name in ("loss", "optimizer", "schedule"):
            entry = getattr(training, f"{name}_entry")
            if key in entry.options:
                raise BadInput(f"{key} is an option of {entry.name}; write --{name} {entry.name}:{key}=VALUE.")
        by_spelling = {spelling(name).lower(): spelling(name) for name in known}
        wanted = spelling(str(key) or "-")
        if wanted.lower() in by_spelling and wanted.replace("-", "") == by_spelling[wanted.lower()].replace("-", ""):
            raise BadInput(f"unknown key {key!r} in params; write it with underscores, as the docs do.")
        nearest = get_close_matches(wanted.lower(), by_spelling, n=1, cutoff=0.7)
        hint = f"Did you mean {by_spelling[nearest[0]]}?" if nearest else "See --help."
        raise BadInput(f"unknown option {wanted!r}. {hint}")


def _filled(group: Group, given: Mapping[str, Any]) -> Group:
    values = {name: option.checked(name, given[name]) for name, option in group.declared().items() if name in given}
    return group.replaced(**values)


def _data_options(given: Mapping[str, Any], definitions: Definitions, results: str) -> DataOptions:
    data = _filled(DataOptions(), given)
    data.Dataset = choose(data.Dataset, definitions.datasets, "Dataset")
    data.definition = definitions.datasets[data.Dataset]
    data.results = results
    return data


def _network_options(given: Mapping[str, Any], definitions: Definitions, data: DataOptions) -> NetworkOptions:
    network = _filled(NetworkOptions(), given)
    if network.Architecture.strip().lower() == AUTO:
        network.Architecture = data.reader.architecture
    network.Architecture, _ = definitions.network(network.Architecture)
    return network


def _training_options(given: Mapping[str, Any], definitions: Definitions) -> TrainingOptions:
    training = _filled(TrainingOptions(), given)
    training.loss_entry = chosen_entry(training.loss, definitions.losses, "--loss")
    training.optimizer_entry = chosen_entry(training.optimizer, definitions.optimizers, "--optimizer")
    training.schedule_entry = chosen_entry(training.schedule, definitions.schedules, "--schedule")
    training.loss = str(training.loss_entry)
    training.optimizer = str(training.optimizer_entry)
    training.schedule = str(training.schedule_entry)
    if getattr(training.loss_entry.definition, "class_weights", None):
        training.weights_entry = training.loss_entry
    elif training.reweight_from is not None:
        training.weights_entry = chosen_entry(DEFERRED_WEIGHTS, definitions.losses, "--loss")
    return training


def _family_and_prototypes(
    given: Mapping[str, Any], definitions: Definitions, name: str
) -> tuple[Options, dict[str, Algorithm]]:
    """The options of the algorithm's kind, and by role the algorithm and the rules that those options name."""
    prototypes = {"algorithm": definitions.algorithm(name, "algorithm")}
    family = _filled(prototypes["algorithm"].family(), given)
    for role in ROLES:
        if getattr(family, role, None):
            prototypes[role] = definitions.algorithm(getattr(family, role), role)
            setattr(family, role, prototypes[role].name)
    return family, prototypes


def _options_of_algorithms(definitions: Definitions) -> dict[str, tuple[Option, str]]:
    """Each with the words for the algorithms that it is for."""
    algorithms = definitions.algorithms()
    found: dict[str, tuple[Option, str]] = {}
    for algorithm in algorithms.values():
        for key, option in algorithm.family.declared().items():
            found[key] = (option, f"algorithms on {algorithm.kind}")
    taken = {*SHARED, *found, *RESERVED}
    for name, algorithm in algorithms.items():
        for key, option in algorithm.declared().items():
            if key in taken:
                raise BadInput(f"{name}'s option {key!r} has the name of one that other runs have too; rename it.")
            if key in found:
                first_option, owners = found[key]
                found[key] = (first_option, f"{owners}, {name}")
            else:
                found[key] = (option, name)
    return found


def _set_aside_idle(settings: Settings, definitions: Definitions) -> None:
    algorithm = settings.algorithm
    rules = [rule for rule in settings.algorithms.values() if isinstance(rule, Rule)]
    _, builder = definitions.network(settings.network.Architecture)
    facts = settings.values() | {
        "reader": settings.data.reader,
        "network_ignores": getattr(builder, "ignores", ()),
        "takes_momentum": settings.training.optimizer_entry.takes("momentum"),
        "spans_horizon": settings.training.spans_horizon(),
        "can_approximate": any(rule.can_approximate() for rule in rules),
        "clients_work_alone": isinstance(algorithm, Federated) and algorithm.works_for != ONE_STEP,
    }
    for group in settings.groups():
        for name, option in group.declared().items():
            if option.only is None or option.only.holds(facts):
                continue
            settings.idle[name] = option.only.purpose
            if getattr(group, name) != settings.defaults[name]:
                settings.set_aside[name] = getattr(group, name)
                setattr(group, name, settings.defaults[name])


def _set_aside_foreign(settings: Settings, name: str, option: Option, purpose: str, given: Any) -> None:
    """An option of an algorithm that this run does not use."""
    settings.idle[name] = purpose
    value = option.checked(name, given)
    if value != option.default:
        settings.set_aside[name] = value


def _check_together(settings: Settings) -> None:
    if isinstance(settings.family, ClientOptions):
        settings.family.configure(settings.data)
    values = settings.values()
    if isinstance(settings.algorithm, Objective):
        settings.data.domains_wanted_by = settings.algorithm.name
    elif values.get("group_by", "class") != "class":
        settings.data.domains_wanted_by = f"--group-by {values['group_by']}"
    for group in settings.groups():
        group.check(values)
