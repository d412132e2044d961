"""After which steps the clients' models are averaged."""

import math
from bisect import bisect_right

from pcngd.algorithms.federated.options import ClientOptions
from pcngd.config.training import TrainingOptions
from pcngd.errors import BadInput


class Timetable:
    """With local epochs, clients take different numbers of steps, and a whole round counts as one."""

    def __init__(self, options: ClientOptions, training: TrainingOptions, steps_per_epoch: float) -> None:
        self.round_length = options.local_steps or 1
        self.sync_steps = [int(step) for step in options.sync_steps.split(",")] if options.sync_steps else []
        self.steps_per_epoch = steps_per_epoch
        self.budget = self._budget(options.rounds, training)

    def round_after(self, step: int) -> range:
        """The steps of the round that follows `step` completed ones. The last round ends with the budget."""
        if self.sync_steps:
            ends = [*self.sync_steps, max(self.budget, step + 1)]
            end = ends[bisect_right(self.sync_steps, step)]
        else:
            end = (step // self.round_length + 1) * self.round_length
        if step < self.budget:
            end = min(end, self.budget)
        return range(step, end)

    def rounds(self) -> int:
        """In the budget."""
        if self.sync_steps:
            return bisect_right(self.sync_steps, self.budget - 1) + (self.budget > 0)
        return math.ceil(self.budget / self.round_length)

    def _budget(self, rounds: int | None, training: TrainingOptions) -> int:
        """In steps."""
        if training.steps is not None:
            return training.steps
        if not self.sync_steps:
            if rounds is None:
                rounds = math.ceil(training.epochs * self.steps_per_epoch / self.round_length - 1e-9)
            return rounds * self.round_length
        if rounds is None:
            return self.sync_steps[-1]
        if rounds > len(self.sync_steps):
            raise BadInput(f"--sync-steps lists {len(self.sync_steps)} rounds; list more, or lower --rounds.")
        return [0, *self.sync_steps][rounds]
