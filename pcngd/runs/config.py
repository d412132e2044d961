"""What a run's `config.json` holds."""

import os
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import pcngd
from pcngd.data import BUILT_IN
from pcngd.errors import BadInput
from pcngd.runs import files
from pcngd.runs.command_line import command_for
from pcngd.runs.machine import Machine
from pcngd.runs.settings import FIELDS, spelling
from pcngd.training.trainer import Trainer

OWN_TO_A_MACHINE = ("FolderName", "DataFolder", "device", "wandb")


def config_of(trainer: Trainer[Any], gradient_examples: list[int]) -> dict[str, Any]:
    settings, data, machine = trainer.settings, trainer.data, trainer.machine
    return {
        "format": files.FORMAT,
        **asdict(settings),
        "classes": data.names,
        "class_selection": settings.classes,
        "class_counts": data.counts,
        "input_shape": data.shape,
        "preprocessing": data.preprocessing,
        "data_path": None if settings.Dataset in BUILT_IN else os.path.realpath(settings.DataFolder),
        "data_fingerprint": data.fingerprint,
        "budget": trainer.budget,
        "steps_per_epoch": trainer.steps_per_epoch,
        **trainer.own_config(),
        "gradient_examples": gradient_examples,
        "device": str(machine.device),
        "device_name": machine.name(),
        "processes": machine.processes,
        "versions": {"python": python_version(), "pcngd": pcngd.__version__, **_versions()},
        "command": command_for(settings),
    }


def check_that_processes_agree(config: dict[str, Any], machine: Machine) -> None:
    shared = [name for name in (*FIELDS, "data_fingerprint") if name not in OWN_TO_A_MACHINE]
    configs = machine.to_first({name: config[name] for name in shared})

    def compare() -> None:
        for rank, other in enumerate(configs):
            for name in (name for name in shared if other[name] != config[name]):
                what = "other data" if name == "data_fingerprint" else f"another {spelling(name)}"
                raise BadInput(f"process {rank} has {what} than the first; give all the same command and data.")

    machine.from_first(compare)


def _versions() -> dict[str, str]:
    found = {}
    for library in ("torch", "numpy", "scikit-learn", "tensorboard", "wandb"):
        try:
            found[library] = version(library)
        except PackageNotFoundError:
            continue
    return found
