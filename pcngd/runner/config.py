"""What a run's `config.json` holds. It describes itself, so a reader needs none of the run's definitions."""

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import pcngd
from pcngd.algorithms.federated import EPOCHS, Federated
from pcngd.config.options import spelling
from pcngd.errors import BadInput, notice
from pcngd.machine import Machine
from pcngd.measures.measurer import Measurer
from pcngd.runner import provenance
from pcngd.runner.assembly import Origin
from pcngd.runner.command_line import command_for
from pcngd.runner.definitions import Definitions
from pcngd.runner.naming import named_options
from pcngd.runner.settings import Settings
from pcngd.store import files, migrations
from pcngd.store.migrations import RELEASED
from pcngd.store.names import short_digest
from pcngd.training.losses import parts_of

OWN_TO_A_MACHINE = ("FolderName", "DataFolder", "image_root", "define", "init_from", "device", "wandb")


def as_begun(settings: Settings, stored: Mapping[str, Any] | None) -> Settings:
    """A stored run goes on with the network that it began with, although that may have a new name."""
    given = settings.network.Architecture
    if stored is None or (given, stored.get("Architecture")) != migrations.RENAMED_NETWORK:
        return settings
    notice(
        f"this run began as the network that is now called {stored['Architecture']}, and goes on as that. "
        f"For today's {given}, choose another FolderName."
    )
    return replace(settings, network=settings.network.replaced(Architecture=stored["Architecture"]))


def config_of(
    settings: Settings, definitions: Definitions, measurer: Measurer, origin: Origin, stored: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`stored` is the config of the run that goes on, if there is one."""
    trainer = measurer.trainer
    data = trainer.data
    machine = trainer.machine
    scores = definitions.users_scores()
    of_steps = provenance.step_digests(settings)
    digests = origin.definitions | of_steps
    likeness = origin.likeness | {what: digest for what, digest in of_steps.items() if digest != RELEASED.get(what)}
    if stored is not None:
        edits = {"the edits on the way": short_digest(likeness)}
        likeness = stored["likeness"] | (edits if provenance.edited(stored["definitions"], digests) else {})
    digests |= {f"the measure {name}": provenance.users_digest(code) for name, code in definitions.measures.items()}
    digests |= {f"the score {name}": provenance.users_digest(code) for name, code in scores.items()}
    return {
        **described(settings, definitions),
        **measurer.options.values(),
        "format": files.FORMAT,
        "began_with": stored["began_with"] if stored else pcngd.__version__,
        "classes": data.names,
        "class_counts": data.counts,
        "input_shape": data.shape,
        "preprocessing": data.preprocessing,
        "data_path": None if settings.data.reader.is_published else os.path.realpath(settings.data.DataFolder),
        "data_fingerprint": data.fingerprint,
        "data_cautions": data.cautions,
        "copies": data.copies,
        "has_loss_head": parts_of(settings.training.loss_entry).head is not None,
        "budget": trainer.budget,
        "steps_per_epoch": trainer.steps_per_epoch,
        **trainer.own_config(),
        "gradient_examples": measurer.gradients.sample_sizes,
        "layer_names": list(measurer.gradients.layers),
        "own_measures": list(definitions.measures),
        "own_scores": list(scores),
        "device": str(machine.device),
        "device_name": machine.name(),
        "processes": machine.processes,
        "versions": {"python": python_version(), "pcngd": pcngd.__version__, **_versions()},
        "commit": provenance.commit(),
        "definitions": digests,
        "likeness": likeness,
        "command": command_for(settings),
    }


def described(settings: Settings, definitions: Definitions) -> dict[str, Any]:
    """The options, which of them name the folder and are tuned, and the algorithm's place among those of its kind."""
    algorithm = settings.algorithm
    of_its_kind = [name for name, other in definitions.algorithms().items() if other.kind == algorithm.kind]
    works_for = None
    if isinstance(algorithm, Federated):
        works_for = "local_epochs" if algorithm.works_for == EPOCHS else "local_steps"
    return {
        **{name: value for group in settings.groups() for name, value in group.values().items()},
        "class_selection": settings.data.classes,
        "kind": algorithm.kind,
        "works_for": works_for,
        "rule_order": of_its_kind.index(algorithm.name),
        "named": named_options(settings),
        "tuned": [name for name, option, value in settings.active() if option.tuned and value is not None],
    }


def check_that_processes_agree(config: dict[str, Any], settings: Settings, machine: Machine) -> None:
    differences = {name: f"another {spelling(name)}" for name in settings.values() if name not in OWN_TO_A_MACHINE}
    differences |= {"data_fingerprint": "other data", "definitions": "other definitions"}
    configs = machine.gather({name: config[name] for name in differences})

    def compare() -> None:
        for rank, other in enumerate(configs):
            for name, difference in differences.items():
                if other[name] != config[name]:
                    raise BadInput(
                        f"process {rank} has {difference} than the first; give all the same command and data."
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
