"""From `params` to a run's checked options, in the groups that its parts are handed.

An option that cannot act on this run is checked, and then set aside: it gets a notice, names no folder, and is
neither stored nor shown. So one sweep can cover algorithms, networks and data of several kinds.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pcngd.algorithms import Algorithm
from pcngd.algorithms.domain import Objective
from pcngd.algorithms.federated import ONE_STEP, Federated
from pcngd.algorithms.federated.options import ClientOptions
from pcngd.algorithms.per_class import Rule
from pcngd.config.machine import MachineOptions
from pcngd.config.network import AUTO, NetworkOptions
from pcngd.config.options import Option, Options, spelling
from pcngd.config.run import MeasuringOptions, RunOptions
from pcngd.config.training import TrainingOptions
from pcngd.data.options import DataOptions
from pcngd.errors import BadInput, choose, notice
from pcngd.runner.definitions import Definitions

G = TypeVar("G", bound=Options)

GROUPS = (RunOptions, DataOptions, NetworkOptions, TrainingOptions, MeasuringOptions, MachineOptions)
SHARED = {name: declared for group in GROUPS for name, declared in group.declared().items()}
POSITIONAL = ["SampleIndex", "FolderName", "Dataset", "Architecture", "DataFolder", "LR", "BS", "GF", "DP"]
OLD_NAMES = {"patience": "process_timeout"}
ROLES = ("first_rule", "local_rule")  # options that name a per-class rule, which brings its own options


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
    idle: dict[str, str]  # the options that cannot act, and what each is for
    set_aside: dict[str, Any]  # the values that were given for those
    defaults: dict[str, Any]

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
        declared = {name: one for group in self.groups() for name, one in group.declared().items()}
        values = self.values()
        return ((name, one, values[name]) for name, one in declared.items() if name not in self.idle)

    def notice_idle_options(self) -> None:
        for name, value in self.set_aside.items():
            given = f"{name}={value}" if name in POSITIONAL else spelling(name)
            notice(f"{given} is for {self.idle[name]}, and changes nothing in this run.")


def check_params(params: Mapping[str, Any], definitions: Definitions) -> Settings:
    """A key that is left out, or None, takes its default."""
    given = {OLD_NAMES.get(key, key): value for key, value in params.items() if value is not None}
    others = _options_of_algorithms(definitions)
    for key in params.keys() - SHARED.keys() - others.keys() - OLD_NAMES.keys():
        choose(spelling(str(key) or "-"), [spelling(name) for name in (*SHARED, *others)], "option")
        raise BadInput(f"unknown key {key!r} in params; write it with underscores, in the letter case of the docs.")
    run, data, network = _filled(RunOptions(), given), _filled(DataOptions(), given), _filled(NetworkOptions(), given)
    training, measuring = _filled(TrainingOptions(), given), _filled(MeasuringOptions(), given)
    machine = _filled(MachineOptions(), given)
    data.Dataset = choose(data.Dataset, definitions.datasets, "Dataset")
    data.definition, data.results = definitions.datasets[data.Dataset], run.FolderName
    if network.Architecture.strip().lower() == AUTO:
        network.Architecture = data.reader.architecture
    network.Architecture, builder = definitions.network(network.Architecture)
    prototypes = {"algorithm": definitions.algorithm(run.algorithm, "algorithm")}
    run.algorithm, family = prototypes["algorithm"].name, _filled(prototypes["algorithm"].family(), given)
    for role in ROLES:
        if getattr(family, role, None):
            prototypes[role] = definitions.algorithm(getattr(family, role), role)
            setattr(family, role, prototypes[role].name)
    algorithms = {role: _filled(prototype, given) for role, prototype in prototypes.items()}
    defaults = {name: one.default for name, one in (SHARED | family.declared()).items()}
    defaults |= {name: value for one in reversed(prototypes.values()) for name, value in one.values().items()}
    settings = Settings(run, data, network, training, measuring, machine, family, algorithms, {}, {}, defaults)
    _set_aside_idle(settings, getattr(builder, "ignores", ()))
    for name in others.keys() - defaults.keys():
        declared, settings.idle[name] = others[name]
        if declared.checked(name, given.get(name)) != declared.default:
            settings.set_aside[name] = declared.checked(name, given[name])
    _check_together(settings)
    return settings


def _filled(group: G, given: Mapping[str, Any]) -> G:
    return group.replaced(
        **{name: one.checked(name, given[name]) for name, one in group.declared().items() if name in given}
    )


def _options_of_algorithms(definitions: Definitions) -> dict[str, tuple[Option, str]]:
    """Each with the algorithms that it is for."""
    owners: dict[str, list[str]] = {}
    found: dict[str, tuple[Option, str]] = {}
    algorithms = definitions.algorithms()
    for algorithm in algorithms.values():
        found |= {key: (one, f"algorithms on {algorithm.kind}") for key, one in algorithm.family.declared().items()}
    taken = {*SHARED, *found, "help", "list", "format", "name", "run", "kind"}
    for name, algorithm in algorithms.items():
        for key, declared in algorithm.declared().items():
            if key in taken:
                raise BadInput(f"{name}'s option {key!r} has the name of one that other runs have too; rename it.")
            owners.setdefault(key, []).append(name)
            found[key] = found.get(key, (declared,))[0], ", ".join(owners[key])
    return found


def _set_aside_idle(settings: Settings, network_ignores: tuple[str, ...]) -> None:
    algorithm, rules = settings.algorithm, [one for one in settings.algorithms.values() if isinstance(one, Rule)]
    facts = {
        "reader": settings.data.reader,
        "network_ignores": network_ignores,
        "can_approximate": any(rule.can_approximate() for rule in rules),
        "clients_work_alone": isinstance(algorithm, Federated) and algorithm.works_for != ONE_STEP,
    }
    run = settings.values() | facts
    for group in settings.groups():
        for name, declared in group.declared().items():
            if declared.only and not declared.only.holds(run):
                settings.idle[name] = declared.only.purpose
                if getattr(group, name) != settings.defaults[name]:
                    settings.set_aside[name] = getattr(group, name)
                    setattr(group, name, settings.defaults[name])


def _check_together(settings: Settings) -> None:
    values, data = settings.values(), settings.data
    if isinstance(settings.algorithm, Objective):
        data.domains_wanted_by = settings.algorithm.name
    elif values.get("group_by", "class") != "class":
        data.domains_wanted_by = f"--group-by {values['group_by']}"
    if isinstance(settings.family, ClientOptions):
        data.client_column = settings.family.client_column()
    for group in settings.groups():
        group.check(values)
