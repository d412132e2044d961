"""After which steps the clients' models are averaged."""

import math
from bisect import bisect_right

from pcngd.algorithms.federated.options import ClientOptions
from pcngd.config.training import TrainingOptions
from pcngd.errors import BadInput


class Timetable:
    """With local epochs, clients take different numbers of steps, and a whole round counts as one."""

    def __init__(
        self, options: ClientOptions, training: TrainingOptions, epochs: int | None, steps_per_epoch: float
    ) -> None:
        self.epochs, self.gap = epochs, options.local_steps or 1
        self.listed = [int(step) for step in options.sync_steps.split(",")] if options.sync_steps else []
        self.steps_per_epoch = steps_per_epoch
        self.budget = self._budget(options, training) if training.steps is None else training.steps

    def round_after(self, step: int) -> range:
        """The steps of the round that follows `step` completed ones. The last round ends with the budget."""
        if self.listed:
            end = [*self.listed, max(self.budget, step + 1)][bisect_right(self.listed, step)]
        else:
            end = (step // self.gap + 1) * self.gap
        return range(step, min(end, self.budget) if step < self.budget else end)

    def rounds(self) -> int:
        """In the budget."""
        if self.listed:
            return bisect_right(self.listed, self.budget - 1) + (self.budget > 0)
        return math.ceil(self.budget / self.gap)

    def _budget(self, options: ClientOptions, training: TrainingOptions) -> int:
        if not self.listed:
            rounds = math.ceil(training.epochs * self.steps_per_epoch / self.gap - 1e-9)
            return self.gap * (rounds if options.rounds is None else options.rounds)
        if (options.rounds or 0) > len(self.listed):
            raise BadInput(f"--sync-steps lists {len(self.listed)} rounds; list more, or lower --rounds.")
        return [0, *self.listed][-1 if options.rounds is None else options.rounds]
