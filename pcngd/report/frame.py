"""`pcngd.load_results`: a folder's measurements, for an analysis of one's own."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from pcngd.errors import BadInput
from pcngd.report.problems import load
from pcngd.report.runs import DAMAGED, AnyRun, LeftOut, Run
from pcngd.store import files


def load_results(FolderName: str | Path, measures: Iterable[str] | None = None) -> pd.DataFrame:
    """A row for each run and measurement: the run's settings, its `seed`, the `step`, and the measures by their keys.

    `problem`, `method`, `best` and `state` are as in the report. Runs that it leaves out are here too, under their
    `state`; a damaged one gets a warning instead. `measures` keeps only these keys, which spares memory.
    """
    sweep = load(Path(FolderName).expanduser())
    wanted = None if measures is None else {"step", *([measures] if isinstance(measures, str) else measures)}
    runs: dict[Path, tuple[AnyRun, dict[str, Any]]] = {}
    apart: list[AnyRun] = [*sweep.left_out, *sweep.auxiliary]
    for problem in sweep.problems:
        for method, setting in problem.settings:
            own: list[AnyRun] = [*setting.runs, *setting.trials, *setting.left_out]
            for run in own:
                is_best = method.is_best(setting) and isinstance(run, Run)
                runs[run.folder] = run, {"problem": problem.name, "method": method.name, "best": is_best}
    runs |= {run.folder: (run, {"best": False}) for run in apart if run.folder not in runs}
    rows = []
    for folder, (run, labels) in runs.items():
        if isinstance(run, LeftOut) and run.state == DAMAGED:
            warnings.warn(f"{folder} is left out: {run.cause}.", stacklevel=2)
        elif run.config:
            shared = _settings(run.config) | labels | {"state": run.state, "folder": sweep.relative(folder)}
            for row in files.read_metrics(folder):
                rows.append(shared | {key: value for key, value in row.items() if wanted is None or key in wanted})
    frame = pd.DataFrame(rows)
    if rows and (unknown := sorted((wanted or set()) - set(frame))):
        raise BadInput(f"no run in {FolderName} has the measure {unknown[0]!r}; leave out `measures` to see them all.")
    return frame


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Its plain values, and the lists that say what a measure's entries are."""
    lists = ("classes", "class_counts", "client_names", "train_domain_names", "test_domain_names")
    return {name: one for name, one in config.items() if name in lists or isinstance(one, str | int | float | None)}
