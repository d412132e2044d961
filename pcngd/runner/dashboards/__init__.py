"""Shows a run's measurements in TensorBoard and W&B.

`metrics.jsonl` is the record, and a dashboard is a view of it. A resumed run rebuilds the view, so
no point is doubled or lost, and a dashboard that fails costs a warning, never the run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from pcngd.errors import BadInput, Interrupted, notice
from pcngd.runner.dashboards.panels import Panels, panels
from pcngd.runner.dashboards.tensorboard_view import TensorBoardView
from pcngd.runner.dashboards.wandb_view import WandbView, wandb_mode
from pcngd.runner.naming import named_options, setting_path
from pcngd.runner.settings import POSITIONAL, Settings
from pcngd.store.measures import Row

PATHS = ("FolderName", "DataFolder", "define", "init_from")
FACTS = ("budget", "steps_per_epoch", "data_fingerprint", "device", "device_name", "processes", "commit")


class View(Protocol):
    def open(self) -> None: ...
    def log(self, shown: Panels) -> None: ...
    def close(self, failed: bool) -> None: ...


class Dashboards:
    def __init__(self, settings: Settings, folder: Path, config: dict[str, Any]) -> None:
        self.config = config
        group, shown = setting_path(settings).as_posix(), shown_settings(settings, config)
        named = {
            *POSITIONAL,
            "algorithm",
            "data_name",
            *(name for names in named_options(settings).values() for name in names),
        }
        hparams = {name: value for name, value in shown.items() if name in named - {"SampleIndex"}}
        self.views: dict[str, View] = {"TensorBoard": TensorBoardView(folder, group, hparams)}
        self._add_wandb(settings.run.wandb, folder, group, shown)

    def _add_wandb(self, asked: str, folder: Path, group: str, shown: dict[str, Any]) -> None:
        try:
            mode = wandb_mode(asked)
        except BadInput:
            raise
        except Exception as error:
            _warn("W&B", error)
            return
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
        shown = cache(lambda: panels(row, self.config))  # inside the guard, and once
        self._for_each(lambda view: view.log(shown()))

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
                _warn(name, error)
                with suppress(Exception):
                    view.close(failed=True)


def shown_settings(settings: Settings, config: dict[str, Any]) -> dict[str, Any]:
    """Single values that a dashboard can filter by. A path tells of the user's machine, and W&B may be online."""
    shown = {name: value for name, _, value in settings.active() if name not in PATHS}
    if not settings.data.reader.is_published:
        shown["data_name"] = Path(settings.data.DataFolder).absolute().name
    shown |= {key: config[key] for key in FACTS} | {"num_classes": len(config["classes"])}
    return {key: value for key, value in shown.items() if isinstance(value, bool | int | float | str)}


def _warn(name: str, error: Exception) -> None:
    notice(f"{name} failed ({error}). The run goes on without it; metrics.jsonl has everything.", "warning")
