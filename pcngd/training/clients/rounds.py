"""Plans a round: who is selected, on which examples, who answers in time, and with what weight."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pcngd import seeds
from pcngd.algorithms.federated import Federated
from pcngd.algorithms.federated.options import ClientOptions
from pcngd.algorithms.per_class import Rule
from pcngd.training.clients.batches import PADDING, ClientBatches
from pcngd.training.clients.devices import FORWARD_SHARE, Devices
from pcngd.training.clients.population import Population
from pcngd.training.clients.selection import Selection
from pcngd.training.clients.timetable import Timetable
from pcngd.training.clients.work import Task
from pcngd.training.trainer import Job

LOSS_BYTES = np.float64().nbytes  # a candidate's answer


@dataclass(frozen=True)
class Round:
    steps: range
    tasks: list[Task]  # of the clients that answer
    shares: dict[int, float]  # their weights in the average
    contacted: np.ndarray  # all that were sent the model
    selected: np.ndarray  # all that were asked to train
    examples: int
    bytes_down: int
    bytes_polled: int
    seconds: float


@dataclass(frozen=True)
class Questions:
    """What planning needs to know of the run as it stands."""

    losses: Callable[[np.ndarray], np.ndarray]  # of the common model, on some clients
    bytes_down: Callable[[np.ndarray], np.ndarray]  # of the model
    state_bytes_down: Callable[[np.ndarray], np.ndarray]  # of the states' mean, which a mere candidate does not need
    bytes_up: Callable[[Task], int]


class Planner:
    """It keeps no state: a round follows from the seed, its number and the answers to the questions."""

    def __init__(self, clients: Population, job: Job) -> None:
        algorithm: Federated = job.algorithms["algorithm"]
        self.rule: Rule = job.algorithms["local_rule"]
        self.options: ClientOptions = job.family
        self.sizes = clients.sizes
        self.batches = ClientBatches(clients.shares, clients.counts, self.rule.batches, job.options.BS, job.seed)
        self.selection = Selection(self.sizes, self.options)
        self.devices = Devices(len(self.sizes), self.options, job.seed)
        self.importance = self.selection.correction * (self.sizes if algorithm.by_size else 1)
        epochs = algorithm.local_epochs(self.options.values())
        steps_per_epoch = float(self.sizes.sum() / self._examples_in_a_step(epochs))
        self.timetable = Timetable(self.options, job.options, epochs, steps_per_epoch)

    def plan(self, seed: int, number: int, step: int, ask: Questions) -> Round:
        rng, steps = np.random.default_rng([seed, seeds.SELECTION, number]), self.timetable.round_after(step)
        deadline = self.options.deadline or np.inf

        def poll_seconds(asked: np.ndarray) -> np.ndarray:
            return self.devices.seconds(asked, FORWARD_SHARE * self.sizes[asked], ask.bytes_down(asked) + LOSS_BYTES)

        chosen = self.selection.draw(rng, ask.losses, lambda asked: poll_seconds(asked) <= deadline)
        clients, polled = chosen.clients, chosen.polled
        contacted = polled if len(polled) else clients
        down, state_down = ask.bytes_down(contacted), ask.state_bytes_down(clients)
        polling = poll_seconds(polled)
        tasks = [self._task(client, steps) for client in clients.tolist()]
        examples = np.array([np.count_nonzero(task.rows != PADDING) for task in tasks], int)
        transferred = np.array([ask.bytes_up(task) for task in tasks]) + state_down + (0 if len(polled) else down)
        work = examples + np.array(
            [self.rule.whole_set_passes(len(task.rows)) * self.sizes[task.client] for task in tasks]
        )
        answers, seconds = self.devices.outcome(self.devices.seconds(clients, work, transferred), rng)
        return Round(
            steps,
            [task for task, answers in zip(tasks, answers.tolist(), strict=True) if answers],
            self._shares(clients[answers]),
            contacted,
            clients,
            int(examples[answers].sum()),
            int(down.sum() + state_down.sum()),
            LOSS_BYTES * int((polling <= deadline).sum()),
            float(min(polling.max(initial=0), deadline) + seconds),
        )

    def private_share(self) -> float:
        """Under --noise, a weight may depend neither on a client's data nor on who else answered."""
        return 1 / (self.options.participation * len(self.sizes))

    def _shares(self, clients: np.ndarray) -> dict[int, float]:
        if self.options.noise:
            return dict.fromkeys(clients.tolist(), self.private_share())
        weights = self.importance[clients]
        return dict(zip(clients.tolist(), (weights / (weights.sum() or 1)).tolist(), strict=True))

    def _examples_in_a_step(self, epochs: int | None) -> float:
        """On average. Laying out every client's epoch would be slow, so at most 256 of all sizes stand for them."""
        holding = np.argsort(self.sizes, kind="stable")[-len(self.selection.eligible) :]
        sample = holding[((np.arange(256) + 0.5) * len(holding) / 256).astype(int)] if len(holding) > 256 else holding
        examples, steps = np.array([self.batches.epoch_size(client) for client in sample]).T
        return float(self.selection.count * (epochs * examples if epochs else examples / steps).mean())

    def _task(self, client: int, steps: range) -> Task:
        epochs = self.timetable.epochs
        if epochs:
            return Task(client, self.batches.epochs(client, range(steps.start * epochs, steps.stop * epochs)))
        return Task(client, self.batches.steps(client, steps))
