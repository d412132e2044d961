"""Downloads that show progress, are checked, and go on where they were cut off."""

import hashlib
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from pcngd.errors import BadInput

ATTEMPTS, TIMEOUT_SECONDS, BLOCK = 3, 30, 2**16
RESTORE = "restore it, or use an empty DataFolder to download anew."


@dataclass(frozen=True)
class Published:
    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(published: Published, folder: Path) -> Path:
    """The file takes its name only once it is whole and checked."""
    final = folder / published.name
    partial = final.with_name(final.name + ".partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(final.with_name(f".{final.name}.lock")):  # a sweep's runs may all ask at once
            if not final.exists():
                _fetch_with_retries(published.url, partial)
                _check(partial, published)
                partial.replace(final)
    except (OSError, HTTPException) as error:
        raise BadInput(
            f"{published.name} is not in {folder}, and downloading it failed ({getattr(error, 'reason', error)}). "
            f"Try again, which goes on where this stopped, or put {published.url} there yourself."
        ) from None
    return final


def _fetch_with_retries(url: str, partial: Path) -> None:
    for attempts_left in reversed(range(ATTEMPTS)):
        before = _size(partial)
        try:
            _fetch(url, partial)
            return
        except (OSError, HTTPException):
            if not attempts_left or _size(partial) == before:
                raise


def _fetch(url: str, partial: Path) -> None:
    held = _size(partial)
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={held}-"} if held else {}), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to fetch
        raise
    held = held if response.status == HTTPStatus.PARTIAL_CONTENT else 0
    length = response.headers.get("Content-Length")
    total = held + int(length) if length else None
    bar = tqdm(desc=partial.stem, total=total, initial=held, unit="B", unit_scale=True, mininterval=1)
    with response, bar, partial.open("ab" if held else "wb") as file:
        while block := response.read1(BLOCK):
            bar.update(file.write(block))
    if total is not None and _size(partial) < total:
        raise ConnectionError(f"the connection closed after {_size(partial):,} of {total:,} bytes")


def _check(partial: Path, published: Published) -> None:
    if hashlib.md5(partial.read_bytes(), usedforsecurity=False).hexdigest() != published.md5:
        partial.unlink()
        raise BadInput(f"what came from {published.url} does not match its checksum, and was deleted; try again.")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
