"""The path of a run's folder, which spells out every setting that changes the result."""

import os
from collections.abc import Mapping
from glob import escape
from pathlib import Path
from typing import Any

from pcngd.config.options import DATA, NETWORK, RULE
from pcngd.config.training import spans_horizon
from pcngd.errors import BadInput
from pcngd.runner.settings import Settings
from pcngd.store import files, first_release
from pcngd.store.names import LONGEST_NAME, digest, shortened, word

PARTS = (DATA, NETWORK, RULE)


def named_options(settings: Settings) -> dict[str, list[str]]:
    """By part of the path: the options that change the result and are not at their default."""
    changed = {name: one for name, one, value in settings.active() if value != settings.defaults[name]}
    return {part: [name for name, one in changed.items() if one.named_in == part] for part in PARTS}


def run_path(settings: Settings) -> Path:
    """The first release let options that cannot act name folders too. Such a run is found where it lies."""
    root, sample = Path(settings.run.FolderName), f"Sample{settings.run.SampleIndex}"
    values, named = settings.values(), named_options(settings)
    own = _setting_path(settings, values, named)
    as_given = {
        part: names + [n for n in settings.set_aside if n in first_release.NAMED[part]] for part, names in named.items()
    }
    for setting in (_setting_path(settings, values | settings.set_aside, as_given), own):
        if os.path.exists(root / setting / sample / files.CONFIG):
            return root / setting / sample
    data, network, rule = (escape(part.partition("_")[0]) for part in own.parts)
    for path in sorted(
        root.glob(f"{data}*/{network}_*/{rule}_LR{escape(word(values['LR']))}_BS*/{sample}/{files.CONFIG}")
    ):
        if _is_same_run(path.parent, settings, own):
            return path.parent
    return root / own / sample


def setting_path(settings: Settings) -> Path:
    """What the replicas of one setting share."""
    return _setting_path(settings, settings.values(), named_options(settings))


def _is_same_run(folder: Path, settings: Settings, own: Path) -> bool:
    try:
        config = files.read_config(folder)
    except BadInput:
        return False
    if "definitions" in config or settings.run.seed not in (None, config["seed"]):
        return False
    theirs = settings.defaults | config | {"classes": config.get("class_selection")}
    theirs |= {name: settings.defaults[name] for name in settings.idle if name in settings.defaults}
    named = {part: [name for name in names if name not in settings.idle] for part, names in config["named"].items()}
    is_same_source = _source(settings, theirs) == _source(settings, settings.values())
    return (
        is_same_source
        and folder.parts[-4].partition("~")[2] == own.parts[0].partition("~")[2]
        and (_setting_path(settings, theirs, named) == own)
    )


def _source(settings: Settings, values: Mapping[str, Any]) -> list[str]:
    return [] if settings.data.reader.is_published else [word(Path(values["DataFolder"]).absolute().name)]


def _setting_path(settings: Settings, values: Mapping[str, Any], named: Mapping[str, list[str]]) -> Path:
    source = _source(settings, values)
    parts = {
        DATA: [word(values["Dataset"]), *source],
        NETWORK: [word(values["Architecture"]), f"GF{values['GF']}", f"DP{word(values['DP'])}"],
        RULE: [word(values["algorithm"]), f"LR{word(values['LR'])}", f"BS{values['BS']}"],
    }
    for part, words in parts.items():
        shown = {name: values[name] for name in named[part]}
        if part == RULE and spans_horizon(values):
            shown.setdefault("horizon", _budget(values))
        if "init_from" in shown:
            shown["init_from"] = _first_stage(Path(shown["init_from"]))
        first = list(first_release.NAMED[part])
        for name in sorted(shown, key=lambda name: (first.index(name) if name in first else len(first), name)):
            label = name.replace("_", "-")
            words.append(label if shown[name] is True else f"{label}-{word(shown[name])}")
    data, *rest = (shortened("_".join(words), LONGEST_NAME) for words in parts.values())
    return Path(_apart_from_namesakes(data, settings) if source else data, *rest)


def _budget(values: Mapping[str, Any]) -> object:
    if values.get("rounds") is not None:
        return f"{values['rounds']}rounds"
    return f"{values['epochs']}epochs" if values["steps"] is None else values["steps"]


def _first_stage(path: Path) -> str:
    """From the end of the path alone, so that results can be moved."""
    parts = path.absolute().parts
    if os.path.exists(path / files.CONFIG):  # a run's folder
        own = parts[-4:]
    elif os.path.isdir(path) and any(path.glob("Sample*")):  # that of its replicas
        own = parts[-3:]
    else:
        own = parts[-1:]
    return f"{own[-2 if len(own) == 4 else -1].partition('_')[0]}-{digest('/'.join(own))}"


def _apart_from_namesakes(name: str, settings: Settings) -> str:
    """Data that have moved keep their folder. Other data of that name (b/x.npz after a/x.npz) get their own."""
    root, ours = settings.run.FolderName, os.path.realpath(settings.data.DataFolder)
    apart = f"{name}~{digest(ours)}"
    earlier = next(Path(root, name).glob(f"*/*/Sample*/{files.CONFIG}"), None)
    theirs = files.read_object(earlier).get("data_path", ours) if earlier else ours
    return apart if Path(root, apart).exists() or (theirs != ours and os.path.exists(theirs)) else name
