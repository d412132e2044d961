"""Downloads, by torchvision, that a sweep's runs may all ask for at once."""

from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from pcngd.errors import BadInput

RESTORE = "restore it, or use an empty DataFolder to download anew."


def download(url: str, md5: str, folder: Path) -> Path:
    """The file takes its name only once it is whole and checked."""
    from torchvision.datasets.utils import download_url

    final = folder / url.rpartition("/")[2]
    partial = final.with_name(final.name + ".partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(final.with_name(f".{final.name}.lock")):
            if not final.exists():
                download_url(url, folder, partial.name, md5)
                partial.replace(final)
    except (OSError, HTTPException, RuntimeError) as error:
        raise BadInput(
            f"{final.name} is not in {folder}, and downloading it failed ({getattr(error, 'reason', error)}). "
            f"Try again, or put {url} there yourself."
        ) from None
    return final
