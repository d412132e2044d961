"""Weights & Biases, with its files in the run's `wandb/`. It never prompts."""

import netrc
import os
import secrets
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from pcngd.dashboards.panels import Panels
from pcngd.errors import BadInput, choose
from pcngd.runs.files import write_atomically
from pcngd.runs.naming import DIGEST_LENGTH, shortened

MODES = {"online": "online", "run": "online", "offline": "offline", "dryrun": "offline", "disabled": "off"}
LONGEST_NAME = 128


def wandb_mode(asked: str) -> str:
    if asked == "auto" and os.environ.get("WANDB_MODE"):
        asked = MODES[choose(os.environ["WANDB_MODE"], MODES, "WANDB_MODE")]
    if asked == "auto":
        return "online" if _has_login() else "offline"
    if asked == "online" and not _has_login():
        raise BadInput("W&B online needs a login: run `wandb login` or set WANDB_API_KEY, or use --wandb offline.")
    return asked


def _has_login() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False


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
        quiet = wandb.Settings(
            silent=self.mode == "offline", console="off", disable_git=True, x_disable_stats=self.mode == "offline"
        )
        self.run = wandb.init(dir=self.folder, config=self.settings, settings=quiet, reinit="create_new", **options)
        self.next_step = self.run.step if self.run.resumed else 0

    def log(self, shown: Panels) -> None:
        import wandb

        if shown.step >= self.next_step:
            pictures = {key: wandb.Image(picture) for key, picture in shown.pictures.items()}
            # Without commit, W&B would hold each measurement back until the next.
            self.run.log({**shown.curves, **pictures}, step=shown.step, commit=True)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _within_limit(name: str) -> str:
    return shortened(name, LONGEST_NAME - DIGEST_LENGTH - 1)
