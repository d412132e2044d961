"""What a run shows in the terminal: its progress, and its closing table."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from pcngd.errors import is_first_process
from pcngd.store.measures import SPLITS, Row, best_row

SECONDS_BETWEEN_LINES = 30
MOST_LISTED = 20


class Progress:
    """A bar on a terminal. In a log, which cannot redraw, a line now and then."""

    def __init__(self, step: int, budget: int) -> None:
        self.first = step
        self.budget = budget
        self.started = self.last_line = time.monotonic()
        self.note = ""
        self.bar = None
        if is_first_process() and sys.stderr.isatty():
            self.bar = tqdm(total=budget, initial=step, unit="step", leave=False, dynamic_ncols=True, smoothing=0.05)

    def advance(self, step: int) -> None:
        now = time.monotonic()
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        elif is_first_process() and (now - self.last_line > SECONDS_BETWEEN_LINES or step == self.budget):
            self.last_line = now
            elapsed = now - self.started
            line = tqdm.format_meter(step, self.budget, elapsed, unit="step", postfix=self.note, initial=self.first)
            print(line, file=sys.stderr, flush=True)

    def show(self, row: Row) -> None:
        self.note = f"valid macro recall {_percent(row['valid/macro_recall'])}"
        if self.bar is not None:
            self.bar.set_postfix_str(self.note, refresh=False)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def closing_table(rows: Sequence[Row], names: Sequence[str], counts: Sequence[int], results: Path) -> str:
    row = rows[-1]
    best = best_row(rows)
    body = [
        (_printable(name), f"{count:,}", *(_percent(row[f"{split}/recall"][index]) for split in SPLITS))
        for index, (name, count) in enumerate(zip(names, counts, strict=True))
    ]
    if len(body) > MOST_LISTED:
        body[MOST_LISTED // 2 : -MOST_LISTED // 2] = [(f"({len(body) - MOST_LISTED} more)", "", "", "", "")]
    macro = ("macro recall", f"{sum(counts):,}", *(_percent(row[f"{split}/macro_recall"]) for split in SPLITS))
    table = [("class", "examples", *SPLITS), *body, macro]
    width = max(len(cells[0]) for cells in table)
    lines = ["  " + cells[0].ljust(width) + "".join(cell.rjust(10) for cell in cells[1:]) for cells in table]
    if best is not None and best is not row:
        scores = f"valid {_percent(best['valid/macro_recall'])}, test {_percent(best['test/macro_recall'])}"
        lines.append(f"Best on validation at step {best['step']}: {scores}.")
    lines += _traffic(row)
    if "PCNGD_REFUSALS" not in os.environ:  # a sweep sets it, and says this once, at its end
        # The interpreter's own path: a .venv that the runner made is not on the PATH.
        opener = shlex.join([sys.executable, "-m", "pcngd", "tensorboard", "--logdir", str(results.absolute())])
        lines.append(f"See the curves: {opener}")
    return "\n".join([f"Recall at step {row['step']}:", *lines])


def _traffic(row: Row) -> list[str]:
    if "round" not in row:
        return []
    up = tqdm.format_sizeof(row["comm/bytes_up"], "B")
    down = tqdm.format_sizeof(row["comm/bytes_down"], "B")
    privacy = f", ε = {row['privacy/epsilon']:.3g}" if row.get("privacy/epsilon") is not None else ""
    return [f"{row['round']:,} rounds: {up} up, {down} down, {row['comm/seconds']:,.1f} simulated seconds{privacy}."]


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
