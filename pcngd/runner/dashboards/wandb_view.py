"""Weights & Biases, with its files in the run's `wandb/`. It never prompts."""

import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from pcngd.errors import BadInput, choose
from pcngd.runner.dashboards.panels import Panels
from pcngd.store.files import write_atomically
from pcngd.store.names import DIGEST_LENGTH, shortened

MODES = {
    "online": "online",
    "shared": "online",
    "run": "online",
    "offline": "offline",
    "dryrun": "offline",
    "disabled": "off",
}
LONGEST_NAME = 128
# Each of these would send a path, or something else of the user's machine.
DISCREET: dict[str, Any] = {
    **dict.fromkeys(
        ["disable_git", "disable_code", "disable_job_creation", "x_disable_meta", "x_disable_machine_info"], True
    ),
    "save_code": False,
    "x_save_requirements": False,
    "console": "off",
    "program": "MainBlock.py",
}


def wandb_mode(asked: str) -> str:
    """`auto` is what W&B's own client has been told, by `wandb offline` or WANDB_MODE, and offline without a login."""
    if asked in ("off", "offline"):
        return asked
    if os.environ.get("WANDB_MODE"):
        choose(os.environ["WANDB_MODE"], MODES, "WANDB_MODE")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    settings = wandb.setup().settings
    if asked == "auto" and MODES[settings.mode] != "online":
        return MODES[settings.mode]
    settings.mode = "online"  # the client looks for no login in another mode
    if wandb.login(prompt=False, verify=False):
        return "online"
    if asked == "online" or os.environ.get("WANDB_MODE"):
        raise BadInput("W&B online needs a login: run `wandb login` or set WANDB_API_KEY, or use --wandb offline.")
    return "offline"


class WandbView:
    def __init__(self, folder: Path, group: str, settings: dict[str, Any], mode: str) -> None:
        self.folder, self.group, self.settings, self.mode = folder, group, settings, mode

    def open(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        own = self.folder / "wandb"
        own.mkdir(exist_ok=True)
        if not (own / "id.txt").exists():
            write_atomically(own / "id.txt", secrets.token_hex(8).encode())
        # An offline run cannot be resumed. The new one gets all the earlier measurements.
        for stale in own.glob("offline-run-*"):
            shutil.rmtree(stale)
        options: dict[str, Any] = {
            "project": os.environ.get("WANDB_PROJECT", "pcngd"),
            "id": (own / "id.txt").read_text(),
            "name": _within_limit(f"{self.group.rpartition('/')[2]}/{self.folder.name}"),
            "group": _within_limit(self.group),
            "tags": [self.settings[key][:64] for key in ("algorithm", "Dataset", "Architecture")],
            "mode": self.mode,
            "resume": "allow" if self.mode == "online" else None,
        }
        quiet = wandb.Settings(silent=self.mode == "offline", x_disable_stats=self.mode == "offline", **DISCREET)
        self.run = wandb.init(dir=self.folder, config=self.settings, settings=quiet, reinit="create_new", **options)
        self.next_step = self.run.step if self.run.resumed else 0

    def log(self, shown: Panels) -> None:
        import wandb

        if shown.step >= self.next_step:
            logged: dict[str, Any] = {
                f"0_overview/{name}": value for name, value in shown.overview.items()
            } | shown.curves
            for key, entries in shown.lists.items():  # W&B makes a section of what stands before the slash
                logged |= {f"{key.replace('/', '_')}/{name}": value for name, value in entries.items()}
            logged |= {key: wandb.Image(picture) for key, picture in shown.pictures.items()}
            if shown.histogram:
                logged["weights/histogram"] = wandb.Histogram(np_histogram=shown.histogram)
            # Without commit, W&B would hold each measurement back until the next.
            self.run.log(logged, step=shown.step, commit=True)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _within_limit(name: str) -> str:
    return shortened(name, LONGEST_NAME - DIGEST_LENGTH - 1)
