"""Shows a run's measurements in TensorBoard and W&B.

`metrics.jsonl` is the record, and a dashboard is a view of it. A resumed run rebuilds the view, so
no point is doubled or lost, and a dashboard that fails costs a warning, never the run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from pcngd.dashboards.panels import Panels, panels, searchable
from pcngd.dashboards.tensorboard_view import TensorBoardView
from pcngd.dashboards.wandb_view import WandbView, wandb_mode
from pcngd.errors import Interrupted, notice
from pcngd.runs.files import Row
from pcngd.runs.naming import setting_path
from pcngd.runs.settings import Settings


class View(Protocol):
    def open(self) -> None: ...
    def log(self, shown: Panels) -> None: ...
    def close(self, failed: bool) -> None: ...


class Dashboards:
    def __init__(self, settings: Settings, folder: Path, config: dict[str, Any]) -> None:
        self.config = config
        group, shown = setting_path(settings).as_posix(), searchable(config)
        self.views: dict[str, View] = {"TensorBoard": TensorBoardView(folder, group, shown)}
        mode = wandb_mode(settings.wandb)
        if mode != "off":
            self.views["W&B"] = WandbView(folder, group, shown, mode)

    @contextmanager
    def open(self, earlier: list[Row]) -> Iterator[None]:
        try:
            self._for_each(lambda view: view.open())
            for row in earlier:
                self.log(row)
            yield
        finally:
            self.close(failed=True)  # a run that ends well has closed them already

    def log(self, row: Row) -> None:
        shown = panels(row, self.config)
        self._for_each(lambda view: view.log(shown))

    def close(self, failed: bool = False) -> None:
        self._for_each(lambda view: view.close(failed))
        self.views = {}

    def _for_each(self, action: Callable[[View], None]) -> None:
        for name, view in list(self.views.items()):
            try:
                action(view)
            except Interrupted:
                raise
            except Exception as error:
                del self.views[name]
                notice(f"{name} failed ({error}). The run goes on without it; metrics.jsonl has everything.", "warning")
                with suppress(Exception):
                    view.close(failed=True)
