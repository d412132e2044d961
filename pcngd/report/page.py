"""Fills the page's template. All text is escaped, and the pictures are inside the page."""

import base64
from collections.abc import Mapping, Sequence

import jinja2

from pcngd.report import leave_one_out, page_tables
from pcngd.report.cautions import cautions
from pcngd.report.comparisons import Across
from pcngd.report.figures import Drawing
from pcngd.report.labels import counted
from pcngd.report.sweep import Results
from pcngd.report.wording import Bold

MOST_LISTED_CLIENTS = 200


def page(
    sweep: Results,
    across: Across,
    drawings: Mapping[str, Sequence[Drawing]],
    files: Sequence[str],
    complete: bool,
    baselines: Mapping[str, object],
) -> bytes:
    """`drawings` go by their subject's slug. `complete` says whether all figures were asked for."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pcngd.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"counted": counted, "base64": lambda content: base64.b64encode(content).decode()}
    environment.tests["bold"] = lambda cell: isinstance(cell, Bold)
    html = environment.get_template("page.html").render(
        sweep=sweep,
        title=sweep.folder.resolve().name,
        across=across,
        drawings=drawings,
        files=files,
        complete=complete,
        baselines=baselines,
        tables=page_tables,
        cautions=cautions,
        leave_one_out=leave_one_out,
        most_clients=MOST_LISTED_CLIENTS,
    )
    return html.encode(errors="backslashreplace")
