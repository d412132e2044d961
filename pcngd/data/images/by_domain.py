"""Images from several domains, `<domain>/<class>/<image>`: a user's own, or PACS (Li, Yang, Song and Hospedales)."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pcngd.data.images import labelled_images, source_of
from pcngd.data.images.listing import is_image, name_of, visible
from pcngd.data.options import DataOptions
from pcngd.data.source import Source
from pcngd.data.wording import some_of
from pcngd.errors import BadInput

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
    results = Path(options.results)
    entries = [path for path in visible(root) if path.resolve() != results.resolve()]
    folders = [path for path in entries if path.is_dir() and any(inner.is_dir() for inner in visible(path))]
    if not folders:
        raise BadInput(f"{root} has no folder with folders in it; {HOW}. For <class>/<image>, use ImageFolder.")
    skipped = [path for path in entries if path not in folders]
    unlabelled = [name_of(path) for path in skipped if path.is_dir() and any(map(is_image, visible(path)))]
    if unlabelled:
        raise BadInput(f"in {root}, the images of {some_of(unlabelled)} are in no class's folder; {HOW}.")
    domains = [labelled_images(folder, results, skipped, HOW) for folder in folders]
    source = source_of(root, {"train": [pair for pairs in domains for pair in pairs]}, skipped, options)
    groups = np.repeat(np.arange(len(domains)), list(map(len, domains)))
    return replace(source, train=replace(source.train, groups=groups), group_names=list(map(name_of, folders)))
