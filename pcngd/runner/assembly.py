"""Puts a run's network, data and trainer together, and a stored run's network again."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pcngd import seeds
from pcngd.config import checks
from pcngd.data.prepare import Data, prepare
from pcngd.errors import BadInput, notice
from pcngd.machine import Machine, explain_lost_process
from pcngd.networks import heads, pretrained
from pcngd.runner import provenance
from pcngd.runner.settings import Settings
from pcngd.store import files
from pcngd.store.folder import load_tensors
from pcngd.store.measures import best_row
from pcngd.store.plan import Plan
from pcngd.training.by_class import ClassTrainer
from pcngd.training.by_domain import DomainTrainer
from pcngd.training.clients.trainer import ClientTrainer
from pcngd.training.trainer import Job, Trainer

# From a run's options by name, the shape of an input and the number of classes, to a new network.
Build = Callable[[Mapping[str, Any], tuple[int, ...], int], nn.Module]

TRAINERS: dict[str, Callable[[Job], Trainer[Any]]] = {
    "classes": ClassTrainer,
    "clients": ClientTrainer,
    "domains": DomainTrainer,
}


def assemble(settings: Settings, build: Build, machine: Machine, folder: Path) -> tuple[Trainer[Any], dict[str, str]]:
    """The trainer, and the digests of what its network is made of."""
    network, seed, name = settings.network, settings.run.seed, settings.network.Architecture
    assert seed is not None
    is_pretrained = checks.is_pretrained(name)
    options = settings.data.replaced(machine=machine if settings.algorithm.kind == "clients" else None)
    with explain_lost_process(settings.machine.process_timeout):
        data = pretrained.prepare_for_backbone(options, name) if is_pretrained else prepare(options)
    model, digests = new_network(build, settings.values(), data.shape, len(data.names), seed)
    _notice_missing_layers(model, settings)
    if network.init_from:
        digests["the run behind --init-from"] = _start_from(model, settings, data)
    elif is_pretrained:
        pretrained.fill_backbone(model.get_submodule("backbone"), folder / files.CHECKPOINT)
    if is_pretrained and network.freeze and settings.training.augment == "none":
        data = pretrained.with_features(data, model.get_submodule("backbone"), machine)
    job = Job(
        model,
        name,
        data,
        settings.algorithms,
        settings.family,
        settings.training,
        machine,
        seed,
        settings.data.data_seed,
    )
    return TRAINERS[settings.algorithm.kind](job), digests


def new_network(
    build: Build, options: Mapping[str, Any], shape: tuple[int, ...], classes: int, seed: int
) -> tuple[nn.Module, dict[str, str]]:
    seeds.seed_everything(seed)
    model = build(options, shape, classes)
    if options["loss"].startswith("ldam"):
        heads.give_cosine_head(model, classes)
    return model, {f"the network {options['Architecture']}": provenance.network_digest(model, shape)}


def stored_network(folder: Path, which: str, build: Build) -> tuple[nn.Module, list[dict[str, Any]]]:
    """With its measurements."""
    if which not in ("last", "best"):
        raise BadInput(f"a run keeps its 'last' and its 'best' weights, and no {which!r}.")
    config = config_of_finished_run(folder)
    rows = files.read_finished_metrics(folder, files.read_status(folder)["step"])
    with seeds.kept_as_they_are():
        model, digests = new_network(
            build, config, tuple(config["input_shape"]), len(config["classes"]), config["seed"]
        )
    model.to(torch.float64 if config["precision"] == "fp64" else torch.float32)
    _load(model, _best_weights(folder, rows) if which == "best" else folder / files.WEIGHTS, config["Architecture"])
    provenance.check_unedited(config.get("definitions", {}), digests, folder, accept_edits=True)
    return model, rows


def config_of_finished_run(folder: Path) -> dict[str, Any]:
    if not (folder / files.CONFIG).is_file():
        example = next(folder.glob(f"**/Sample*/{files.CONFIG}"), folder / "…" / "Sample1" / files.CONFIG).parent
        raise BadInput(f"{folder} is not a run's folder; give one that holds {files.CONFIG}, such as {example}.")
    state = files.read_status(folder)["state"]
    if state != files.FINISHED:
        fix = "run it again with a lower LR" if state == files.DIVERGED else "its command, run again, finishes it"
        raise BadInput(f"the run in {folder} is {state}, so it has no final network; {fix}.")
    needed = files.read_object(folder / files.CONFIG, "Architecture", "input_shape", "preprocessing")
    return files.read_config(folder) | needed


def _best_weights(folder: Path, rows: list[dict[str, Any]]) -> Path:
    best = best_row(rows)
    if best is None:
        raise BadInput(f"the run in {folder} had no validation data, so no step is its best; take its last weights.")
    if best is not rows[-1] and not (folder / files.BEST).exists():
        raise BadInput(
            f"the run in {folder} was best at step {best['step']}, and has no {files.BEST} from then; "
            "take its last weights, or repeat its command in another FolderName."
        )
    return folder / (files.WEIGHTS if best is rows[-1] else files.BEST)


def _load(model: nn.Module, path: Path, name: str, fix: str = "restore its definition") -> dict[str, Any]:
    weights = load_tensors(path)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise BadInput(
            f"{path} does not fit {name} as now defined ({str(error).splitlines()[1].strip()[:200]}); {fix}."
        ) from None
    return weights


def _start_from(model: nn.Module, settings: Settings, data: Data) -> str:
    network, classes = settings.network, len(data.names)
    folder = first_stage(Path(network.init_from or ""), settings.run.SampleIndex, settings.data.valid_from)
    config = config_of_finished_run(folder)
    if config["classes"] != data.names:
        raise BadInput(f"{folder} has other classes, or another order of them; give this run its data options.")
    if config["loss"].startswith("ldam") != settings.training.loss.startswith("ldam"):
        raise BadInput(
            f"--loss ldam has a last layer of its own; give both {folder} and this run that loss, or neither."
        )
    if settings.data.valid_from == "train" and config.get("valid_from") != "train":
        raise BadInput(f"{folder} trained on this run's validation examples; give both runs one --valid-from.")
    if config["preprocessing"] != data.preprocessing:
        notice(f"{folder} standardised its inputs by other training examples than this run's.")
    model.to(torch.float64 if settings.machine.precision == "fp64" else torch.float32)
    weights = _load(model, folder / files.WEIGHTS, network.Architecture, "give this run that one's network options")
    if network.retrain_head:
        seeds.seed_everything(seeds.derived_seed(settings.run.seed or 0, seeds.NEW_HEAD))
        heads.retrain_only_head(model, classes)
    if network.tau_norm is not None:
        heads.normalise_head(model, classes, network.tau_norm)
    return provenance.weights_digest(weights)


def first_stage(place: Path, replica: int, valid_from: str) -> Path:
    """A run's folder, or the same replica of the one setting below `place`. A search's losers do not count."""
    if not os.path.isdir(place):
        raise BadInput(f"--init-from {place} is no folder; name one run's folder, or one setting's.")
    if (place / files.CONFIG).exists():
        return place
    plan = Plan(place)
    losers = set(plan.losing_trials()) - set(plan.winning_trials())
    runs = [path.parent for path in place.glob(f"**/Sample{replica}/{files.CONFIG}") if path.parent not in losers]
    if len(runs) > 1:  # a search on held-out examples starts from the run that held them out too
        runs = [run for run in runs if files.read_config(run).get("valid_from", "test") == valid_from] or runs
    if len(runs) != 1:
        found = f"{len(runs)} runs, such as {runs[0]}" if runs else "no run"
        raise BadInput(
            f"--init-from {place} holds {found} for replica {replica}; name one run's folder, or one setting's."
        )
    return runs[0]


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
