"""From run folders to tables and figures. It needs no torch. See docs/report.md."""

from pcngd.report.comparisons import across
from pcngd.report.problems import Problem, Sweep, load
from pcngd.report.selection import Method, Setting
from pcngd.report.shifts import ShiftStudy
from pcngd.report.speedup import Speedup, speedups
from pcngd.report.statistics import Estimate, band, estimate, paired

__all__ = [
    "Estimate",
    "Method",
    "Problem",
    "Setting",
    "ShiftStudy",
    "Speedup",
    "Sweep",
    "across",
    "band",
    "estimate",
    "load",
    "paired",
    "speedups",
]
