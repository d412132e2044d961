"""One process of one contender, in that contender's interpreter. `python -m benchmarks.clients` starts it."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.clients.job import NETWORKS, SEED, Job, Judge

PACKAGES = {"pcngd": ["torch"], "Flower": ["flwr", "ray", "torch"], "pfl": ["pfl", "torch"]}


def keep_flower_off_the_network(home: Path) -> None:
    """Checked against the pinned Flower and its Ray, which read some of this when they are imported."""
    # Even with its usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless this file says.
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(home),
        FLWR_TELEMETRY_ENABLED="0",
        FLWR_DISABLE_UPDATE_CHECK="1",
        RAY_USAGE_STATS_ENABLED="0",
        # On Linux too: Ray takes the loopback address, and does not look for the route to a public DNS server.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )


def keep_pfl_off_the_network(meeting_place: Path) -> None:
    """Its processes would meet at torch's TCP store, which listens on every interface and asks DNS for their names.

    They meet in a file instead. The rounds' sums go through gloo either way.
    """
    join = torch.distributed.init_process_group

    def join_by_file(*arguments: Any, **options: Any) -> None:
        options["init_method"] = meeting_place.as_uri()
        join(*arguments, **options)

    torch.distributed.init_process_group = join_by_file
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if platform.system() == "Darwin" else "lo"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["export", *PACKAGES])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("data_folder", type=Path)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--launched", type=float)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rank", type=int, default=0)
    given = parser.parse_args()
    job = Job(str(given.scratch / "job.npz"), given.network)

    # Each interpreter has only its own contender's packages.
    if given.name == "export":
        from benchmarks.clients import ours

        ours.export(job, given.data_folder)
        return
    torch.manual_seed(SEED + given.rank)
    judge = Judge(job, given.rounds, given.launched)
    if given.name == "pcngd":
        from benchmarks.clients import ours

        ours.train(job, judge, given.data_folder)
    elif given.name == "Flower":
        keep_flower_off_the_network(given.scratch / "home")
        from benchmarks.clients import with_flower

        with_flower.train(job, judge, given.processes, given.threads)
    else:
        keep_pfl_off_the_network(given.scratch / f"meeting-{given.launched}")
        from benchmarks.clients import with_pfl

        with_pfl.train(job, judge)
    if given.rank == 0:
        judge.laps.versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES[given.name])
        judge.laps.save(given.scratch / "laps.json")


if __name__ == "__main__":
    main()
