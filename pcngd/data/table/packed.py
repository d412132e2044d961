"""A file's bytes, unpacked if they are compressed."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pcngd.data.limits import check_unpacked
from pcngd.data.signatures import format_of
from pcngd.errors import BadInput

ZIP = b"PK\x03\x04"


def unpacked(path: Path) -> bytes:
    content = path.read_bytes()
    if format_of(content):  # some are zip archives within
        return content
    for beginning, unpacking in UNPACKERS.items():
        if content.startswith(beginning):
            blocks: list[bytes] = []
            with unpacking(path) as file:
                while block := file.read(2**24):
                    blocks.append(block)
                    check_unpacked(sum(map(len, blocks)), path, "unpack it first")
            return b"".join(blocks)
    return content


@contextmanager
def _unzipping(path: Path) -> Iterator[Any]:
    """A workbook is a zip archive too, and stays as it is."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) > 1 and "xl/workbook.xml" not in names:
            raise BadInput(f"{path} is an archive of {len(names)} files; unpack it, or save the table as .xlsx or CSV.")
        with archive.open(names[0]) if len(names) == 1 else path.open("rb") as file:
            yield file


UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    ZIP: _unzipping,
}
