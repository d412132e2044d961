"""How large a user's data may be. Each limit is far above real use: passing one nearly always means a mistake."""

from pathlib import Path

from pcngd.errors import BadInput

MOST_CLASSES = 50_000
MOST_COLUMNS = 100_000
MOST_CATEGORIES = 100  # of a table's column, that get an input each
LONGEST_SIDE = 2048  # of a network's input
MOST_PIXELS = 150_000_000  # in one image file
MOST_UNPACKED = 2**30  # bytes of a compressed table, a workbook or a Parquet file


def check_classes(count: int, where: str, fix: str) -> None:
    if count > MOST_CLASSES:
        raise BadInput(f"{where} has {count:,} classes, and the limit is {MOST_CLASSES:,}; {fix}.")


def check_columns(count: int, where: str, fix: str = "keep fewer") -> None:
    if count > MOST_COLUMNS:
        raise BadInput(f"{where} has {count:,} columns, and the limit is {MOST_COLUMNS:,}; {fix}.")


def check_unpacked(size: int, path: Path, fix: str) -> None:
    if size > MOST_UNPACKED:
        raise BadInput(f"{path} unpacks to more than the limit of {MOST_UNPACKED / 2**30:g} GiB; {fix}.")
