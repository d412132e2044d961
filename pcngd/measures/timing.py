"""At which steps a run is measured."""

import numpy as np

# Left to itself, measuring takes about this share of the training's work,
SHARE_OF_TRAINING = 0.08
# or this many multiply-adds (a second or two of a CPU), whichever is more.
ALWAYS_AFFORDABLE = 6e10
FEWEST, MOST = 6, 30


def log_spaced(count: int, budget: int) -> set[int]:
    """`count` different steps between 0 and `budget`, or all of them if there are no more."""
    steps: list[int] = []
    for index, ideal in enumerate(np.geomspace(1, max(1, budget), count + 1)[:-1]):
        steps.append(min(max(round(ideal), steps[-1] + 1 if steps else 1), budget - count + index))
    return {step for step in steps if step > 0}


def affordable_count(training_work: float, measurement_work: float) -> int:
    affordable = max(SHARE_OF_TRAINING * training_work, ALWAYS_AFFORDABLE) / measurement_work
    return int(np.clip(affordable - 2, FEWEST, MOST))
