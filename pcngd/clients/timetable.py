"""After which steps the clients' models are averaged."""

import math
from bisect import bisect_right

from pcngd.clients.settings import local_epochs
from pcngd.errors import BadInput
from pcngd.runs.settings import Settings


class Timetable:
    """With local epochs, clients take different numbers of steps, and a whole round counts as one."""

    def __init__(self, settings: Settings, steps_per_epoch: float) -> None:
        self.epochs = local_epochs(settings)
        self.gap = settings.local_steps or 1
        self.listed = [int(step) for step in settings.sync_steps.split(",")] if settings.sync_steps else []
        self.steps_per_epoch = steps_per_epoch
        self.budget = self._budget(settings)

    def round_after(self, step: int) -> range:
        """The steps of the round that follows `step` completed ones. The last round ends with the budget."""
        if self.listed:
            end = [*self.listed, max(self.budget, step + 1)][bisect_right(self.listed, step)]
        else:
            end = (step // self.gap + 1) * self.gap
        return range(step, min(end, self.budget) if step < self.budget else end)

    def _budget(self, settings: Settings) -> int:
        if settings.steps is not None:
            return settings.steps
        if not self.listed:
            rounds = math.ceil(settings.epochs * self.steps_per_epoch / self.gap - 1e-9)
            return self.gap * (rounds if settings.rounds is None else settings.rounds)
        if (settings.rounds or 0) > len(self.listed):
            raise BadInput(f"--sync-steps lists {len(self.listed)} rounds; list more, or lower --rounds.")
        return [0, *self.listed][-1 if settings.rounds is None else settings.rounds]
