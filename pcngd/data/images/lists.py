"""Images that a file lists with their labels, as do the lists of ImageNet-LT, Places-LT and iNaturalist."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from pcngd.data.file_names import split_files
from pcngd.data.images import source_of
from pcngd.data.images.decoding import SUFFIXES
from pcngd.data.options import DataOptions
from pcngd.data.source import Source
from pcngd.data.table.formats import sheets_of_splits, with_names
from pcngd.data.table.kinds import TEXT
from pcngd.data.table.layout import Layout, first_layout
from pcngd.data.table.roles import Roles
from pcngd.data.table.rows import Files
from pcngd.data.table.sheet import Sheet, lines_of
from pcngd.errors import BadInput, notice

HOW = "for ImageList, DataFolder must be a list of paths and labels, or a folder with such lists for train and test"
_PATH = rf"[^\t]*?(?:{'|'.join(map(re.escape, SUFFIXES))})"
_LINE = re.compile(rf'"?(?P<path>{_PATH})"?(?:[\s,;]+"?(?P<label>[^\t,;"]+)"?)?', re.IGNORECASE)


def read(options: DataOptions) -> Source:
    place = Path(options.DataFolder)
    paths = split_files(place, HOW)
    sheets = {split: _as_list(found) for split, found in sheets_of_splits(paths, options).items()}
    first = first_layout(sheets["train"][0], options.header_line)
    column = _path_column(first)
    roles = Roles(first, options, not_label=column)
    for other in roles.inputs:
        other.kind = TEXT  # no input, so no cell can be wrong
    files = Files(sheets, first, roles, options)
    for path in files.unlabelled:
        notice(f"{path} has no labels, so it is no test split.")
    names, _, labels = files.classes()
    listed = [cell.strip().replace("\\", "/") for cell in files.table[column]]
    root = _root(paths["train"], listed[0], options)
    images = [root / path for path in listed]
    if missing := [row for row, path in enumerate(images) if not os.path.isfile(path)]:
        raise BadInput(
            f"{files.where(missing[0], column)}: there is no file {images[missing[0]]} ({len(missing):,} of the "
            f"{len(images):,} images are missing); correct the list, or give the paths' folder with --image-root."
        )
    return source_of(place, names, list(zip(images, labels.tolist(), strict=True)), files.sizes, options)


def _as_list(sheets: list[Sheet]) -> list[Sheet]:
    """A plain list has no header, and its paths may hold spaces. Anything else is a table."""
    path = sheets[0].path
    lines = {number: line.strip() for number, line in enumerate(lines_of(sheets[0].utf8), start=1) if line.strip()}
    if not lines or not _LINE.fullmatch(lines[min(lines)]):
        return sheets
    rows = {}
    for number, line in lines.items():
        parts = _LINE.fullmatch(line)
        if parts is None:
            raise BadInput(f"{path}, line {number}: {line[:60]!r} is not an image's path and its label; correct it.")
        rows[number] = parts.groups("")
    cells = pd.DataFrame(list(rows.values()), list(rows), ["path", "label"], object)
    return [replace(with_names(path, "paths and labels", cells), label="label")]


def _path_column(layout: Layout) -> str:
    """The first, since masks are usually listed after the images."""
    for name in layout.names:
        if all(re.fullmatch(_PATH, cell.strip(), re.IGNORECASE) for cell in layout.first_cells(name)[:5]):
            return name
    raise BadInput(f"no column of {layout.sheet.path} holds the names of image files, with their endings; {HOW}.")


def _root(listing: Path, first_image: str, options: DataOptions) -> Path:
    if options.image_root:
        return Path(options.image_root)
    folder = listing.absolute().parent
    if not os.path.exists(folder / first_image) and os.path.exists(folder.parent / first_image):
        return folder.parent
    return folder
