"""Puts a run's data, network and trainer together."""

import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from pcngd.config import checks
from pcngd.data.prepare import Data, prepare
from pcngd.errors import notice
from pcngd.machine import Machine, explain_lost_process
from pcngd.networks import pretrained
from pcngd.networks.digest import network_digest
from pcngd.runner.settings import Settings
from pcngd.runner.stored_networks import Build, new_network, start_from_first_stage
from pcngd.store import files
from pcngd.training.by_class import ClassTrainer
from pcngd.training.by_domain import DomainTrainer
from pcngd.training.clients.trainer import ClientTrainer
from pcngd.training.losses import parts_of
from pcngd.training.trainer import Job, Trainer

TRAINERS: dict[str, Callable[[Job], Trainer[Any]]] = {
    "classes": ClassTrainer,
    "clients": ClientTrainer,
    "domains": DomainTrainer,
}


@dataclass(frozen=True)
class Origin:
    """Digests of where a run's first weights come from."""

    definitions: dict[str, str]  # of this replica's
    likeness: dict[str, str]  # of what all replicas share


def assemble(
    settings: Settings, build: Build, machine: Machine, folder: Path, stored: Mapping[str, Any] | None = None
) -> tuple[Trainer[Any], Origin]:
    """`stored` is the config of the run that goes on, if there is one."""
    network = settings.network
    seed = settings.run.seed
    assert seed is not None
    data = _read_data(settings, machine)

    options = settings.values() | {"began_with": stored and stored["began_with"]}
    options["has_loss_head"] = parts_of(settings.training.loss_entry).head is not None
    what = f"the network {network.Architecture}"
    with redirect_stderr(io.StringIO()):  # the run's own network gives any notice
        likeness = {what: network_digest(new_network(build, options, data.shape, len(data.names), 0), data.shape)}
    model = new_network(build, options, data.shape, len(data.names), seed)
    origin = Origin({what: network_digest(model, data.shape)}, likeness)
    _notice_missing_layers(model, settings)

    is_pretrained = checks.is_pretrained(network.Architecture)
    if network.init_from:
        of_weights, of_setting = start_from_first_stage(model, settings, data)
        origin.definitions["the run behind --init-from"] = of_weights
        origin.likeness["the first stage"] = of_setting
    elif is_pretrained:
        pretrained.fill_backbone(model.get_submodule("backbone"), folder / files.CHECKPOINT)
    if is_pretrained and network.freeze and settings.training.augment == "none":
        data = pretrained.with_features(data, model.get_submodule("backbone"), machine)

    job = Job(
        model=model,
        network_name=network.Architecture,
        data=data,
        algorithms=settings.algorithms,
        family_options=settings.family,
        options=settings.training,
        machine=machine,
        seed=seed,
        data_seed=settings.data.data_seed,
    )
    return TRAINERS[settings.algorithm.kind](job), origin


def _read_data(settings: Settings, machine: Machine) -> Data:
    options = settings.data
    if settings.algorithm.kind == "clients":  # whose processes may each read their own
        options = options.replaced(machine=machine)
    with explain_lost_process(settings.machine.process_timeout):
        if checks.is_pretrained(settings.network.Architecture):
            return pretrained.prepare_for_backbone(options, settings.network.Architecture)
        return prepare(options)


def _notice_missing_layers(model: nn.Module, settings: Settings) -> None:
    network = settings.network
    wanted = {
        f"GF={network.GF}": (network.GF, nn.GroupNorm),
        f"DP={network.DP}": (network.DP, nn.modules.dropout._DropoutNd),
        "--norm batch": (network.norm == "batch", nn.modules.batchnorm._BatchNorm),
    }
    for given, (is_asked, layer) in wanted.items():
        if is_asked and not any(isinstance(module, layer) for module in model.modules()):
            notice(f"{network.Architecture} has no such layer, so {given} may change nothing.")
