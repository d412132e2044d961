"""Writes `FolderName/report/`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pcngd.errors import BadInput
from pcngd.report.figures import FIGURES, FORMATS, render
from pcngd.report.page import page
from pcngd.report.parallel import map_in_processes
from pcngd.report.problems import Problem, Sweep
from pcngd.report.tables import tables
from pcngd.runs.files import write_atomically


def write_report(sweep: Sweep, figures: Sequence[str] = tuple(FIGURES), jobs: int = 1) -> Path:
    """Returns the page's path. Nothing of an earlier report is touched until all is drawn."""
    folder = sweep.folder / "report"
    _store(folder, {})  # to refuse before the work, not after it
    wanted = [(number, name) for number, problem in enumerate(sweep.problems) if problem.methods for name in figures]
    drawings = map_in_processes(partial(_draw, sweep.problems), wanted, jobs)
    images = {
        f"figures/{sweep.problems[number].slug}/{name}.{extension}": content
        for (number, name), drawn in zip(wanted, drawings, strict=True)
        for extension, content in drawn.items()
    }
    contents = images | tables(sweep) | {"index.html": page(sweep, images, complete=set(figures) == set(FIGURES))}
    _store(folder, contents)
    return folder / "index.html"


def _draw(problems: list[Problem], task: tuple[int, str]) -> dict[str, bytes]:
    return render(problems[task[0]], task[1])


def _store(folder: Path, contents: dict[str, bytes]) -> None:
    try:
        folder.mkdir(exist_ok=True)
        if contents:
            _remove_figures(folder / "figures")
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name.startswith("figures/"):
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
    ours = {f"{name}.{extension}" for name in FIGURES for extension in FORMATS}
    for path in list(folder.glob("*/*")):
        if path.name in ours:
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()
