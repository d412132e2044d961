"""TensorBoard event files, in the run's `tensorboard/`."""

import io
from pathlib import Path
from typing import Any

from pcngd.runner.dashboards.panels import Panels

# TensorBoard makes a section of what stands before a tag's first slash, and sorts the sections by name.
OVERVIEW, WITHOUT_A_SECTION = "0_overview", "run"
TOGETHER = ("valid/recall", "test/recall", "train/recall", "train/loss", "test/loss", "grad/norm")


class TensorBoardView:
    def __init__(self, folder: Path, group: str, hparams: dict[str, Any]) -> None:
        self.folder, self.group, self.hparams = folder / "tensorboard", group, hparams
        self.writer: Any = None

    def open(self) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from torch.utils.tensorboard import SummaryWriter

        stale = list(self.folder.glob("events.out.tfevents.*"))
        for path in stale:
            path.unlink()
        # purge_step makes a TensorBoard that is already open forget the old file's points.
        self.writer = SummaryWriter(str(self.folder), purge_step=0 if stale else None, max_queue=100)
        self._add(hparams_pb(self.hparams, trial_id=self.group))
        self.writer.add_custom_scalars({"classes together": {key: ["Multiline", [f"^{key}/"]] for key in TOGETHER}})

    def log(self, shown: Panels) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        curves = {f"{OVERVIEW}/{name}": value for name, value in shown.overview.items()}
        curves |= {key if "/" in key else f"{WITHOUT_A_SECTION}/{key}": value for key, value in shown.curves.items()}
        curves |= {f"{key}/{name}": value for key, entries in shown.lists.items() for name, value in entries.items()}
        # One event for all curves: with 100 classes there are over a thousand.
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in curves.items()]
        for tag, picture in shown.pictures.items():
            png = io.BytesIO()
            picture.save(png, "PNG", compress_level=1)
            image = Summary.Image(height=picture.height, width=picture.width, encoded_image_string=png.getvalue())
            values.append(Summary.Value(tag=tag, image=image))
        self._add(Summary(value=values), shown.step)
        if shown.histogram:
            counts, edges = shown.histogram
            middles = (edges[1:] + edges[:-1]) / 2
            moments = sum(counts), middles @ counts, middles**2 @ counts
            self.writer.add_histogram_raw(
                "weights/histogram", edges[0], edges[-1], *moments, edges[1:].tolist(), counts.tolist(), shown.step
            )
        self.writer.flush()

    def close(self, failed: bool) -> None:
        self.writer.close()

    def _add(self, summary: object, step: int | None = None) -> None:
        self.writer.file_writer.add_summary(summary, step)
