"""`pcngd.load_results`: a folder's measurements, for an analysis of one's own."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from pcngd.errors import BadInput
from pcngd.report.metrics import CLASSES, CLIENTS, TEST_DOMAINS, TRAIN_DOMAINS
from pcngd.report.runs import DAMAGED, StoredRun
from pcngd.report.sweep import load
from pcngd.store import files
from pcngd.store.measures import Row

KEPT_LISTS = (CLASSES, "class_counts", CLIENTS, TRAIN_DOMAINS, TEST_DOMAINS)  # they explain a measure's entries


def load_results(
    FolderName: str | Path, measures: Iterable[str] | None = None, tuned: Iterable[str] = ()
) -> pd.DataFrame:
    """Reads every run below a folder into a pandas frame, with a row for each run and measurement.

    Args:
        FolderName: a sweep's folder, or any folder with runs below it.
        measures: the keys of the measures to keep, such as `["test/recall"]`. The default keeps all.
        tuned: further options whose values are settings of one method, as for the report's `--tuned`.

    Returns:
        A frame with these columns:

        - `step`, and the measures by their keys (docs/measures.md). A measure by class is a list in each cell.
        - The run's settings by their names, such as `LR`, `algorithm` and `seed`, and its `folder`.
        - `problem` and `method`, as the report names them.
        - `best`, which is true for the replicas of each method's best setting, and `best_shifted`, which is the
          same for the scores after logit adjustment.
        - `state`. The report averages the runs that are "finished" or "stopped early". Trials and runs that it
          leaves out are here too, except damaged ones, which get a warning.

    Example:
        Each method's learning curve at its best setting, averaged over the replicas of a sweep in `Results`::

            frame = pcngd.load_results("Results", ["test/macro_recall"])
            curves = frame[frame["best"]].groupby(["method", "step"])["test/macro_recall"].mean()
            curves.unstack("method").plot()
    """
    if isinstance(measures, str):
        measures = [measures]
    if isinstance(tuned, str):
        tuned = tuned.split(",")
    wanted = None if measures is None else {"step", *measures}
    sweep = load(Path(FolderName).expanduser(), tuned=tuned)
    roles: dict[StoredRun, dict[str, Any]] = {}
    for problem in sweep.problems:
        for row in problem.runs.itertuples():
            roles[row.run] = {"problem": problem.name, "method": row.method}
            roles[row.run] |= {"best": row.best and row.counts, "best_shifted": row.best_shifted and row.counts}
    roles |= {run: {"best": False, "best_shifted": False} for run in sweep.runs if run not in roles}
    rows = []
    for run, role in roles.items():
        if run.state == DAMAGED:
            warnings.warn(f"{run.folder} is left out: {run.cause}.", stacklevel=2)
        elif run.config:
            about = _settings(run) | role | {"state": run.state, "folder": sweep.relative(run.folder)}
            rows += [about | measurement for measurement in _measurements(run, wanted)]
    frame = pd.DataFrame(rows)
    unknown = sorted(set(wanted or ()) - set(frame))
    if rows and unknown:
        raise BadInput(f"no run in {FolderName} has the measure {unknown[0]!r}; leave out `measures` to see them all.")
    return frame


def _settings(run: StoredRun) -> dict[str, Any]:
    plain = str | int | float | None
    return {name: value for name, value in run.config.items() if name in KEPT_LISTS or isinstance(value, plain)}


def _measurements(run: StoredRun, wanted: set[str] | None) -> Iterable[Row]:
    for row in files.read_metrics(run.folder):
        if run.counts and row["step"] > run.metrics.steps[-1]:
            break  # the rest belongs to an unfinished extension
        yield {key: value for key, value in row.items() if wanted is None or key in wanted}
