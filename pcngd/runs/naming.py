"""The path of a run's folder, which spells out every setting that changes the result."""

import hashlib
import os
import re
from pathlib import Path

from pcngd.data import BUILT_IN
from pcngd.runs import files
from pcngd.runs.declare import DATA, NETWORK, RULE
from pcngd.runs.settings import FIELDS, Settings

LONGEST_VALUE, LONGEST_NAME, DIGEST_LENGTH = 40, 180, 8


def run_path(settings: Settings) -> Path:
    return Path(settings.FolderName, setting_path(settings), f"Sample{settings.SampleIndex}")


def setting_path(settings: Settings) -> Path:
    """What the replicas of one setting share."""
    source = [] if settings.Dataset in BUILT_IN else [_word(Path(settings.DataFolder).absolute().name)]
    parts = {
        DATA: [settings.Dataset, *source],
        NETWORK: [_word(settings.Architecture), f"GF{settings.GF}", f"DP{_word(settings.DP)}"],
        RULE: [settings.algorithm, f"LR{_word(settings.LR)}", f"BS{settings.BS}"],
    }
    for name, declared in FIELDS.items():
        value, label = getattr(settings, name), name.replace("_", "-")
        if name == "horizon" and value is None and settings.schedule != "constant":
            value = f"{settings.epochs}epochs" if settings.steps is None else settings.steps
            value = value if settings.rounds is None else f"{settings.rounds}rounds"
        if declared.metadata["named_in"] and value != declared.default:
            parts[declared.metadata["named_in"]].append(label if value is True else f"{label}-{_word(value)}")
    data, *rest = (shortened("_".join(words), LONGEST_NAME) for words in parts.values())
    return Path(_apart_from_namesakes(data, settings) if source else data, *rest)


def _apart_from_namesakes(name: str, settings: Settings) -> str:
    """Data that have moved keep their folder. Other data of that name (b/x.npz after a/x.npz) get their own."""
    ours = os.path.realpath(settings.DataFolder)
    apart = f"{name}~{_digest(ours)}"
    earlier = next(Path(settings.FolderName, name).glob(f"*/*/Sample*/{files.CONFIG}"), None)
    theirs = files.read_object(earlier).get("data_path", ours) if earlier else ours
    return apart if Path(settings.FolderName, apart).exists() or (theirs != ours and os.path.exists(theirs)) else name


def _word(value: object) -> str:
    """Safe in any file system. Where that loses something, a digest keeps two values apart."""
    text = repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
    if re.fullmatch(r"[A-Za-z0-9.,+:-]+", text):
        return shortened(text.replace(":", "="), LONGEST_VALUE)
    return f"{re.sub(r'[^A-Za-z0-9.,+-]', '-', text)[:LONGEST_VALUE]}~{_digest(text)}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}~{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:DIGEST_LENGTH]
