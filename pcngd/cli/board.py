"""`python -m pcngd tensorboard`: a folder's name spells out all settings, and a legend needs those that differ."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pcngd.config.parser import Parser
from pcngd.errors import BadInput, RunFailed
from pcngd.store.plan import Plan


def command(arguments: Sequence[str]) -> None:
    parser = Parser(prog="python -m pcngd tensorboard", description="Other options go to TensorBoard itself.")
    parser.add_argument("--logdir", metavar="FolderName", type=Path, default=Path("Results"))
    given, others = parser.parse_known_args(arguments)
    root = given.logdir.expanduser().absolute()
    present = (path.parent.relative_to(root).as_posix() for path in root.glob("**/Sample*/tensorboard"))
    runs = sorted({*present, *(name for name in Plan(root).runs if "_LRauto_" not in name)})
    if not runs:
        raise BadInput(f"{root} holds no run; give --logdir the FolderName of a sweep.")
    with TemporaryDirectory() as links:
        for run, name in zip(runs, short_names(runs), strict=True):
            Path(links, name).parent.mkdir(parents=True, exist_ok=True)
            Path(links, name).symlink_to(root / run / "tensorboard")
        # Its fast reader does not follow links.
        words = [sys.executable, "-m", "tensorboard.main", "--logdir", links, "--load_fast", "false", *others]
        if subprocess.run(words).returncode:
            raise RunFailed("TensorBoard has ended with the error above.")


def short_names(runs: Sequence[str]) -> list[str]:
    """The algorithm and the words that not all runs share, then the replica: `SGD LR0.1/1`."""
    words = [
        [(place, word) for place, part in enumerate(run.split("/")[:-1]) for word in part.split("_")] for run in runs
    ]
    shared = set(words[0]).intersection(*words)
    names = []
    for run, own in zip(runs, words, strict=True):
        *_, rule, sample = ["", *run.split("/")]
        algorithm = rule.partition("_")[0]
        differing = [word for place, word in own if (place, word) not in shared and word != algorithm]
        names.append(f"{' '.join([algorithm, *differing]).strip()[:250] or 'run'}/{sample.removeprefix('Sample')}")
    return names if len(set(names)) == len(names) else list(runs)
