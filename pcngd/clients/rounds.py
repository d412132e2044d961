"""Plans a round: who is selected, on which examples, who answers in time, and with what weight."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pcngd.clients.batches import PADDING, ClientBatches
from pcngd.clients.devices import FORWARD_SHARE, Devices
from pcngd.clients.population import Population
from pcngd.clients.selection import Selection
from pcngd.clients.settings import local_epochs
from pcngd.clients.timetable import Timetable
from pcngd.clients.work import Job
from pcngd.rules import RULES
from pcngd.rules.clients import CLIENT_RULES
from pcngd.rules.combine import unit_projection
from pcngd.runs import seed
from pcngd.runs.settings import Settings

LOSS_BYTES = np.float64().nbytes  # a candidate's answer


@dataclass(frozen=True)
class Round:
    steps: range
    jobs: list[Job]  # of the clients that answer
    shares: dict[int, float]  # their weights in the average
    contacted: np.ndarray  # all that were sent the model
    selected: int
    examples: int
    bytes_down: int
    bytes_polled: int
    seconds: float


@dataclass(frozen=True)
class Questions:
    """What planning needs to know of the run as it stands."""

    losses: Callable[[np.ndarray], np.ndarray]  # of the common model, on some clients
    bytes_down: Callable[[np.ndarray], np.ndarray]
    bytes_up: Callable[[Job], int]


class Planner:
    """It keeps no state: a round follows from the seed, its number and the answers to the questions."""

    def __init__(self, clients: Population, settings: Settings, run_seed: int) -> None:
        self.sizes, self.settings, self.seed = clients.sizes, settings, run_seed
        self.rule = RULES[settings.local_rule]
        self.batches = ClientBatches(clients.shares, clients.counts, self.rule.batches, settings.BS, run_seed)
        self.selection = Selection(self.sizes, settings)
        self.devices = Devices(len(self.sizes), settings, run_seed)
        self.importance = self.selection.correction * (self.sizes if CLIENT_RULES[settings.algorithm].by_size else 1)
        self.timetable = Timetable(settings, float(self.sizes.sum() / self._examples_in_a_step()))

    def plan(self, number: int, step: int, ask: Questions) -> Round:
        rng, steps = np.random.default_rng([self.seed, seed.SELECTION, number]), self.timetable.round_after(step)
        deadline = self.settings.deadline or np.inf

        def poll_seconds(asked: np.ndarray) -> np.ndarray:
            return self.devices.seconds(asked, FORWARD_SHARE * self.sizes[asked], ask.bytes_down(asked) + LOSS_BYTES)

        chosen = self.selection.draw(rng, ask.losses, lambda asked: poll_seconds(asked) <= deadline)
        clients, polled = chosen.clients, chosen.polled
        contacted = polled if len(polled) else clients
        down = ask.bytes_down(contacted)
        polling = poll_seconds(polled)
        jobs = [self._job(client, steps) for client in clients.tolist()]
        examples = np.array([np.count_nonzero(job.rows != PADDING) for job in jobs], int)
        transferred = np.array([ask.bytes_up(job) for job in jobs]) + (0 if len(polled) else down)
        work = examples + np.array([self._whole_set_examples(job) for job in jobs])
        answers, seconds = self.devices.outcome(self.devices.seconds(clients, work, transferred), rng)
        return Round(
            steps,
            [job for job, answers in zip(jobs, answers.tolist(), strict=True) if answers],
            self._shares(clients[answers]),
            contacted,
            len(clients),
            int(examples[answers].sum()),
            int(down.sum()),
            LOSS_BYTES * int((polling <= deadline).sum()),
            float(min(polling.max(initial=0), deadline) + seconds),
        )

    def private_share(self) -> float:
        """Under --noise, a weight may depend neither on a client's data nor on who else answered."""
        return 1 / (self.settings.participation * len(self.sizes))

    def _shares(self, clients: np.ndarray) -> dict[int, float]:
        if self.settings.noise:
            return dict.fromkeys(clients.tolist(), self.private_share())
        weights = self.importance[clients]
        return dict(zip(clients.tolist(), (weights / (weights.sum() or 1)).tolist(), strict=True))

    def _examples_in_a_step(self) -> float:
        """On average. Dealing every client's epoch would be slow, so at most 256 of all sizes stand for them."""
        holding = np.argsort(self.sizes, kind="stable")[-len(self.selection.eligible) :]
        sample = holding[((np.arange(256) + 0.5) * len(holding) / 256).astype(int)] if len(holding) > 256 else holding
        examples, steps = np.array([self.batches.epoch_size(client) for client in sample]).T
        epochs = local_epochs(self.settings)
        return float(self.selection.count * (epochs * examples if epochs else examples / steps).mean())

    def _whole_set_examples(self, job: Job) -> int:
        """PCNSGD+R also passes over all of a client's data."""
        passes = -(-len(job.rows) // self.settings.refresh) if self.rule.combine is unit_projection else 0
        return passes * int(self.sizes[job.client])

    def _job(self, client: int, steps: range) -> Job:
        epochs = self.timetable.epochs
        if epochs:
            return Job(client, self.batches.epochs(client, range(steps.start * epochs, steps.stop * epochs)))
        return Job(client, self.batches.steps(client, steps))
