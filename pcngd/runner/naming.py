"""The path of a run's folder, which spells out every setting that changes the result.

It is FolderName/data/network/rule/SampleN. Each of the three parts has fixed words, and then its options that are
not at their defaults, as in Digits_imbalance-10/CNN_GF0_DP0/SGD_LR0.1_BS64_momentum-0.9/Sample1.
"""

import os
from collections.abc import Mapping
from glob import escape
from pathlib import Path
from typing import Any

from pcngd.config.options import DATA, NETWORK, RULE
from pcngd.errors import BadInput
from pcngd.runner.settings import Settings
from pcngd.store import files, migrations
from pcngd.store.names import LONGEST_NAME, digest, shortened, word

Named = Mapping[str, list[str]]  # by part of the path, the options that it names


def named_options(settings: Settings) -> dict[str, list[str]]:
    """The options that change the result and are not at their default."""
    named: dict[str, list[str]] = {DATA: [], NETWORK: [], RULE: []}
    for name, option, value in settings.active():
        if option.named_in and value != settings.defaults[name]:
            named[option.named_in].append(name)
    if settings.values().get("private"):
        named[RULE].append("private")
    return named


def setting_path(settings: Settings) -> Path:
    """What the replicas of one setting share."""
    return _setting_path(settings, settings.values(), named_options(settings))


def run_path(settings: Settings) -> Path:
    """A run that an earlier release stored under another name is found where it lies."""
    root = Path(settings.run.FolderName)
    sample = f"Sample{settings.run.SampleIndex}"
    setting = setting_path(settings)
    for candidate in (_path_with_idle_options(settings), setting):
        if os.path.exists(root / candidate / sample / files.CONFIG):
            return root / candidate / sample
    data, _, rule = (escape(part.partition("_")[0]) for part in setting.parts)
    rate = escape(word(settings.training.LR))
    for path in sorted(root.glob(f"{data}*/*/{rule}_LR{rate}_BS*/{sample}/{files.CONFIG}")):
        if _is_same_run(path.parent, settings, setting):
            return path.parent
    return root / setting / sample


def _path_with_idle_options(settings: Settings) -> Path:
    """The first release let options that cannot act name folders too."""
    named = named_options(settings)
    for part, names in named.items():
        names += [name for name in settings.set_aside if name in migrations.NAMED[part]]
    return _setting_path(settings, settings.values() | settings.set_aside, named)


def _is_same_run(folder: Path, settings: Settings, setting: Path) -> bool:
    """Whether a run of an earlier release would have the path `setting` today."""
    try:
        config = files.read_config(folder)
    except BadInput:
        return False
    if config["began_with"] != migrations.FIRST_VERSION or settings.run.seed not in (None, config["seed"]):
        return False
    values = settings.defaults | config | {"classes": config.get("class_selection")}
    values |= {name: settings.defaults[name] for name in settings.idle if name in settings.defaults}
    acting = settings.defaults.keys() - settings.idle.keys()
    named = {part: [name for name in names if name in acting] for part, names in config["named"].items()}
    has_same_source = _source(settings, values) == _source(settings, settings.values())
    has_same_namesake = folder.parts[-4].partition("~")[2] == setting.parts[0].partition("~")[2]
    return has_same_source and has_same_namesake and _setting_path(settings, values, named) == setting


def _setting_path(settings: Settings, values: Mapping[str, Any], named: Named) -> Path:
    source = _source(settings, values)
    shown = {part: {name: values[name] for name in names} for part, names in named.items()}
    if settings.training.spans_horizon():
        shown[RULE].setdefault("horizon", _budget(values))
    if "init_from" in shown[RULE]:
        shown[RULE]["init_from"] = _first_stage(Path(values["init_from"]))

    data = _part(DATA, [word(values["Dataset"]), *source], shown)
    network = _part(NETWORK, [word(values["Architecture"]), f"GF{values['GF']}", f"DP{word(values['DP'])}"], shown)
    rule = _part(RULE, [word(values["algorithm"]), f"LR{word(values['LR'])}", f"BS{values['BS']}"], shown)
    if source:
        data = _apart_from_namesakes(data, settings)
    return Path(data, network, rule)


def _part(part: str, fixed_words: list[str], shown: Mapping[str, Mapping[str, Any]]) -> str:
    """The first release's options keep their order, and later ones follow by the alphabet."""
    options = shown[part]
    first_names = [name for name in migrations.NAMED[part] if name in options]
    later_names = sorted(options.keys() - first_names)
    words = [_option_word(name, options[name]) for name in first_names + later_names]
    return shortened("_".join(fixed_words + words), LONGEST_NAME)


def _option_word(name: str, value: object) -> str:
    label = name.replace("_", "-")
    return label if value is True else f"{label}-{word(value)}"


def _source(settings: Settings, values: Mapping[str, Any]) -> list[str]:
    """The name of the user's own file or folder of data, if the run has one."""
    if settings.data.reader.is_published:
        return []
    return [word(Path(values["DataFolder"]).absolute().name)]


def _budget(values: Mapping[str, Any]) -> object:
    if values.get("rounds") is not None:
        return f"{values['rounds']}rounds"
    if values["steps"] is None:
        return f"{values['epochs']}epochs"
    return values["steps"]


def _first_stage(path: Path) -> str:
    """From the end of the path alone, so that results can be moved."""
    parts = path.absolute().parts
    rule_part = parts[-1]
    if os.path.exists(path / files.CONFIG):  # a run's folder
        ending = parts[-4:]
        rule_part = parts[-2]
    elif os.path.isdir(path) and any(path.glob("Sample*")):  # that of its replicas
        ending = parts[-3:]
    else:
        ending = parts[-1:]
    return f"{rule_part.partition('_')[0]}-{digest('/'.join(ending))}"


def _apart_from_namesakes(name: str, settings: Settings) -> str:
    """Data that have moved keep their folder. Other data of that name (b/x.npz after a/x.npz) get their own."""
    root = Path(settings.run.FolderName)
    data_path = os.path.realpath(settings.data.DataFolder)
    apart = f"{name}~{digest(data_path)}"
    if (root / apart).exists():
        return apart
    earlier_config = next((root / name).glob(f"*/*/Sample*/{files.CONFIG}"), None)
    if earlier_config is None:
        return name
    earlier_path = files.read_object(earlier_config).get("data_path", data_path)
    if earlier_path != data_path and os.path.exists(earlier_path):
        return apart
    return name
