"""The rows of the CSV files that only sweeps with clients or domains have."""

import os
from collections.abc import Iterator, Sequence

from pcngd.report.problems import Sweep
from pcngd.report.shift_files import SHIFTS
from pcngd.report.shifts import ShiftStudy
from pcngd.report.speedup import Speedup
from pcngd.report.statistics import band

Cell = str | float | None
Rows = Iterator[Sequence[Cell]]


def as_text(noun: str, name: str) -> str:
    """A spreadsheet would read a bare 007 as a number, 3-4 as a date and =A1 as a formula."""
    return f"{noun} {name}"


def client_rows(sweep: Sweep) -> Rows:
    measures = ("accuracy", "test_accuracy")
    yield [
        "problem",
        "method",
        "number",
        "name",
        "training_examples",
        *(one + se for one in measures for se in ("", "_se")),
    ]
    for problem in (problem for problem in sweep.problems if problem.clients):
        names, sizes = [as_text("client", name) for name in problem.clients], problem.holdings.sum(1).astype(int)
        for method in problem.methods:
            columns = [part.tolist() for measure in measures for part in band(method.best.by_client(measure))]
            for number, cells in enumerate(zip(names, sizes.tolist(), *columns, strict=True)):
                yield [problem.name, method.name, number, *cells]


def domain_rows(sweep: Sweep) -> Rows:
    yield ["problem", "method", "number", "name", "side", "accuracy", "accuracy_se"]
    for problem in (problem for problem in sweep.problems if problem.test_domains):
        names = [as_text("domain", name) for name in problem.train_domains + problem.test_domains]
        sides = ["train"] * len(problem.train_domains) + ["test"] * len(problem.test_domains)
        for method in problem.methods:
            for number, cells in enumerate(zip(names, sides, *band(method.best.by_domain()), strict=True)):
                yield [problem.name, method.name, number, *cells]


def speedup_rows(sweep: Sweep, studies: Sequence[Speedup]) -> Rows:
    yield ["comparison", "clients", "local_steps", "setting", "steps", "speedup", "cautions", "folder"]
    for study in studies:
        for point in study.points:
            one = point.setting
            label, folder = (one.label, os.path.relpath(one.folder, sweep.folder)) if one else ("", "")
            yield [
                *(study.name, point.clients, point.local_steps, label, point.steps, study.of(point)),
                *(point.caution or study.caution, folder),
            ]


def shift_rows(sweep: Sweep, studies: Sequence[ShiftStudy]) -> Rows:
    yield [
        *("problem", "method", "train_domains", "test_domains"),
        *(f"{name}{part}" for name in SHIFTS for part in ("", "_low", "_high")),
        *(f"{name}_domain_accuracy{part}" for name in ("mean", "worst") for part in ("", "_se")),
        "file",
    ]
    for split in (split for study in studies for split in study.splits):
        sides = [as_text("domains", " + ".join(side)) for side in (split.problem.train_domains, split.test_domains)]
        shift, path = split.shift, os.path.relpath(split.shift.path, sweep.folder) if split.shift else ""
        shifts = [
            one for name in SHIFTS for one in ((shift.values[name], *shift.intervals[name]) if shift else [None] * 3)
        ]
        for method in split.methods:
            found = [split.accuracy(method, worst) for worst in (False, True)]
            accuracies = [number for one in found for number in (one.mean, one.error)]
            yield [split.problem.name, method.name, *sides, *shifts, *accuracies, path]
