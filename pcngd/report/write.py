"""Writes `FolderName/report/`."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from pcngd.errors import BadInput
from pcngd.report.comparisons import Across
from pcngd.report.figures import FIGURES, FORMATS, Subject, figures_of, render
from pcngd.report.page import page
from pcngd.report.parallel import map_in_processes
from pcngd.report.problems import Sweep
from pcngd.report.tables import OPTIONAL_TABLES, tables
from pcngd.store.files import write_atomically


def write_report(sweep: Sweep, across: Across, figures: str = "all", jobs: int = 1) -> Path:
    """`figures` is all, overview or none. Returns the page's path. An earlier report stays until all is drawn."""
    folder = sweep.folder / "report"
    _store(folder, {})  # to refuse before the work, not after it
    subjects: list[Subject] = [*sweep.problems, *across.speedups, *across.shifts]
    wanted = [
        (number, name)
        for number, subject in enumerate([] if figures == "none" else subjects)
        for name in figures_of(subject)[: 1 if figures == "overview" and number < len(sweep.problems) else None]
    ]
    drawings = map_in_processes(partial(_draw, subjects), wanted, jobs)
    images = {
        f"figures/{subjects[number].slug}/{name}.{extension}": content
        for (number, name), drawn in zip(wanted, drawings, strict=True)
        for extension, content in drawn.items()
    }
    contents = images | tables(sweep, across)
    _store(folder, contents | {"index.html": page(sweep, across, contents, complete=figures == "all")})
    return folder / "index.html"


def _draw(subjects: list[Subject], task: tuple[int, str]) -> dict[str, bytes]:
    return render(subjects[task[0]], task[1])


def _store(folder: Path, contents: dict[str, bytes]) -> None:
    try:
        folder.mkdir(exist_ok=True)
        if contents:
            _remove_figures(folder / "figures")
            for name in set(OPTIONAL_TABLES) - set(contents):
                (folder / name).unlink(missing_ok=True)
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
