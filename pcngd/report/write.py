"""Writes `FolderName/report/`."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from pcngd.errors import BadInput
from pcngd.report import leave_one_out
from pcngd.report.baselines import baselines
from pcngd.report.comparisons import Across
from pcngd.report.figures import FIGURES, FORMATS, OWN_MEASURE, Drawing, Subject, draw, figures_of
from pcngd.report.figures.canvas import PAGE
from pcngd.report.latex import latex_tables
from pcngd.report.page import page
from pcngd.report.parallel import map_in_processes
from pcngd.report.sweep import Results
from pcngd.report.tables import tables
from pcngd.store.files import write_atomically


def write_report(
    sweep: Results,
    across: Across,
    figures: str = "all",
    jobs: int = 1,
    width: float = PAGE,
    with_baselines: bool = True,
) -> Path:
    """`figures` is all, overview or none. Returns the page's path. An earlier report stays until all is drawn."""
    folder = sweep.folder / "report"
    _store(folder, {})  # to refuse before the work, not after it
    subjects: list[Subject] = [*sweep.problems, *across.speedups, *across.shifts]
    wanted = []
    for number, subject in enumerate(subjects):
        names = figures_of(subject)
        if figures == "overview" and number < len(sweep.problems):
            names = names[:1]
        wanted += [(number, name) for name in names if figures != "none"]
    drawn = map_in_processes(partial(_draw, subjects, width), wanted, jobs)
    drawings = defaultdict(list)
    images: dict[str, bytes] = {}
    for (number, name), drawing in zip(wanted, drawn, strict=True):
        if drawing:
            slug = subjects[number].slug
            drawings[slug].append(drawing)
            images |= {f"figures/{slug}/{name}.{extension}": image for extension, image in drawing.images.items()}
    texts = tables(sweep, across) | latex_tables(sweep, across)
    texts[leave_one_out.SCRIPT] = leave_one_out.script(sweep.missing_auxiliaries) if sweep.missing_auxiliaries else None
    written = [name for name, content in texts.items() if content]
    html = page(sweep, across, drawings, written, figures == "all", baselines(sweep.problems if with_baselines else []))
    _store(folder, {**images, **texts, "index.html": html})
    return folder / "index.html"


def _draw(subjects: list[Subject], width: float, task: tuple[int, str]) -> Drawing | None:
    return draw(subjects[task[0]], task[1], width)


def _store(folder: Path, contents: Mapping[str, bytes | None]) -> None:
    """None removes what an earlier report wrote under that name."""
    try:
        folder.mkdir(exist_ok=True)
        if contents:
            _remove_figures(folder / "figures")
        for name, content in contents.items():
            if content is None:
                (folder / name).unlink(missing_ok=True)
            elif name.startswith("figures/"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            else:
                write_atomically(folder / name, content)
    except OSError as error:
        raise BadInput(
            f"cannot write {error.filename or folder} ({error.strerror}); "
            "make room for it, or copy the runs to a folder that you can write to."
        ) from None


def _remove_figures(folder: Path) -> None:
    """Only files with a report's own names: whatever else a user keeps here stays."""
    for path in list(folder.glob("*/*")):
        if path.suffix[1:] in FORMATS and (path.stem in FIGURES or path.stem.startswith(OWN_MEASURE)):
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()
