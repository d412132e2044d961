"""What 10,000 clients cost against 100, in whole runs of `MainBlock.py` with the same work in a round."""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.clients.job import IN_A_ROUND, RATE
from benchmarks.measuring import run_command
from benchmarks.tables import markdown
from benchmarks.whole_runs import main_block
from pcngd.store.files import read_metrics

FEW, MANY = 100, 10_000
BATCH, LOCAL_STEPS = 6, 20  # one of many clients has 6 examples; a batch that does not divide them ends short
FIGURES = {
    "examples in a round": ",.0f",
    "training time for a round, ms": ".1f",
    "the whole command, s": ".1f",
    "peak memory, MiB": ",.0f",
}


def whole_run(clients: int, scratch: Path, data: Path, rounds: int) -> list[float]:
    """Its `FIGURES`."""
    print(f"pcngd, {clients:,} clients", file=sys.stderr)
    options = (
        f"{RATE} {BATCH} 0 0 --algorithm FedAvg --clients {clients} --participation {IN_A_ROUND / clients} "
        f"--local-steps {LOCAL_STEPS} --rounds {rounds} --wandb off"
    )
    with TemporaryDirectory(dir=scratch) as results:
        seconds, memory = run_command(main_block(Path(results), "MNIST", "MLP:200x200", data, options))
        rows = read_metrics(next(Path(results).rglob("Sample1")))
    # From the first measurement after a round: the warm-up is the same for both, and would pull the ratio towards 1.
    first, last = next(row for row in rows if row["round"]), rows[-1]
    a_round = (last["seconds"] - first["seconds"]) / (last["round"] - first["round"])
    return [last["examples"] / last["round"], 1e3 * a_round, seconds, memory]


def scale(scratch: Path, data: Path, rounds: int, repeats: int) -> Iterator[str]:
    runs = np.array([[whole_run(clients, scratch, data, rounds) for clients in (FEW, MANY)] for _ in range(repeats)])
    few, many = np.median(runs, axis=0)
    yield (
        f"Whole runs of {rounds} rounds with their measurements: {IN_A_ROUND} clients in a round, {LOCAL_STEPS} local "
        f"steps, B = {BATCH}. Medians of {repeats}, taken in turns."
    )
    rows = (
        [what, format(one, form), format(other, form), f"{other / one:.2f}"]
        for (what, form), one, other in zip(FIGURES.items(), few, many, strict=True)
    )
    yield markdown(["what", f"{FEW:,} clients", f"{MANY:,} clients", "ratio"], rows)
    if few[0] != many[0]:
        yield "**The work in a round differs, so the times cannot be compared.**"
