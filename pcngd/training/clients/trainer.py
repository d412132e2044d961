"""A round of clients as one turn of the loop: its batch is the selected clients, its direction their average."""

import secrets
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
from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.compression import Channel
from pcngd.training.clients.iterates import IterateAverage
from pcngd.training.clients.messages import LABEL, Upload, encoded, to_server
from pcngd.training.clients.observers import Spread, client_measures
from pcngd.training.clients.partition import are_in_the_data
from pcngd.training.clients.population import Population
from pcngd.training.clients.privacy import Accountant, gaussian_noise
from pcngd.training.clients.rounds import Planner, Questions, Round
from pcngd.training.clients.sequential import Sequential
from pcngd.training.clients.server import Downlink, Totals
from pcngd.training.clients.stackable import stackable
from pcngd.training.clients.stacked import Stacked
from pcngd.training.clients.states import ClientStates
from pcngd.training.clients.weights import Flat, changing_buffers
from pcngd.training.clients.work import Results, RoundConfig, Task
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
    state_is_spread = True  # each process has its own clients' error feedback

    def __init__(self, job: Job) -> None:
        self.family: ClientOptions = job.family
        self.algorithm: Federated = deepcopy(job.algorithms["algorithm"])
        rule, family, machine = job.algorithms["local_rule"], self.family, job.machine
        self.clients = Population(job.data, family, job.data_seed, machine)
        super().__init__(job, self.clients.rows_here(job.data) if machine.processes > 1 else None)
        for split in self.splits.values():
            split.release_source()
        self.data = replace(job.data, splits={name: split.examples for name, split in self.splits.items()})
        self.by_class = self.algorithm.sends_class_gradients
        self.planner = Planner(self.clients, job)
        self.budget, self.steps_per_epoch = self.planner.timetable.budget, self.planner.timetable.steps_per_epoch
        self.weights = Flat(self.parameters, self.parameters[0])
        self.buffers = Flat(changing_buffers(self.model, floating=True), self.parameters[0])
        weights, sizes = self.weights.read(), self.clients.sizes
        self.uplink = Channel(family.compress, weights)
        self.downlink = Downlink(
            Channel(family.compress_down, weights), self.buffers.read().nbytes, len(sizes), machine
        )
        self.states = ClientStates(family, sizes, weights, machine) if self.algorithm.has_client_state else None
        self.average = IterateAverage(weights, self.options.horizon or 1) if family.average_iterates else None
        self._check(rule)
        self.workers: Stacked | Sequential = Sequential(self, self.algorithm, rule, self.clients)
        if chain := stackable(self, self.algorithm, rule, family):
            self.workers = Stacked(self, self.algorithm, rule, chain)
        # The clients' changes already hold the weight decay.
        on_server = self.options if self.by_class else self.options.replaced(weight_decay=0.0)
        self.optimiser = Optimiser(self.parameters, on_server)
        self.accountant = Accountant(family.participation, family.noise, family.delta) if family.noise else None
        self.tally = Tally()
        self.algorithms["algorithm"] = self.algorithm
        self.algorithm.start()

    def next_step(self) -> int:
        return self.planner.timetable.round_after(self.step).stop

    def draw_batch(self) -> Round:
        questions = Questions(self._losses, self.downlink.bytes_for, self._state_sizes, self._upload_size)
        # The accountant counts on nobody knowing who was drawn.
        seed = self.machine.broadcast(lambda: secrets.randbits(128)) if self.family.secret_noise else self.seed
        return self.planner.plan(seed, self.tally.round, self.step, questions)

    def direction(self, batch: Round) -> Gradient:
        """What the algorithm makes of the clients' messages. Only the server has it."""
        config = self._round_config(batch)
        spread = Spread(config.start, batch.shares, self.average is not None)
        totals = Totals(len(self.data.names) if self.by_class else 1, config.start, self.buffers.read())
        results = self.workers.train([task for task in batch.tasks if self.clients.is_here[task.client]], config)
        for upload in to_server((self._upload(spread.watch(one), config.round) for one in results), self.machine):
            totals.add(upload, self.uplink, batch.shares)
            if self.states:
                self.states.receive(upload.clients, upload.state_messages)
        spread.finish(self.machine)
        self.note_finite(spread.squares.isfinite())
        if self.family.noise and self.family.clip:
            deviation = self.family.noise * self.family.clip * self.planner.private_share()
            seed = None if self.family.secret_noise else seeds.derived_seed(self.seed, seeds.NOISE, config.round)
            totals.vectors.add_(gaussian_noise(totals.vectors, seed), alpha=deviation)
        self._pending = (batch, config, totals, spread)
        local_rate = max(config.rates[0], torch.finfo(self.machine.dtype).tiny)
        return Gradient.from_flat(self.algorithm.server_direction(totals.vectors, local_rate), self.parameters)

    def update(self, direction: Gradient) -> None:
        done, config, totals, spread = self._pending
        self.downlink.delivered(done.contacted)
        if self.states:
            self.states.downlink.delivered(done.selected)
            if done.tasks:
                self.states.publish([self.seed, seeds.STATE_DOWN, config.round])
        weights = config.start
        if done.tasks or self.family.noise:  # without its noise, a round would tell that nobody answered
            if self.average:
                self.weights.write(weights)
            self.optimiser.step(direction, self.rate())
            key = [self.seed, seeds.DOWNLINK, config.round]
            weights, buffers = self.downlink.publish(weights, self.weights.read(), totals.buffers, key)
            self.buffers.write(buffers)
        if self.average:
            self.average.advance(done.steps, spread.iterates if done.tasks else None, weights)
        self.weights.write(self.average.mean if self.average else weights)
        self.step, before = done.steps.stop, self.tally
        self.tally = Tally(
            before.round + 1,
            before.examples + done.examples,
            before.bytes_up + done.bytes_polled + totals.bytes,
            before.bytes_down + done.bytes_down,
            before.seconds + done.seconds,
            len(done.selected),
            len(done.tasks),
            spread.drift() if done.tasks and not self.by_class else None,
        )

    def examples_seen(self) -> int:
        return self.tally.examples

    def measures_by_owner(self) -> bool:
        return True

    def own_config(self) -> dict[str, Any]:
        names = self.clients.names
        own = {"clients": len(names), "client_names": names, "client_class_counts": self.clients.counts.tolist()}
        return super().own_config() | own

    def own_measures(self, correct: dict[str, Tensor]) -> dict[str, Any]:
        tally, clients = self.tally, self.clients
        test = self.splits["test"].examples if are_in_the_data(self.data, self.family) else None
        return {
            "round": tally.round,
            **{f"comm/{name}": getattr(tally, name) for name in ("bytes_up", "bytes_down", "seconds")},
            **{f"clients/{name}": getattr(tally, name) for name in ("selected", "answered", "drift")},
            **client_measures(clients.owners, self.splits["train"].examples, test, correct, clients.counts.shape),
            **super().own_measures(correct),
            **({"privacy/epsilon": self.accountant.epsilon(tally.round)} if self.accountant else {}),
        }

    def state(self) -> dict[str, Any]:
        unsent = {sender: rest for part in self.machine.gather(self.uplink.unsent) for sender, rest in part.items()}
        own: dict[str, Any] = {"tally": asdict(self.tally), "unsent": unsent, "downlink": self.downlink.state()}
        own |= {"average": self.average and self.average.state(), "states": self.states and self.states.state()}
        return super().state() | own

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.tally = Tally(**state["tally"])
        self.uplink.unsent = {
            sender: rest for sender, rest in state["unsent"].items() if self.clients.is_here[sender[0]]
        }
        self.downlink.restore(state["downlink"])
        if self.average:
            self.average.restore(state["average"])
        if self.states:
            self.states.restore(state["states"], self.clients.is_here)

    def _round_config(self, planned: Round) -> RoundConfig:
        steps: Any = planned.steps
        if self.planner.timetable.epochs:
            steps = [self.step] * max((len(task.rows) for task in planned.tasks), default=1)
        rate = self.family.local_lr or self.options.LR
        rates = [within_range(rate * self.schedule(step), self.machine.dtype) for step in steps]
        if self.average:
            iterate_weights = self.average.weights_of(planned.steps)
            return RoundConfig(self.tally.round, self.average.common, rates, iterate_weights, self.states)
        return RoundConfig(self.tally.round, self.weights.read(), rates, None, self.states)

    def _upload(self, results: Results, number: int) -> Upload:
        key, clients = [self.seed, seeds.UPLINK, number], results.clients
        messages = encoded(clients, results.classes, results.vectors, self.uplink, self.family.clip, key)
        of_states = messages.new_zeros(0)
        if self.states and results.state_changes is not None:
            of_states = self.states.send(clients, results.state_changes, [self.seed, seeds.STATE_UP, number])
        return Upload(clients, np.array(results.classes or [], LABEL), messages, results.buffers, of_states)

    def _state_sizes(self, clients: np.ndarray) -> np.ndarray:
        return self.states.downlink.bytes_for(clients) if self.states else np.zeros_like(clients)

    def _upload_size(self, task: Task) -> int:
        if not self.by_class:
            return self.uplink.size + self.downlink.buffer_bytes + (self.states.uplink.size if self.states else 0)
        classes = self.splits["train"].classes_among(task.rows[task.rows != PADDING])
        return len(classes) * (self.uplink.size + LABEL.itemsize) + self.downlink.buffer_bytes

    @torch.no_grad()
    def _losses(self, candidates: np.ndarray) -> np.ndarray:
        """Each candidate's mean loss on its own examples."""
        train, device = self.splits["train"], self.machine.device
        totals = torch.zeros(len(candidates), dtype=torch.float64, device=device)
        with evaluating(self.model), self.machine.autocast():
            for place in np.flatnonzero(self.clients.is_here[candidates]):
                share = torch.from_numpy(self.clients.shares[candidates[place]]).to(device)
                for inputs, targets in map(train.take, share.split(self.method.max_rows or 1)):
                    totals[place] += self.method.loss(self.model(inputs), targets).sum()
        self.machine.all_reduce(totals)
        means: np.ndarray = totals.cpu().numpy() / self.clients.sizes[candidates]
        return means

    def _check(self, rule: Rule) -> None:
        if self.family.noise and self.buffers.tensors:
            raise BadInput(
                f"{self.network_name} has statistics (BatchNorm?) that --noise would not hide; use GroupNorm."
            )
        if rule.batches.is_random:
            raise BadInput(f"a client lays out its epochs once, and {rule.name} would not; use --local-rule SGD.")
        sizes = self.clients.sizes[self.clients.sizes > 0]
        normalises_rows = any(type(layer) is nn.BatchNorm1d and layer.training for layer in self.model.modules())
        if normalises_rows and (sizes // np.ceil(sizes / self.options.BS)).min() == 1:
            raise BadInput(
                f"a client would have a batch of one example, which the BatchNorm1d of {self.network_name} cannot "
                "take; use GroupNorm, or larger clients and batches."
            )
        self.check_room_for(rule, len(self.data.names))
        vector, host = self.downlink.whole, Machine(torch.device("cpu"))
        if self.by_class:
            cause = f"{self.algorithm.name} holds every class's gradient"
            self.machine.check_room(4 * len(self.data.names) * vector, cause, "use fewer classes or a smaller network")
        # Twice: a checkpoint is a copy.
        if self.uplink.feeds_back:
            senders = int(np.count_nonzero(self.clients.counts if self.by_class else self.clients.sizes))
            host.check_room(
                2 * senders * vector, "topk keeps what each client has not sent", "use randk or fewer clients"
            )
        if self.states:
            takers = min(len(sizes), self.planner.timetable.rounds() * self.planner.selection.count)
            cause = f"{self.algorithm.name} keeps a state for each of up to {takers:,} clients"
            host.check_room(2 * takers * vector, cause, "use fewer clients, a smaller network, or FedProx")
