"""For studies that ask how soon a goal is reached: a run on clients that stops there, and keeps only its counts.

A full measurement costs more than hundreds of small rounds, so these runs check their own goal and write no folder.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.runs import trainer_for
from experiments.study import SEED
from pcngd.store.files import write_atomically
from pcngd.training.clients.trainer import ClientTrainer

# The goal is checked whenever the steps have grown by this factor.
RESOLUTION = 1.03
Counts = dict[str, float]  # steps, rounds, bytes_up, bytes_down
NEVER: Counts = dict.fromkeys(["steps", "rounds", "bytes_up", "bytes_down"], math.inf)


@dataclass(frozen=True)
class Race:
    folder: Path  # finished races are kept here, so that a study carries on where it stopped
    goals: Mapping[str, Callable[[ClientTrainer], bool]]

    def run(self, params: Mapping[str, Any], replica: int, goal: str, most: float) -> Counts:
        """The counts at which `goal` was first met, or NEVER if that takes more than `most` steps."""
        params = {**params, "seed": SEED + replica}
        name = json.dumps({key: value for key, value in params.items() if key != "DataFolder"}, sort_keys=True)
        path = self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
        known: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"met": {}, "tried": 0}
        if goal not in known["met"] and known["tried"] < most:
            known = {"params": json.loads(name), **self._run(params, most)}
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(known).encode())
        counts: Counts = known["met"].get(goal, NEVER)
        return counts if counts["steps"] <= most else NEVER

    def best_rate(self, params: Mapping[str, Any], rates: Sequence[float], goal: str, most: float) -> float:
        """On the first replica. A rate is given up once it has fallen behind the best, so list a likely one first."""
        best = rates[0]
        for rate in rates:
            steps = self.run({**params, "LR": rate}, 1, goal, most)["steps"]
            if steps < most:
                best, most = rate, steps
        return best

    def _run(self, params: Mapping[str, Any], most: float) -> dict[str, Any]:
        trainer = trainer_for({**params, "steps": 2**62})
        met: dict[str, Counts] = {}
        checked = 0
        while trainer.step < most and len(met) < len(self.goals) and trainer.first_bad_step() is None:
            trainer.update(trainer.direction(trainer.draw_batch()))
            if trainer.step >= RESOLUTION * checked:
                checked, tally = trainer.step, trainer.tally
                counts: Counts = dict(zip(NEVER, (checked, tally.round, tally.bytes_up, tally.bytes_down), strict=True))
                met |= {name: counts for name, is_met in self.goals.items() if name not in met and is_met(trainer)}
        return {"met": met, "tried": most}
