"""A finished run's network: to load it, or to start a second stage from it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pcngd import seeds
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, notice
from pcngd.networks import heads
from pcngd.networks.digest import network_digest, weights_digest
from pcngd.runner.provenance import check_unedited
from pcngd.runner.settings import Settings
from pcngd.store import files, migrations
from pcngd.store.finished import Finished, read_finished
from pcngd.store.folder import load_tensors
from pcngd.store.measures import Row, best_row
from pcngd.store.names import short_digest
from pcngd.store.plan import Plan
from pcngd.training.losses import parts_of

# From a run's options by name, the shape of an input and the number of classes, to a new network.
Build = Callable[[Mapping[str, Any], tuple[int, ...], int], nn.Module]


def new_network(build: Build, options: Mapping[str, Any], shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    seeds.seed_everything(seed)
    model = build(options, shape, classes)
    migrations.initialise_as_then(model.state_dict(), options)
    return model


def stored_network(folder: Path, which: str, build: Build) -> tuple[nn.Module, list[Row]]:
    """With its measurements."""
    if which not in ("last", "best"):
        raise BadInput(f"a run keeps its 'last' and its 'best' weights, and no {which!r}.")
    run = finished_run(folder)
    config = run.config
    shape = tuple(config["input_shape"])
    with seeds.kept_as_they_are():
        model = new_network(build, config, shape, len(config["classes"]), config["seed"])
        digests = {f"the network {config['Architecture']}": network_digest(model, shape)}
    path = _best_weights(folder, run.rows) if which == "best" else folder / files.WEIGHTS
    _load(model, path, config, fix="restore its definition")
    check_unedited(config["definitions"], digests, folder, accept_edits=True)
    return model, run.rows


def finished_run(folder: Path) -> Finished:
    if not (folder / files.CONFIG).is_file():
        example = next(folder.glob(f"**/Sample*/{files.CONFIG}"), folder / "…" / "Sample1" / files.CONFIG).parent
        raise BadInput(f"{folder} is not a run's folder; give one that holds {files.CONFIG}, such as {example}.")
    run = read_finished(folder)
    if run is None:
        state = files.read_status(folder)["state"]
        fix = "run it again with a lower LR" if state == files.DIVERGED else "its command, run again, finishes it"
        raise BadInput(f"the run in {folder} is {state}, so it has no final network; {fix}.")
    files.read_object(folder / files.CONFIG, "Architecture", "input_shape", "preprocessing")  # names what is missing
    return run


def start_from_first_stage(model: nn.Module, settings: Settings, data: Data) -> tuple[str, str]:
    """Loads the weights that --init-from names. Returns a digest of them, and one of the setting that made them."""
    network = settings.network
    folder = first_stage(Path(network.init_from or ""), settings.run.SampleIndex, settings.data.valid_from)
    config = finished_run(folder).config
    _check_first_stage(folder, config, settings, data)
    weights = _load(model, folder / files.WEIGHTS, settings.values(), fix="give this run that one's network options")
    if network.retrain_head:
        seeds.seed_everything(seeds.derived_seed(settings.run.seed or 0, seeds.NEW_HEAD))
        heads.retrain_only_head(model, len(data.names))
    if network.tau_norm is not None:
        heads.normalise_head(model, len(data.names), network.tau_norm)
    setting = [folder.absolute().parts[-4:-1], config["data_fingerprint"], config["likeness"], config["budget"]]
    return weights_digest(weights), short_digest(setting)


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


def _check_first_stage(folder: Path, config: Mapping[str, Any], settings: Settings, data: Data) -> None:
    if config["classes"] != data.names:
        raise BadInput(f"{folder} has other classes, or another order of them; give this run its data options.")
    loss = settings.training.loss_entry
    has_head = config["has_loss_head"] or parts_of(loss).head is not None
    if has_head and config["loss"].partition(":")[0] != loss.name:
        raise BadInput(
            f"{folder} has --loss {config['loss']} and this run {loss}, of which one has a last layer of its own; "
            "give both runs that loss, or neither."
        )
    if {config["Architecture"], settings.network.Architecture} == set(migrations.RENAMED_NETWORK):
        raise BadInput(f"{folder} trained a {config['Architecture']}; give this run that Architecture.")
    if settings.data.valid_from == "train" and config.get("valid_from") != "train":
        raise BadInput(f"{folder} trained on this run's validation examples; give both runs one --valid-from.")
    if config["preprocessing"] != data.preprocessing:
        notice(f"{folder} standardised its inputs by other training examples than this run's.")


def _best_weights(folder: Path, rows: list[Row]) -> Path:
    best = best_row(rows)
    if best is None:
        raise BadInput(f"the run in {folder} had no validation data, so no step is its best; take its last weights.")
    if best is rows[-1]:
        return folder / files.WEIGHTS
    if not (folder / files.BEST).exists():
        raise BadInput(
            f"the run in {folder} was best at step {best['step']}, and has no {files.BEST} from then; "
            "take its last weights, or repeat its command in another FolderName."
        )
    return folder / files.BEST


def _load(model: nn.Module, path: Path, options: Mapping[str, Any], fix: str) -> dict[str, Any]:
    model.to(torch.float64 if options["precision"] == "fp64" else torch.float32)
    weights = load_tensors(path)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise BadInput(f"{path} does not fit {options['Architecture']} as now defined ({cause}); {fix}.") from None
    return weights
