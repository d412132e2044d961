"""TensorBoard event files, in the run's `tensorboard/`."""

from pathlib import Path
from typing import Any

import numpy as np

from pcngd.dashboards.panels import Panels

# These differ between the replicas of a setting, which the HParams page shows as one trial.
OF_ONE_REPLICA = ("SampleIndex", "seed", "command")


class TensorBoardView:
    def __init__(self, folder: Path, group: str, settings: dict[str, Any]) -> None:
        self.folder, self.group, self.settings = folder / "tensorboard", group, settings
        self.writer: Any = None

    def open(self) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from torch.utils.tensorboard import SummaryWriter

        stale = list(self.folder.glob("events.out.tfevents.*"))
        for path in stale:
            path.unlink()
        # purge_step makes a TensorBoard that is already open forget the old file's points.
        self.writer = SummaryWriter(str(self.folder), purge_step=0 if stale else None, max_queue=100)
        shared = {key: value for key, value in self.settings.items() if key not in OF_ONE_REPLICA}
        self._add(hparams_pb(shared, trial_id=self.group))

    def log(self, shown: Panels) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        # One event for all curves: with 100 classes there are over a thousand.
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in shown.curves.items()]
        self._add(Summary(value=values), shown.step)
        for tag, picture in shown.pictures.items():
            self.writer.add_image(tag, np.asarray(picture), shown.step, dataformats="HWC")
        self.writer.flush()

    def close(self, failed: bool) -> None:
        self.writer.close()

    def _add(self, summary: object, step: int | None = None) -> None:
        self.writer.file_writer.add_summary(summary, step)
