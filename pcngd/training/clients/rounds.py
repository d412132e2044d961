"""Plans a round: who is selected, on which examples, who answers in time, and with what weight."""

from dataclasses import dataclass
from itertools import compress
from typing import Protocol

import numpy as np

from pcngd import seeds
from pcngd.algorithms.federated import Federated
from pcngd.algorithms.federated.options import ClientOptions
from pcngd.algorithms.per_class import Rule
from pcngd.training.clients.batches import ClientBatches
from pcngd.training.clients.devices import FORWARD_SHARE, Devices
from pcngd.training.clients.population import Population
from pcngd.training.clients.selection import Selector
from pcngd.training.clients.timetable import Timetable
from pcngd.training.clients.work import Task
from pcngd.training.trainer import Job

LOSS_BYTES = np.float64().nbytes  # a candidate's answer
SAMPLED_CLIENTS = 256  # stand for all in the length of an epoch, since planning every client's would be slow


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


class RunAsItStands(Protocol):
    """What planning needs to ask of the trainer."""

    step: int

    def losses(self, clients: np.ndarray) -> np.ndarray: ...
    def model_bytes_for(self, clients: np.ndarray) -> np.ndarray: ...
    def state_bytes_for(self, clients: np.ndarray) -> np.ndarray: ...
    def upload_bytes(self, task: Task) -> int: ...


class Planner:
    """It keeps no state: a round follows from a seed, its number and the trainer's answers."""

    def __init__(self, clients: Population, job: Job) -> None:
        algorithm: Federated = job.algorithms["algorithm"]
        self.rule: Rule = job.algorithms["local_rule"]
        self.options: ClientOptions = job.family_options
        self.clients = clients
        self.local_epochs = algorithm.local_epochs(self.options.values())
        self.batches = ClientBatches(
            clients.rows, clients.counts, clients.keys, self.rule.batches, job.options.BS, job.seed
        )
        self.selector = Selector(clients.sizes, self.options)
        self.devices = Devices(clients.keys, self.options, job.seed)
        self.timetable = Timetable(self.options, job.options, self._steps_per_epoch())
        # Under --noise, a client's share may depend neither on its data nor on who else answered.
        self.share_under_noise = 1 / (self.options.participation * len(clients.names))
        self.importance = np.ones(len(clients.names))
        if algorithm.by_size:
            self.importance *= clients.sizes
        if self.options.selection == "size":  # or a client that is drawn more often would count twice
            self.importance /= self.selector.chances.clip(min=1e-300)

    def plan(self, seed: int, number: int, run: RunAsItStands) -> Round:
        rng = np.random.default_rng([seed, seeds.SELECTION, number])
        steps = self.timetable.round_after(run.step)
        contacted = self.selector.draw(rng)
        model_bytes = run.model_bytes_for(contacted)

        selected = contacted
        bytes_before_training = model_bytes
        poll_seconds = np.zeros(0)
        if self.selector.polls:
            poll_work = FORWARD_SHARE * self.clients.sizes[contacted]
            poll_seconds = self.devices.seconds(contacted, poll_work, model_bytes + LOSS_BYTES)
            heard = contacted[poll_seconds <= self.devices.deadline]
            selected = self.selector.with_highest_losses(heard, run.losses(heard))
            bytes_before_training = np.zeros_like(selected)  # the model came with the poll

        tasks = [self._task(client, steps) for client in selected.tolist()]
        examples = np.array([len(task.examples()) for task in tasks], int)
        whole_set_passes = np.array([self.rule.whole_set_passes(len(task.batches)) for task in tasks])
        work = examples + whole_set_passes * self.clients.sizes[selected]
        state_bytes = run.state_bytes_for(selected)
        transferred = bytes_before_training + state_bytes + [run.upload_bytes(task) for task in tasks]
        answers, seconds = self.devices.outcome(self.devices.seconds(selected, work, transferred), rng)
        return Round(
            steps=steps,
            tasks=list(compress(tasks, answers)),
            shares=self._shares(selected[answers]),
            contacted=contacted,
            selected=selected,
            examples=int(examples[answers].sum()),
            bytes_down=int(model_bytes.sum() + state_bytes.sum()),
            bytes_polled=LOSS_BYTES * int((poll_seconds <= self.devices.deadline).sum()),
            seconds=float(min(poll_seconds.max(initial=0), self.devices.deadline) + seconds),
        )

    def _shares(self, clients: np.ndarray) -> dict[int, float]:
        if self.options.noise:
            return dict.fromkeys(clients.tolist(), self.share_under_noise)
        shares = self.importance[clients] / self.importance[clients].sum()
        return dict(zip(clients.tolist(), shares.tolist(), strict=True))

    def _steps_per_epoch(self) -> float:
        """The steps in which the selected clients see, on average, as many examples as all clients hold."""
        if self.options.is_private() and self.local_epochs:  # the number of rounds must not depend on the sizes
            return 1 / (self.options.participation * self.local_epochs)
        sizes = self.clients.sizes
        sample = np.argsort(sizes, kind="stable")[-len(self.selector.eligible) :]
        if len(sample) > SAMPLED_CLIENTS:
            quantiles = (np.arange(SAMPLED_CLIENTS) + 0.5) / SAMPLED_CLIENTS
            sample = sample[(quantiles * len(sample)).astype(int)]
        examples, steps = np.transpose([self.batches.epoch_size(client) for client in sample])
        examples_in_a_step = examples * self.local_epochs if self.local_epochs else examples / steps
        return float(sizes.sum() / (self.selector.count * examples_in_a_step.mean()))

    def _task(self, client: int, steps: range) -> Task:
        if self.local_epochs:
            batches = self.batches.epochs(
                client, range(steps.start * self.local_epochs, steps.stop * self.local_epochs)
            )
        else:
            batches = self.batches.steps(client, steps)
        return Task(client, self.clients.keys[client], batches)
