"""Clients that hold their own data: a folder with a file or a subfolder for each.

A process reads its own clients alone, and learns the others' class counts. From those, every process lays out the same
list of all examples, so classes are chosen, cut and split as in any data set. The others' inputs are ELSEWHERE.
"""

from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcngd.config.options import spelling
from pcngd.data.classes import warn_of_strays
from pcngd.data.clients import tables
from pcngd.data.clients.holding import Holding, from_arrays, from_images
from pcngd.data.clients.listing import TABLES, dealt_out, stem_and_ending
from pcngd.data.images.listing import visible
from pcngd.data.limits import check_classes
from pcngd.data.options import TABLE_OPTIONS, DataOptions
from pcngd.data.source import ELSEWHERE, Examples, Source
from pcngd.data.splits import named_splits
from pcngd.data.table.labels import Labels
from pcngd.data.wording import class_sizes
from pcngd.errors import BadInput, notice, say
from pcngd.machine import Machine


@dataclass(frozen=True)
class Block:
    """One client's examples of one split."""

    split: str
    client: int
    labels: np.ndarray  # as they are written, sorted


def read(options: DataOptions) -> Source:
    root, machine = Path(options.DataFolder), options.machine or Machine(torch.device("cpu"))
    clients, paths, holders = dealt_out(root, Path(options.results), machine)
    own: dict[int, Holding] = {}

    def tell_of(client: int) -> tuple[Holding, dict[str, Any]]:
        with redirect_stdout(None):  # or each of a thousand clients would have its lines
            own[client] = held = _holding(paths[clients[client]], options)
        counts = {split: np.unique(labels, return_counts=True) for split, labels in held.labels.items()}
        return replace(held, inputs={}, labels={}), counts

    told, counts = zip(*holders.from_each(tell_of), strict=True)
    _check_alike(clients, told, options)
    blocks = [
        Block(split, client, np.repeat(*counted[split]))
        for split in ("train", "valid", "test")
        for client, counted in enumerate(counts)
        if split in counted
    ]
    sizes = {block.split: 0 for block in blocks}
    for block in blocks:
        sizes[block.split] += len(block.labels)
    owners = np.repeat([block.client for block in blocks], [len(block.labels) for block in blocks])
    files = [file for one in told for file in one.details or ()]
    names, labels = _classes(blocks, files, lambda row: f"the client {clients[owners[row]]!r}", sizes["train"], options)
    say(f"Read {root}: {len(clients):,} clients with {len(labels):,} examples ({told[0].form}).")
    say(f"  classes: {class_sizes(names, labels)}")
    rows, parts = _own_rows(blocks, own)
    if files:
        fit = tables.fitting(pd.concat(parts), owners[rows != ELSEWHERE], files, holders)
        inputs = np.empty((0, 0))
    else:
        fit, inputs = None, np.concatenate(parts)
    source = Source.of_parts(names, Examples(inputs, rows, labels, owners), sizes, fit)
    return replace(source, group_names=clients, holders=holders)


def _holding(path: Path, options: DataOptions) -> Holding:
    if not path.is_dir():
        return from_arrays(path) if path.suffix.lower() == ".npz" else tables.from_tables({"train": path}, options)
    files = [(*stem_and_ending(file), file) for file in visible(path) if file.is_file()]
    splits = named_splits([(stem, file) for stem, ending, file in files if ending in TABLES])
    return tables.from_tables(splits, options) if "train" in splits else from_images(path, options)


def _check_alike(clients: list[str], told: tuple[Holding, ...], options: DataOptions) -> None:
    for client, one in zip(clients, told, strict=True):
        if one.form != told[0].form:
            raise BadInput(
                f"the client {client!r} holds {one.form}, and {clients[0]!r} {told[0].form}; save all alike."
            )
        for remark in one.remarks:
            notice(remark)
    if not told[0].details and (given := [name for name in TABLE_OPTIONS if getattr(options, name) is not None]):
        raise BadInput(f"{spelling(given[0])} is for tables, and the clients hold {told[0].form}; leave it out.")


def _classes(
    blocks: list[Block], files: list[tables.Described], where: Callable[[int], str], training: int, options: DataOptions
) -> tuple[list[str], np.ndarray]:
    written, labels = np.unique(np.concatenate([block.labels for block in blocks]), return_inverse=True)
    names = list(map(str, written))
    if files:
        tables.common_columns(files)  # first: a wrong column explains strange labels
        roles, label = files[0].roles, files[0].form["label"]
        found = Labels(names, labels, training, where, roles.as_text([label]))
        names, labels = found.classes(label in roles.texts, options.classes is not None)
    check_classes(len(names), options.DataFolder, "give each example its class, not a measurement")
    warn_of_strays(names, labels[:training], where, options.classes)
    return names, labels


def _own_rows(blocks: list[Block], own: dict[int, Holding]) -> tuple[np.ndarray, list[Any]]:
    """Where each example's input lies among this process's, and those inputs in pieces."""
    rows, parts, start = [], [], 0
    for block in blocks:
        if block.client in own:
            held = own[block.client]
            rows.append(start + np.argsort(held.labels[block.split], kind="stable"))
            parts.append(held.inputs[block.split])
            start += len(block.labels)
        else:
            rows.append(np.full(len(block.labels), ELSEWHERE))
    return np.concatenate(rows), parts
