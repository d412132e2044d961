"""Images from several domains, `<domain>/<class>/<image>`: a user's own, or PACS (Li, Yang, Song and Hospedales)."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from pcngd.data.file_names import SPLITS, name_of, split_in, visible
from pcngd.data.images import numbered, source_of
from pcngd.data.images.decoding import is_image
from pcngd.data.images.folders import Folders, holds_only_folders
from pcngd.data.options import DataOptions
from pcngd.data.source import Source
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

HOW = "DataFolder must hold a folder for each domain, and each of those a folder of images for each class"
PACS_DOMAINS = ["art_painting", "cartoon", "photo", "sketch"]


def read(options: DataOptions) -> Source:
    root = Path(options.DataFolder)
    if not root.is_dir():
        raise BadInput(f"there is no folder {root}; for DomainFolder, {HOW}.")
    return _read(root, options)


def read_pacs(options: DataOptions) -> Source:
    given = Path(options.DataFolder)
    root = given / "PACS" if (given / "PACS").is_dir() else given
    if not any((root / name).is_dir() for name in PACS_DOMAINS):
        raise BadInput(
            f"{root} has none of the folders {', '.join(PACS_DOMAINS)}. PACS is not downloaded for you; "
            "unpack it there as <domain>/<class>/<image>, or use DomainFolder for other images."
        )
    return _read(root, options)


def _read(root: Path, options: DataOptions) -> Source:
    """All domains, whichever the run uses, so that all splits share one cache of decoded images."""
    folders = Folders(options, HOW)
    entries = folders.entries(root)
    domains = [path for path in entries if path.is_dir() and any(inner.is_dir() for inner in visible(path))]
    if not domains:
        raise BadInput(f"{root} has no folder with folders in it; {HOW}. For <class>/<image>, use ImageFolder.")
    folders.skipped += [path for path in entries if path not in domains]
    unlabelled = [name_of(path) for path in folders.skipped if path.is_dir() and any(map(is_image, visible(path)))]
    if unlabelled:
        raise BadInput(f"in {root}, the images of {some_of(unlabelled)} are in no class's folder; {HOW}.")
    for domain in domains:
        if split_in(domain.name) and all(holds_only_folders(path) for path in visible(domain) if path.is_dir()):
            raise BadInput(
                f"{domain} looks like a split, not a domain; arrange the images as <domain>/<split>/<class>."
            )
    found = [folders.splits(domain, needs_train=False) for domain in domains]
    if not any("train" in splits for splits in found):
        raise BadInput(f"the domains in {root} have folders for splits, and none has a train/; add one.")
    for remark in folders.remarks():
        notice(remark)
    parts = {
        (split, number): splits[split] for split in SPLITS for number, splits in enumerate(found) if split in splits
    }
    sizes = Counter[str]()
    for (split, _), images in parts.items():
        sizes[split] += len(images)
    groups = np.repeat([number for _, number in parts], list(map(len, parts.values())))
    source = source_of(root, *numbered(list(parts.values())), sizes, options, groups)
    return replace(source, group_names=list(map(name_of, domains)))
