"""All that a report compares across problems."""

from dataclasses import dataclass

from pcngd.report.problems import Sweep
from pcngd.report.runs import LeftOut
from pcngd.report.shifts import ShiftStudy, shift_studies
from pcngd.report.speedup import Speedup, speedups


@dataclass(frozen=True)
class Across:
    speedups: list[Speedup]
    shifts: list[ShiftStudy]
    left_out: list[LeftOut]  # shift files


def across(sweep: Sweep) -> Across:
    return Across(speedups(sweep), *shift_studies(sweep))
