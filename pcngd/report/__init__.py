"""From run folders to tables and figures. It needs no torch. See docs/report.md.

runs.py reads the folders. grouping.py makes a frame with a row for each run, results.py adds each run's numbers to
it, and selection.py marks each method's best setting. The tables, the page and the figures show that frame.
"""

from pcngd.report.statistics import paired
from pcngd.report.sweep import load

__all__ = ["load", "paired"]
