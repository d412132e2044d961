"""What a run's `config.json` holds. It describes itself, so a reader needs none of the run's definitions."""

import os
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import pcngd
from pcngd.algorithms.federated import EPOCHS
from pcngd.config.options import spelling
from pcngd.errors import BadInput
from pcngd.machine import Machine
from pcngd.measures.measurer import Measurer
from pcngd.runner import provenance
from pcngd.runner.command_line import command_for
from pcngd.runner.definitions import Definitions
from pcngd.runner.naming import named_options
from pcngd.runner.settings import Settings
from pcngd.store import files

OWN_TO_A_MACHINE = ("FolderName", "DataFolder", "define", "init_from", "device", "wandb")


def config_of(
    settings: Settings, definitions: Definitions, measurer: Measurer, digests: dict[str, str]
) -> dict[str, Any]:
    trainer = measurer.trainer
    data, machine = trainer.data, trainer.machine
    digests = digests | {f"the rule {one.name}": provenance.code_digest(one) for one in settings.algorithms.values()}
    digests |= {f"the measure {name}": provenance.code_digest(one) for name, one in definitions.measures.items()}
    return {
        "format": files.FORMAT,
        **described(settings, definitions),
        **measurer.options.values(),
        "classes": data.names,
        "class_counts": data.counts,
        "input_shape": data.shape,
        "preprocessing": data.preprocessing,
        "data_path": None if settings.data.reader.is_published else os.path.realpath(settings.data.DataFolder),
        "data_fingerprint": data.fingerprint,
        "budget": trainer.budget,
        "steps_per_epoch": trainer.steps_per_epoch,
        **trainer.own_config(),
        "gradient_examples": measurer.gradients.sample_sizes,
        "layer_names": list(measurer.gradients.layers),
        "own_measures": list(definitions.measures),
        "device": str(machine.device),
        "device_name": machine.name(),
        "processes": machine.processes,
        "versions": {"python": python_version(), "pcngd": pcngd.__version__, **_versions()},
        "commit": provenance.commit(),
        "definitions": digests,
        "command": command_for(settings),
    }


def described(settings: Settings, definitions: Definitions) -> dict[str, Any]:
    """The options, which of them name the folder and are tuned, and the algorithm's place among those of its kind."""
    algorithm = settings.algorithm
    of_its_kind = [name for name, one in definitions.algorithms().items() if one.kind == algorithm.kind]
    return {
        **{name: value for group in settings.groups() for name, value in group.values().items()},
        "class_selection": settings.data.classes,
        "kind": algorithm.kind,
        "works_for": {None: None, EPOCHS: "local_epochs"}.get(getattr(algorithm, "works_for", None), "local_steps"),
        "rule_order": of_its_kind.index(algorithm.name),
        "named": named_options(settings),
        "tuned": [name for name, one, value in settings.active() if one.tuned and value is not None],
    }


def check_that_processes_agree(config: dict[str, Any], settings: Settings, machine: Machine) -> None:
    shared = [name for name in (*settings.values(), "data_fingerprint", "definitions") if name not in OWN_TO_A_MACHINE]
    configs = machine.gather({name: config[name] for name in shared})

    def compare() -> None:
        for rank, other in enumerate(configs):
            for name in (name for name in shared if other[name] != config[name]):
                what = {"data_fingerprint": "other data", "definitions": "other definitions"}.get(name)
                raise BadInput(
                    f"process {rank} has {what or 'another ' + spelling(name)} than the first; "
                    "give all the same command and data."
                )

    machine.broadcast(compare)


def _versions() -> dict[str, str]:
    found = {}
    for library in ("torch", "torchvision", "numpy", "pandas", "scikit-learn", "tensorboard", "wandb"):
        try:
            found[library] = version(library)
        except PackageNotFoundError:
            continue
    return found
