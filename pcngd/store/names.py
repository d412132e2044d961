"""Values as parts of a folder's name."""

import hashlib
import re

LONGEST_VALUE, LONGEST_NAME, DIGEST_LENGTH = 40, 180, 8


def word(value: object) -> str:
    """Safe in any file system. Where that loses something, a digest keeps two values apart."""
    text = repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
    if re.fullmatch(r"[A-Za-z0-9.,+:-]+", text):
        return shortened(text.replace(":", "="), LONGEST_VALUE)
    return f"{re.sub(r'[^A-Za-z0-9.,+-]', '-', text)[:LONGEST_VALUE]}~{digest(text)}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}~{digest(text)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:DIGEST_LENGTH]


def short_digest(description: object) -> str:
    """Of plain values and their collections."""
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]
