"""Clients that hold their own data: a folder with a file or a subfolder for each.

A process reads its own clients alone, and learns the others' labels and a digest of each of their examples. From those,
every process lays out the same list of all examples, so classes are chosen, cut and split as in any data set. The
others' inputs are ELSEWHERE.
"""

from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcngd.config.options import spelling
from pcngd.data.classes import common_spellings, warn_of_strays
from pcngd.data.clients import tables
from pcngd.data.clients.holders import Holders
from pcngd.data.clients.holding import Holding, from_arrays, from_images
from pcngd.data.clients.listing import dealt_out, is_table
from pcngd.data.file_names import SPLITS, named_splits, visible
from pcngd.data.images.pictures import Pictures
from pcngd.data.limits import check_classes
from pcngd.data.options import TABLE_OPTIONS, DataOptions
from pcngd.data.source import ELSEWHERE, Encoded, Examples, Fit, Source
from pcngd.data.table.labels import Labels
from pcngd.data.wording import class_sizes, some_of
from pcngd.errors import BadInput, notice, say
from pcngd.machine import Machine


def read(options: DataOptions) -> Source:
    root = Path(options.DataFolder)
    clients, paths, holders = dealt_out(root, Path(options.results), options.machine or Machine(torch.device("cpu")))
    held = {}  # the inputs of this process's clients

    def tell_of(client: int) -> Holding:
        with redirect_stdout(None):  # or each of a thousand clients would have its lines
            holding = _holding(paths[clients[client]], options)
        held[client] = holding.inputs
        holding = replace(holding, inputs=None)
        return holding.split_alone(clients[client]) if options.private else holding

    told = holders.from_each(tell_of)
    _check_alike(clients, told, options)
    owners = np.repeat(np.arange(len(clients)), [len(holding.labels) for holding in told])
    splits = np.concatenate([holding.splits for holding in told])
    written, codes = np.unique(np.concatenate([holding.labels for holding in told]), return_inverse=True)
    order = np.lexsort((codes, owners, splits))
    # In a private run there is a test split even if it is empty, since the clients must not be split together.
    always = ("train", "test") if options.private else ("train",)
    counts = np.bincount(splits, minlength=len(SPLITS)).tolist()
    sizes = {split: count for split, count in zip(SPLITS, counts, strict=True) if count or split in always}
    is_here = np.isin(owners, holders.own())
    rows = np.where(is_here, is_here.cumsum() - 1, ELSEWHERE)
    say(f"Read {root}: {len(clients):,} clients with {len(owners):,} examples ({told[0].form}).")

    def where(place: int) -> str:
        return f"the client {clients[owners[order[place]]]!r}"

    inputs = np.empty((0, 0))
    fit = None
    cautions: list[str] = []
    digests: np.ndarray | None
    if told[0].details:
        table = tables.Tables(held, told, holders)
        labelling = Labels(list(map(str, written)), codes[order], sizes["train"], where, table.roles)
        names, numbers = labelling.classes()
        screening = table.screened(names, dict(zip(labelling.written, numbers.tolist(), strict=True)))
        digests = table.digests(screening)
        fit = table.fitting(screening, owners[is_here])
        cautions = screening.cautions
    else:
        names, numbers = _classes(written, told, options)
        digests = np.concatenate([np.asarray(holding.digests) for holding in told])
        inputs, fit = _joined(list(held.values()), holders)
    labels = numbers[codes]
    say(f"  classes: {class_sizes(names, labels)}")
    warn_of_strays(names, labels[order[: sizes["train"]]], where, options.classes)
    examples = Examples(inputs, rows, labels, owners, digests=digests).pick(order)
    return Source.of_parts(names, examples, sizes, fit=fit, group_names=clients, holders=holders, cautions=cautions)


def _holding(path: Path, options: DataOptions) -> Holding:
    if is_table(path):
        return tables.from_tables({"train": path}, options)
    if not path.is_dir():
        return from_arrays(path)
    splits = named_splits(list(filter(is_table, visible(path))))
    has_folders = any(inner.is_dir() for inner in visible(path))
    if "train" in splits and not (has_folders and splits["train"].stem.lower() != "train"):
        return tables.from_tables(splits, options)
    return from_images(path, options)


def _check_alike(clients: list[str], told: Sequence[Holding], options: DataOptions) -> None:
    form = told[0].form
    for client, holding in zip(clients, told, strict=True):
        if holding.form != form:
            raise BadInput(f"the client {client!r} holds {holding.form}, and {clients[0]!r} {form}; save all alike.")
        for remark in holding.remarks:
            notice(remark)
    if not told[0].details and (given := [name for name in TABLE_OPTIONS if getattr(options, name) is not None]):
        raise BadInput(f"{spelling(given[0])} is for tables, and the clients hold {form}; leave it out.")


def _classes(written: np.ndarray, told: Sequence[Holding], options: DataOptions) -> tuple[list[str], np.ndarray]:
    """The names of the classes of arrays or images, and the class of each label that is `written`."""
    check_classes(len(written), options.DataFolder, "give each example its class, not a measurement")
    if written.dtype.kind != "U":
        return list(map(str, written)), np.arange(len(written))
    spellings = common_spellings([holding.labels.tolist() for holding in told])
    if options.private and (others := [label for label, usual in spellings.items() if label != usual]):
        raise BadInput(f"in a run that reports an ε, all clients must spell a class alike; rename {some_of(others)}.")
    names, numbers = np.unique([spellings[label] for label in written], return_inverse=True)
    return names.tolist(), numbers


def _joined(inputs: list[Any], holders: Holders) -> tuple[np.ndarray, Fit | None]:
    """This process's arrays or images as one array, and the scaling that any client's 16-bit images need."""
    if not isinstance(inputs[0], Pictures):
        return np.concatenate(inputs), None
    pictures = Pictures.joined(inputs)

    def fit(train: np.ndarray) -> tuple[Encoded, dict[str, Any]]:
        extremes = holders.machine.share(lambda: pictures.extremes(train))
        return pictures.scaled([value for values in extremes for value in values])

    return pictures.pixels, fit if any(holders.machine.share(pictures.is_deep.any)) else None
