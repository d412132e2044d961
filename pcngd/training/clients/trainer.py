"""A round of clients as one turn of the loop: its batch is the selected clients, its direction their average."""

import math
import secrets
from collections import ChainMap
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd import seeds
from pcngd.algorithms.federated import Federated
from pcngd.algorithms.federated.options import ClientOptions
from pcngd.algorithms.per_class import Rule
from pcngd.errors import BadInput
from pcngd.gradients.gradient import Gradient
from pcngd.machine import Machine
from pcngd.networks.anatomy import evaluating
from pcngd.training.clients import privacy
from pcngd.training.clients.compression import Channel
from pcngd.training.clients.iterates import IterateAverage
from pcngd.training.clients.messages import LABEL, Upload, to_server
from pcngd.training.clients.observers import Spread, client_measures
from pcngd.training.clients.partition import are_in_the_data
from pcngd.training.clients.population import Population
from pcngd.training.clients.rounds import Planner, Round
from pcngd.training.clients.sequential import Sequential
from pcngd.training.clients.server import Downlink, Totals, from_server
from pcngd.training.clients.stackable import stackable
from pcngd.training.clients.stacked import Stacked
from pcngd.training.clients.states import ClientStates
from pcngd.training.clients.weights import Flat, changing_buffers
from pcngd.training.clients.work import RoundConfig, Task
from pcngd.training.optimiser import Optimiser, within_range
from pcngd.training.trainer import Job, Trainer


@dataclass
class Tally:
    """Running totals, and the last round's figures."""

    round: int = 0
    examples: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0
    selected: int = 0
    answered: int = 0
    drift: Tensor | None = None


class ClientTrainer(Trainer[Round]):
    """`draw_batch` plans a round, `direction` lets the clients train, and `update` is the server's step."""

    state_is_spread = True  # each process has its own clients' error feedback

    def __init__(self, job: Job) -> None:
        self.client_options: ClientOptions = job.family_options
        self.is_private = self.client_options.is_private()
        self.clients = Population(job.data, self.client_options, job.data_seed, job.machine)
        super().__init__(job, self.clients.rows_here(job.data) if job.machine.processes > 1 else None)
        for split in self.splits.values():
            split.release_source()
        self.data = replace(job.data, splits={name: split.examples for name, split in self.splits.items()})

        self.algorithm: Federated = deepcopy(job.algorithms["algorithm"])
        self.local_rule: Rule = job.algorithms["local_rule"]
        self.planner = Planner(self.clients, job)
        self.budget = self.planner.timetable.budget
        self.steps_per_epoch = self.planner.timetable.steps_per_epoch
        self.tally = Tally()

        # What travels.
        self.weights = Flat(self.parameters, self.parameters[0])
        self.buffers = Flat(changing_buffers(self.model, floating=True), self.parameters[0])
        self.buffer_bytes = self.buffers.read().nbytes
        weights = self.weights.read()
        self.uplink = Channel(self.client_options.compress, weights)
        self.downlink = Downlink(
            Channel(self.client_options.compress_down, weights), len(self.clients.names), self.machine
        )

        # What only some runs have.
        self.states: ClientStates | None = None
        self.average: IterateAverage | None = None
        self.accountant: privacy.Accountant | None = None
        if self.algorithm.has_client_state:
            self.states = ClientStates(self.client_options, self.clients.sizes, weights, self.machine)
        if self.client_options.average_iterates:
            self.average = IterateAverage(weights, self.options.horizon or 1)
        self._check_network_and_rule()
        self._check_memory()
        if self.is_private:
            privacy.check_inputs_and_classes_are_public(self.data, self.clients, self.client_options.named_classes)
            privacy.check_loss_ignores_counts(
                self.gradient_setup.loss, self.options.loss, len(self.data.names), weights
            )
            self.accountant = privacy.Accountant(
                self.client_options.participation, self.client_options.noise, self.client_options.delta
            )

        one_by_one = Sequential(self, self.algorithm, self.local_rule, self.clients)
        chain = stackable(self, self.algorithm, self.local_rule, self.client_options)
        self.workers = Stacked(chain, one_by_one) if chain else one_by_one
        server_options = self.options
        if not self.algorithm.sends_class_gradients:  # the clients' changes already hold the weight decay
            server_options = self.options.replaced(weight_decay=0.0)
        self.optimiser = Optimiser(self.parameters, server_options)
        self.algorithms["algorithm"] = self.algorithm
        self.algorithm.start()

    def counts_for_loss(self, job: Job) -> Sequence[float]:
        """A private run withholds the counts, and refuses a loss that misses them."""
        if self.is_private:
            return [math.nan] * len(job.data.names)
        return super().counts_for_loss(job)

    def next_step(self) -> int:
        return self.planner.timetable.round_after(self.step).stop

    def draw_batch(self) -> Round:
        seed = self.seed
        if self.is_private:  # the accountant counts on nobody knowing who was drawn
            seed = self.machine.broadcast(lambda: secrets.randbits(128))
        return self.planner.plan(seed, self.tally.round, self)

    def direction(self, batch: Round) -> Gradient:
        """What the algorithm makes of the clients' messages. Only the server has it."""
        self._round = batch
        self._config = self._round_config(batch)
        start = self._config.start
        self._spread = Spread(start, batch.shares, with_iterates=self.average is not None)
        vectors = len(self.data.names) if self.algorithm.sends_class_gradients else 1
        self._totals = Totals(vectors, start, self.buffers.read())

        for upload in to_server(self._train_clients(), self.machine):
            self._totals.add(upload, self.uplink, batch.shares)
            if self.states:
                self.states.receive(upload.clients, upload.state_messages)
        self._spread.add_up_over_processes(self.machine)
        if not self.is_private:  # there, an update that is not finite counts as 0
            self.note_finite(self._spread.squares.isfinite())
        if self.client_options.noise:
            self._add_noise(self._totals.vectors)

        if self.algorithm.sends_class_gradients:
            direction = self.algorithm.direction_from_classes(*self._class_sums_and_sizes())
        else:
            local_rate = max(self._config.rates[0], torch.finfo(self.machine.dtype).tiny)
            direction = self.algorithm.server_direction(self._totals.vectors, local_rate)
        return Gradient.from_flat(direction, self.parameters)

    def update(self, direction: Gradient) -> None:
        """The server steps, and sends out the new model. Then the round is counted."""
        has_answers = bool(self._round.tasks)
        self.downlink.delivered(self._round.contacted)
        if self.states:
            self.states.downlink.delivered(self._round.selected)
            if has_answers:
                self.states.publish(self._key(seeds.STATE_DOWN))

        common = self._config.start
        if has_answers or self.client_options.noise:  # without its noise, a round would tell that nobody answered
            if self.average:  # the network shows the mean of the iterates, and the server steps from `common`
                self.weights.write(common)
            self.optimiser.step(direction, self.rate())
            common = self.downlink.publish(common, self.weights.read(), self._key(seeds.DOWNLINK))
            if self.buffers.tensors:
                self.buffers.write(from_server(lambda: self._totals.buffers, self.machine))
        if self.average:
            self.average.advance(self._round.steps, self._spread.iterates if has_answers else None, common)
        self.weights.write(self.average.mean if self.average else common)
        self._count_round()

    def _round_config(self, planned: Round) -> RoundConfig:
        steps = list(planned.steps)
        if self.planner.local_epochs:  # the whole round is one step of the schedule
            steps *= max((len(task.batches) for task in planned.tasks), default=1)
        rate = self.client_options.local_lr or self.options.LR
        rates = [within_range(rate * self.schedule(step), self.machine.dtype) for step in steps]
        if self.average:
            iterate_weights = self.average.weights_of(planned.steps)
            return RoundConfig(self.tally.round, self.average.common, rates, iterate_weights, self.states)
        return RoundConfig(self.tally.round, self.weights.read(), rates, None, self.states)

    def _train_clients(self) -> Iterator[Upload]:
        """Those of this process. They train, and then clip and encode what they send."""
        tasks = [task for task in self._round.tasks if self.clients.is_here[task.client]]
        for results in self.workers.train(tasks, self._config):
            self._spread.watch(results)
            vectors = results.vectors
            if self.is_private:  # clipping would pass NaN on
                vectors = vectors.nan_to_num(nan=0, posinf=0, neginf=0)
            if self.client_options.clip:
                vectors = privacy.clipped(vectors, results.clients, self.client_options.clip)
            senders = list(zip(results.clients, results.classes or [0] * len(vectors), strict=True))
            messages = self.uplink.send(vectors, senders, self._key(seeds.UPLINK))
            state_messages = messages.new_zeros(0)
            if self.states and results.state_changes is not None:
                state_messages = self.states.send(results.clients, results.state_changes, self._key(seeds.STATE_UP))
            labels = np.array(results.classes or [], LABEL)
            yield Upload(results.clients, labels, messages, results.buffers, state_messages)

    def _add_noise(self, total: Tensor) -> None:
        assert self.client_options.clip
        if self.is_private:
            noise = privacy.secret_noise(total)
        else:
            noise = privacy.seeded_noise(total, seeds.derived_seed(*self._key(seeds.NOISE)))
        total.add_(noise, alpha=self.client_options.noise * self.client_options.clip * self.planner.share_under_noise)

    def _class_sums_and_sizes(self) -> tuple[Tensor, Tensor]:
        """Each class's gradient summed over the clients, and the examples behind it."""
        means = self._totals.vectors
        if self.client_options.noise:  # the noise hides who answered, and with which classes
            return means.div_(self.planner.share_under_noise), torch.ones(len(means), dtype=torch.int64)
        sizes = np.zeros(len(means), np.int64)
        for task in self._round.tasks:
            sizes += np.bincount(self.data.splits["train"].labels[task.examples()], minlength=len(means))
        return means.mul_(len(self._round.tasks)), torch.from_numpy(sizes)

    def _key(self, stream: int) -> list[int]:
        """Of this round's random numbers."""
        return [self.seed, stream, self.tally.round]

    def _count_round(self) -> None:
        done = self._round
        has_drift = done.tasks and not self.algorithm.sends_class_gradients
        self.step = done.steps.stop
        self.tally = Tally(
            round=self.tally.round + 1,
            examples=self.tally.examples + done.examples,
            bytes_up=self.tally.bytes_up + done.bytes_polled + self._totals.bytes,
            bytes_down=self.tally.bytes_down + done.bytes_down,
            seconds=self.tally.seconds + done.seconds,
            selected=len(done.selected),
            answered=len(done.tasks),
            drift=self._spread.drift() if has_drift else None,
        )

    # What the planner asks.

    @torch.no_grad()
    def losses(self, clients: np.ndarray) -> np.ndarray:
        """Each client's mean loss on its own examples."""
        totals = torch.zeros(len(clients), dtype=torch.float64, device=self.machine.device)
        with evaluating(self.model), self.machine.autocast():
            for place in np.flatnonzero(self.clients.is_here[clients]):
                rows = torch.from_numpy(self.clients.rows[clients[place]]).to(self.machine.device)
                for chunk in rows.split(self.gradient_setup.max_rows or 1):
                    inputs, targets = self.splits["train"].take(chunk)
                    totals[place] += self.gradient_setup.loss(self.model(inputs), targets).sum()
        self.machine.all_reduce(totals)
        means: np.ndarray = totals.cpu().numpy() / self.clients.sizes[clients]
        return means

    def model_bytes_for(self, clients: np.ndarray) -> np.ndarray:
        return self.downlink.bytes_for(clients) + self.buffer_bytes

    def state_bytes_for(self, clients: np.ndarray) -> np.ndarray:
        return self.states.downlink.bytes_for(clients) if self.states else np.zeros_like(clients)

    def upload_bytes(self, task: Task) -> int:
        size = self.uplink.size
        if self.algorithm.sends_class_gradients:
            classes = self.splits["train"].classes_among(task.examples())
            size = len(classes) * (size + LABEL.itemsize)
        elif self.states:
            size += self.states.uplink.size
        return size + self.buffer_bytes

    # Measures and checkpoints.

    def examples_seen(self) -> int:
        return self.tally.examples

    def measures_by_owner(self) -> bool:
        return True

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {
            "clients": len(self.clients.names),
            "client_names": self.clients.names,
            "client_class_counts": self.clients.counts.tolist(),
        }

    def own_measures(self, correct: dict[str, Tensor]) -> dict[str, Any]:
        measures = {
            "round": self.tally.round,
            "comm/bytes_up": self.tally.bytes_up,
            "comm/bytes_down": self.tally.bytes_down,
            "comm/seconds": self.tally.seconds,
            "clients/selected": self.tally.selected,
            "clients/answered": self.tally.answered,
            "clients/drift": self.tally.drift,
            **client_measures(self.clients, self.data, correct, are_in_the_data(self.data, self.client_options)),
            **super().own_measures(correct),
        }
        if self.accountant:
            measures["privacy/epsilon"] = self.accountant.epsilon(self.tally.round)
        return measures

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "tally": asdict(self.tally),
            "unsent": dict(ChainMap(*self.machine.gather(self.uplink.unsent))),
            "downlink": self.downlink.state(),
            "average": self.average and self.average.state(),
            "states": self.states and self.states.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.tally = Tally(**state["tally"])
        is_here = self.clients.is_here
        self.uplink.unsent = {sender: rest for sender, rest in state["unsent"].items() if is_here[sender[0]]}
        self.downlink.restore(state["downlink"])
        if self.average:
            self.average.restore(state["average"])
        if self.states:
            self.states.restore(state["states"], is_here)

    # Refusals.

    def _check_network_and_rule(self) -> None:
        if self.client_options.noise and self.buffers.tensors:
            raise BadInput(
                f"{self.network_name} has statistics (BatchNorm?) that --noise would not hide; use GroupNorm."
            )
        if self.local_rule.batches.is_random:
            raise BadInput(
                f"a client lays out its epochs once, and {self.local_rule.name} would not; use --local-rule SGD."
            )
        sizes = self.clients.sizes[self.clients.sizes > 0]
        smallest_batch = (sizes // np.ceil(sizes / self.options.BS)).min()
        normalises_rows = any(type(layer) is nn.BatchNorm1d and layer.training for layer in self.model.modules())
        if normalises_rows and smallest_batch == 1:
            raise BadInput(
                f"a client would have a batch of one example, which the BatchNorm1d of {self.network_name} cannot "
                "take; use GroupNorm, or larger clients and batches."
            )

    def _check_memory(self) -> None:
        classes = len(self.data.names)
        model_bytes = self.downlink.whole_bytes
        clients = np.count_nonzero(self.clients.sizes)
        senders = clients
        self.check_room_for(self.local_rule, classes)
        if self.algorithm.sends_class_gradients:
            cause = f"{self.algorithm.name} holds every class's gradient"
            self.machine.check_room(4 * classes * model_bytes, cause, "use fewer classes or a smaller network")
            senders = np.count_nonzero(self.clients.counts)
        # The host holds each of these twice, since a checkpoint is a copy.
        host = Machine(torch.device("cpu"))
        if self.uplink.feeds_back:
            cause = "topk keeps what each client has not sent"
            host.check_room(2 * int(senders) * model_bytes, cause, "use randk or fewer clients")
        if self.states:
            takers = min(int(clients), self.planner.timetable.rounds() * self.planner.selector.count)
            cause = f"{self.algorithm.name} keeps a state for each of up to {takers:,} clients"
            host.check_room(2 * takers * model_bytes, cause, "use fewer clients, a smaller network, or FedProx")
