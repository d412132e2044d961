"""An entry of SCHEDULES, as a function of the step alone."""

import math

from pcngd.config.entries import Entry
from pcngd.config.training import is_open_ended
from pcngd.errors import BadInput, blamed_on


class Schedule:
    def __init__(self, entry: Entry, horizon: int, steps_per_epoch: float) -> None:
        self.name = entry.name
        self.function = entry.bound(entry.definition, steps_per_epoch=steps_per_epoch)
        # Its folder does not name the horizon, so an open-ended schedule must not be able to use one.
        self.horizon = math.nan if is_open_ended(entry) else max(1, horizon)
        with blamed_on(f"SCHEDULES[{self.name!r}]", "from (step, horizon) to a factor on LR"):
            self(0)

    def __call__(self, step: int) -> float:
        """What multiplies LR after `step` completed steps."""
        factor = self.function(step, self.horizon)
        if not 0 <= factor < math.inf:
            fix = "mend it, or give a --horizon that covers the budget"
            if math.isnan(self.horizon):
                fix = "mend it, and remove @open_ended if it reads the horizon"
            raise BadInput(f"SCHEDULES[{self.name!r}] gives {factor!r} at step {step}, not a number from 0; {fix}.")
        return float(factor)
