"""Opening a text file in whichever encoding it was saved."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pcngd.errors import BadInput

CODECS = {
    "UTF-8": "utf-8-sig",
    "UTF-16": "utf-16",
    "UTF-16LE": "utf-16-le",
    "UTF-16BE": "utf-16-be",
    "UTF-32": "utf-32",
    "Windows-1252": "cp1252",
}
# UTF-32's mark begins like UTF-16's, so it comes first.
MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "UTF-8": (codecs.BOM_UTF8,),
}
NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive; save the table as CSV",
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ"): "compressed; unpack it first",
    (b"PAR1\x15", b"\x93NUMPY", b"\x80\x04", b"\x80\x05"): "a binary file; save the table as CSV",
}
SAMPLE_LINES, SAMPLE_CHARACTERS, FEWEST_LINES = 200, 2**20, 10


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def at(cls, path: Path) -> "TextFile":
        try:
            return cls(path, _encoding(path))
        except OSError as error:
            raise BadInput(f"cannot read {path} ({error.strerror}); check its name and its permissions.") from None

    def lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=CODECS[self.encoding]) as file:
                yield from file
        except UnicodeError:
            raise BadInput(f"{self.path} is not text in {self.encoding} or UTF-8; save it as UTF-8.") from None

    def first_lines(self, after: int = 0) -> list[str]:
        """Enough of the file to tell its form: some lines more than `after`, not counting blank ones."""
        sample, filled, characters = [], 0, 0
        for line in self.lines():
            sample.append(line)
            filled += len(sample) > after and not line.isspace()
            characters += len(line)
            if filled >= SAMPLE_LINES or (characters > SAMPLE_CHARACTERS and filled >= FEWEST_LINES):
                break
        if not any(line.strip() for line in sample):
            raise BadInput(f"{self.path} is empty; export the table again.")
        return sample


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        block = file.read(2**20)
        for beginnings, what in NOT_TEXT.items():
            if block.startswith(beginnings):
                raise BadInput(f"{path} is {what}.")
        for encoding, marks in MARKS.items():
            if block.startswith(marks):
                return encoding
        for encoding, high_bytes in (("UTF-16LE", block[1::2]), ("UTF-16BE", block[::2])):
            if high_bytes.count(0) > len(high_bytes) / 2:
                return encoding
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block:
                decoder.decode(block)
                block = file.read(2**20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "Windows-1252"
    return "UTF-8"
