"""FedAvg on MNIST beside Flower and pfl, 10,000 clients against 100, stacking's gain, and FedProx and SCAFFOLD's cost.

python -m benchmarks.clients DataFolder [pcngd] [flower] [pfl] [scale] [stacking] [corrections]
    [--flower-python PATH] [--pfl-python PATH]
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.clients.job import NETWORKS
from benchmarks.clients.race import OURS, race
from benchmarks.clients.rounds import corrections, stacking
from benchmarks.clients.scale import scale
from benchmarks.measuring import hardware

PARTS = ["pcngd", "flower", "pfl", "scale", "stacking", "corrections"]
PEERS = {"flower": ("Flower", "flwr"), "pfl": ("pfl", "pfl")}  # by part: the name, and the package


def has_package(python: str, package: str) -> bool:
    look = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", look]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder", type=Path, help="where MNIST is, or gets downloaded to")
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}; default: all")
    for part, (name, _) in PEERS.items():
        parser.add_argument(f"--{part}-python", default=sys.executable, help=f"the interpreter that has {name}")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS, help="in the race; default: both")
    parser.add_argument("--rounds", type=int, default=100, help="the cap in the race, and the length of a scale run")
    parser.add_argument("--repeats", type=int, default=2, help="runs of each contender's best set-up, and of each size")
    given = parser.parse_intermixed_args()
    if set(given.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}.")
    if given.rounds < 2 or given.repeats < 1:
        parser.error("--rounds must be at least 2, since the first is start-up, and --repeats at least 1.")

    pythons = {OURS: sys.executable} if OURS in given.parts else {}
    for part, (name, package) in PEERS.items():
        if part in given.parts:
            python = shutil.which(getattr(given, f"{part}_python"))
            if not python or not has_package(python, package):
                parser.error(f"give --{part}-python an interpreter that has requirements-benchmark-{part}.txt.")
            pythons[name] = os.path.abspath(python)  # not resolved: a link is what makes it a virtual environment's

    data = given.DataFolder.absolute()
    print(hardware(torch.device("cpu")))
    with TemporaryDirectory() as scratch:
        parts = []
        for network in given.networks if pythons else ():
            parts.append(
                race(pythons, Path(scratch), data, network, torch.get_num_threads(), given.rounds, given.repeats)
            )
        if "scale" in given.parts:
            parts.append(scale(Path(scratch), data, given.rounds, given.repeats))
        parts += [part(data, 5 * given.repeats) for part in (stacking, corrections) if part.__name__ in given.parts]
        for paragraphs in parts:
            print("", "\n\n".join(paragraphs), sep="\n", flush=True)


if __name__ == "__main__":
    main()
