"""The same job in pcngd, Flower and pfl, one after another."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.clients.job import BATCH, CLIENTS, IN_A_ROUND, RATE, TARGET, Laps
from benchmarks.measuring import ROOT
from benchmarks.tables import markdown

OURS = "pcngd"
SECONDS_ALLOWED = 600

Process = tuple[list[str], dict[str, str]]  # a command, and what it adds to the environment


@dataclass
class Entry:
    """A contender with one way to use the cores."""

    name: str
    python: str
    processes: int
    threads: int
    runs: list[Laps] = field(default_factory=list)

    @property
    def rounds_a_second(self) -> float:
        return median(laps.rounds_a_second for laps in self.runs)

    def run(self, scratch: Path, data: Path, network: str, rounds: int) -> None:
        print(f"{network}: {self.name}, {self.processes} × {self.threads} threads", file=sys.stderr)
        options = f"--rounds {rounds} --processes {self.processes} --threads {self.threads} --launched {time.time()}"
        command = [*contender(self.python, self.name, scratch, data), network, *options.split()]
        variables = {
            "OMP_NUM_THREADS": str(self.threads),
            "CUDA_VISIBLE_DEVICES": "",
            # We tell glibc to keep freed memory, so the peers get that too.
            "MALLOC_TRIM_THRESHOLD_": str(2**30),
            "MALLOC_MMAP_THRESHOLD_": str(2**30),
            "RAY_worker_niceness": "0",  # or Flower's clients would give way to everything else on the machine
        }
        several = self.name == "pfl" and self.processes > 1  # Flower starts its own workers
        run_together(pfl_workers(command, variables, self.processes) if several else [(command, variables)], scratch)
        self.runs.append(Laps.load(scratch / "laps.json"))


def contender(python: str, name: str, scratch: Path, data: Path) -> list[str]:
    return [python, "-m", "benchmarks.clients.contender", name, str(scratch), str(data)]


def pfl_workers(command: list[str], variables: dict[str, str], count: int) -> list[Process]:
    shared = variables | {"PFL_WORKER_ADDRESSES": ",".join(["localhost:0"] * count)}  # only their number is used
    return [([*command, "--rank", str(rank)], shared | {"PFL_WORKER_RANK": str(rank)}) for rank in range(count)]


def run_together(wanted: Sequence[Process], scratch: Path) -> None:
    """Their output is shown only if one fails, which ends the others."""
    log, deadline = scratch / "output.txt", time.monotonic() + SECONDS_ALLOWED
    with log.open("w") as output:
        processes = [
            subprocess.Popen(
                command, cwd=ROOT, env=os.environ | variables, stdout=output, stderr=output, start_new_session=True
            )
            for command, variables in wanted
        ]
    try:
        # Ray's workers outlive their parent for a while, and would slow the next contender.
        while (codes := {process.poll() for process in processes}) != {0} or have_descendants(processes):
            failed = codes - {0, None}
            if failed or time.monotonic() > deadline:
                what = "failed" if failed else f"took over {SECONDS_ALLOWED} s"
                sys.exit(f"{log.read_text()[-4000:]}\n{' '.join(wanted[0][0][:4])} {what}.")
            time.sleep(0.2)
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def have_descendants(leaders: Sequence[subprocess.Popen[bytes]]) -> bool:
    """Only Linux tells."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            state, _, _, leader = path.read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z" and any(int(leader) == process.pid for process in leaders):
                return True
    return False


def fastest(entries: Sequence[Entry]) -> list[Entry]:
    """Of each contender."""
    names = dict.fromkeys(entry.name for entry in entries)
    return [max((one for one in entries if one.name == name), key=lambda one: one.rounds_a_second) for name in names]


def race(
    pythons: Mapping[str, str], scratch: Path, data: Path, network: str, cores: int, rounds: int, repeats: int
) -> Iterator[str]:
    run_together([([*contender(sys.executable, "export", scratch, data), network], {})], scratch)
    ways = dict.fromkeys([(min(cores, IN_A_ROUND), max(1, cores // IN_A_ROUND)), (1, cores)])
    entries = [
        Entry(name, python, *way)
        for name, python in pythons.items()
        for way in ([(1, cores)] if name == OURS else ways)
    ]
    # They take turns, since a machine's speed drifts. Only each one's best way is run again.
    for repeat in range(repeats):
        for entry in fastest(entries) if repeat else entries:
            entry.run(scratch, data, network, rounds)

    with np.load(scratch / "job.npz") as job:
        yield (
            f"FedAvg on MNIST to {TARGET:.0%} of {len(job['test_targets']):,} test examples: {network}, {CLIENTS} "
            f"IID clients with {len(job['train_targets']):,} examples in all, {IN_A_ROUND} in a round, E = 1, "
            f"B = {BATCH}, LR {RATE}."
        )
    yield table(entries)
    yield (
        "Times are medians over the runs. The first round counts as start-up, and the test follows every round. "
        "Each contender's best row is bold."
    )
    yield "; ".join(f"{entry.name}: {entry.runs[0].versions}" for entry in fastest(entries)) + "."


def table(entries: Sequence[Entry]) -> str:
    ours, best = next((entry for entry in entries if entry.name == OURS), None), fastest(entries)

    def cells(entry: Entry) -> list[str]:
        rates = [laps.rounds_a_second for laps in entry.runs]
        parts = [(laps.start_up, sum(laps.rounds), laps.evaluation, laps.total) for laps in entry.runs]
        return [
            f"**{entry.name}**" if entry in best else entry.name,
            f"{entry.processes} × {entry.threads}",
            ", ".join(rounds_to_target(laps) for laps in entry.runs),
            f"{entry.rounds_a_second:.2f}" + (f" ({min(rates):.2f} to {max(rates):.2f})" if len(rates) > 1 else ""),
            f"{ours.rounds_a_second / entry.rounds_a_second:.2f}" if ours else "–",
            *(f"{seconds:.1f}" for seconds in np.median(parts, axis=0)),
        ]

    header = ["contender", "processes × threads", f"rounds to {TARGET:.0%}, by run", "rounds a second", "ours ÷ this"]
    return markdown([*header, "start-up, s", "training, s", "evaluation, s", "total, s"], map(cells, entries))


def rounds_to_target(laps: Laps) -> str:
    count, last = len(laps.accuracies), laps.accuracies[-1]
    return str(count) if last >= TARGET else f"> {count} ({last:.1%})"
