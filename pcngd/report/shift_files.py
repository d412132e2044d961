"""Reads what `python -m pcngd shift --save` wrote, and says which problems each file is about."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pcngd.config.options import spelling as option
from pcngd.report import labels
from pcngd.report.problems import Problem, Sweep
from pcngd.report.runs import DAMAGED, LeftOut
from pcngd.store import files

FOLDER, FORMAT = "shifts", 1
SHIFTS = ("diversity", "correlation")
KINDS = {"Dataset": str, "data_name": str, "data_options": dict, "train_domains": list, "test_domains": list}
# A run's folder is FolderName/data/network/rule/Sample1.
DEPTH_OF_A_SETTING = 3


@dataclass(frozen=True)
class Shift:
    path: Path
    split: dict[str, Any]  # the keys of KINDS
    features: str | None  # the frozen network that saw the images, if one did
    values: dict[str, float]  # by the names in SHIFTS
    intervals: dict[str, tuple[float, float]]

    def is_about(self, problem: Problem) -> bool:
        """It has the problem's data and training domains, and some or all of its test domains."""
        config, split = problem.config, self.split
        names = {PurePath(config[key]).name for key in ("DataFolder", "data_path") if isinstance(config.get(key), str)}
        sides = split["train_domains"], split["test_domains"]
        # --blue gives each domain an intensity by its place in the lists.
        if labels.DOMAIN_MAKERS & set(split["data_options"]) and sides != (problem.train_domains, problem.test_domains):
            return False
        return bool(
            split["Dataset"] == config["Dataset"]
            and (config["data_path"] is None or split["data_name"] in names)
            and split["data_options"] == labels.data_options(config)
            and Counter(sides[0]) == Counter(problem.train_domains)
            and Counter(sides[1]) <= Counter(problem.test_domains)
        )


def read_shifts(sweep: Sweep) -> tuple[list[Shift], list[LeftOut]]:
    """Those of the folder that is reported on, and of each sweep with domains below it; and the damaged files."""
    homes = {home(sweep, problem) for problem in sweep.problems if problem.test_domains}
    paths = sorted(path for one in homes and homes | {sweep.folder} for path in (one / FOLDER).glob("*.json"))
    found = list(map(_read, paths))
    return [one for one in found if isinstance(one, Shift)], [one for one in found if isinstance(one, LeftOut)]


def home(sweep: Sweep, problem: Problem) -> Path:
    """The FolderName of a problem's runs, unless that is above the folder that is reported on."""
    below = (problem.methods + problem.failed)[0].settings[0].folder.parts[len(sweep.folder.parts) :]
    return sweep.folder.joinpath(*below[:-DEPTH_OF_A_SETTING])


def command_for_shift(sweep: Sweep, problem: Problem, features: str | None) -> str:
    config = problem.config
    lists = {name: config[name] or ",".join(getattr(problem, name)) for name in ("train_domains", "test_domains")}
    words = ["python", "-m", "pcngd", "shift", config["Dataset"], config.get("data_path") or config["DataFolder"]]
    options = lists | labels.data_options(config) | ({"features": features} if features else {})
    for name, value in (options | {"save": home(sweep, problem)}).items():
        if str(value).startswith("-"):
            words.append(f"{option(name)}={value}")
        else:
            words += [option(name)] if value is True else [option(name), str(value)]
    return shlex.join(words)


def _read(path: Path) -> Shift | LeftOut:
    try:
        if (written_in := files.read_object(path, "format")["format"]) != FORMAT:
            return LeftOut(path, DAMAGED, f"it has format {written_in}, and this version reads format {FORMAT}")
        content = files.read_object(path, *KINDS, *SHIFTS, *(f"{name}_interval" for name in SHIFTS))
    except (files.Damaged, RecursionError) as error:
        cause = error.finding.replace(str(path), "it") if isinstance(error, files.Damaged) else str(error)
        return LeftOut(path, DAMAGED, cause)
    if wrong := next((key for key, value in content.items() if not _fits(key, value)), None):
        return LeftOut(path, DAMAGED, f"its {wrong} has the wrong type or an impossible value")
    intervals = {name: (content[f"{name}_interval"][0], content[f"{name}_interval"][1]) for name in SHIFTS}
    split, values = {key: content[key] for key in KINDS}, {name: content[name] for name in SHIFTS}
    return Shift(path, split, content.get("features"), values, intervals)


def _fits(key: str, value: Any) -> bool:
    if key in SHIFTS:
        return _is_shift(value)
    if key.removesuffix("_interval") in SHIFTS:
        return isinstance(value, list) and len(value) == 2 and all(map(_is_shift, value)) and value[0] <= value[1]
    if KINDS.get(key) is list:
        return isinstance(value, list) and set(map(type, value)) == {str}
    return isinstance(value, str | None if key == "features" else KINDS.get(key, object))


def _is_shift(value: object) -> bool:
    """Both shifts lie from 0 to 1; an estimate or its interval may stray outside."""
    return isinstance(value, int | float) and not isinstance(value, bool) and -1 <= value <= 2
