"""Finds the clients in a folder, and deals them out to the processes. It opens nothing of a client's."""

from pathlib import Path

import numpy as np

from pcngd.data.clients.holders import Holders
from pcngd.data.file_names import SPLIT_NAMES, name_of, split_in, unpacked_name, visible
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice
from pcngd.machine import Machine

HOW = "for ClientFolder, DataFolder must hold a .npz file, a table or a folder for each client"
TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".arff", ".dat", ".jsonl")


def dealt_out(root: Path, results: Path, machine: Machine) -> tuple[list[str], dict[str, Path], Holders]:
    """All clients' names, and the paths of those that this process sees. A client goes to a process that sees it."""
    paths: dict[str, Path] = {}

    def look() -> list[str]:
        paths.update(_clients_in(root, results))
        return list(paths)

    seen = [set(names) for names in machine.share(look)]
    names = sorted(set().union(*seen))
    ranks = []
    loads = [0] * len(seen)
    for name in names:
        ranks.append(min((rank for rank, some in enumerate(seen) if name in some), key=loads.__getitem__))
        loads[ranks[-1]] += 1
    if not all(loads):
        raise BadInput(f"of the {len(names):,} clients, none is left for process {loads.index(0)}; start fewer.")
    return names, paths, Holders(np.array(ranks), machine)


def is_table(path: Path) -> bool:
    return path.is_file() and unpacked_name(path).suffix.lower() in TABLES


def _clients_in(root: Path, results: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise BadInput(f"there is no folder {root}; {HOW}.")
    clients: dict[str, Path] = {}
    skipped = []
    for path in (path for path in visible(root) if path.resolve() != results.resolve()):
        name = name_of(path) if path.is_dir() else unpacked_name(path).stem
        if not (path.is_dir() or is_table(path) or path.suffix.lower() == ".npz"):
            skipped.append(path.name)
        elif name.lower() in SPLIT_NAMES:
            raise BadInput(f"{path} has the name of a split, but {HOW}; move its examples into the clients' own.")
        elif clients.setdefault(name, path) != path:
            raise BadInput(f"both {clients[name]} and {path} would be the client {name!r}; rename one.")
    if not clients:
        raise BadInput(f"{root} holds no client; {HOW}.")
    by_split = {split_in(name): path for name, path in clients.items()}
    if held := "train" in by_split and (by_split.get("test") or by_split.get("valid")):
        raise BadInput(
            f"{by_split['train']} and {held} have the names of splits, but {HOW}; "
            "give each client a folder of its own, with train and test in it."
        )
    if skipped:
        notice(f"skipped, as neither .npz nor {', '.join(TABLES)}: {some_of(skipped)}.")
    return clients
