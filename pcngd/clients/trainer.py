"""A round of clients as one turn of the loop: its batch is the selected clients, its direction their average."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.clients.batches import PADDING
from pcngd.clients.compression import Channel
from pcngd.clients.iterates import IterateAverage
from pcngd.clients.observers import Spread, client_measures
from pcngd.clients.one_by_one import OneByOne
from pcngd.clients.population import Population
from pcngd.clients.privacy import Accountant
from pcngd.clients.rounds import Planner, Questions, Round
from pcngd.clients.server import Downlink, Totals
from pcngd.clients.stacked import Stacked, stackable_layers
from pcngd.clients.weights import Flat, changing_buffers
from pcngd.clients.wire import LABEL, to_server, upload
from pcngd.clients.work import Job, Orders
from pcngd.data.prepare import Data
from pcngd.domains.groups import domain_accuracies, domain_config
from pcngd.errors import BadInput
from pcngd.gradients.gradient import Gradient
from pcngd.gradients.matrix import GradientMatrix
from pcngd.gradients.weighting import unit_length
from pcngd.rules.clients import CLIENT_RULES
from pcngd.runs import seed
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings
from pcngd.training.network import evaluating
from pcngd.training.optimiser import Optimiser, within_range
from pcngd.training.trainer import Trainer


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

    def __init__(self, model: nn.Module, data: Data, settings: Settings, machine: Machine) -> None:
        self.clients = Population(data, settings, machine)
        super().__init__(model, data, settings, machine, self.clients.rows_here() if machine.processes > 1 else None)
        for split in self.splits.values():
            split.release_source()
        self.data = replace(data, splits={name: split.examples for name, split in self.splits.items()})
        self.by_class = CLIENT_RULES[settings.algorithm].by_class
        self.planner = Planner(self.clients, settings, self.seed)
        self.budget, self.steps_per_epoch = self.planner.timetable.budget, self.planner.timetable.steps_per_epoch
        self.weights = Flat(self.parameters, self.parameters[0])
        self.buffers = Flat(changing_buffers(model, floating=True), self.parameters[0])
        weights, buffers = self.weights.read(), self.buffers.read()
        self.uplink = Channel(settings.compress, weights)
        self.downlink = Downlink(settings.compress_down, weights, buffers, len(self.clients.sizes), machine)
        self.average = IterateAverage(weights, settings.horizon or 1) if settings.average_iterates else None
        self._check()
        layers = stackable_layers(self)
        self.workers = Stacked(self, layers) if layers else OneByOne(self, self.clients.shares)
        if not self.by_class:  # the clients' changes already hold the weight decay
            self.optimiser = Optimiser(self.parameters, replace(settings, weight_decay=0.0))
        self.accountant = Accountant(settings.participation, settings.noise, settings.delta) if settings.noise else None
        self.tally = Tally()

    def next_step(self) -> int:
        return self.planner.timetable.round_after(self.step).stop

    def draw_batch(self) -> Round:
        questions = Questions(self._losses, self.downlink.bytes_for, self._upload_size)
        return self.planner.plan(self.tally.round, self.step, questions)

    def direction(self, batch: Round) -> Gradient:
        """The clients' mean change over their learning rate; for FedPCN, Σ g_l/‖g_l‖. Only the server has it."""
        orders = self._orders(batch)
        spread = Spread(orders.start, batch.shares, self.average is not None)
        totals = Totals(len(self.data.names) if self.by_class else 1, orders.start, self.buffers.read())
        key = [self.seed, seed.UPLINK, orders.round]
        results = self.workers.train([job for job in batch.jobs if self.clients.is_here[job.client]], orders)
        uploads = (upload(spread.watch(one), self.uplink, self.settings.clip, key) for one in results)
        totals.add(to_server(uploads, self.machine), self.uplink, batch.shares)
        spread.finish(self.machine)
        self.note_finite(spread.squares.isfinite())
        if self.settings.noise and self.settings.clip:
            deviation = self.settings.noise * self.settings.clip * self.planner.private_share()
            totals.add_noise(deviation, seed.derived_seed(self.seed, seed.NOISE, orders.round))
        self._pending = (batch, orders, totals, spread)
        if self.by_class:
            sums = GradientMatrix(totals.vectors, self.parameters)
            return sums.weighted_sum(unit_length(sums.norms))
        return Gradient.from_flat(
            totals.vectors[0] / max(orders.rates[0], torch.finfo(self.machine.dtype).tiny), self.parameters
        )

    def update(self, direction: Gradient) -> None:
        done, orders, totals, spread = self._pending
        self.downlink.delivered(done.contacted)
        weights = orders.start
        if done.jobs or self.settings.noise:  # without its noise, a round would tell that nobody answered
            if self.average:
                self.weights.write(weights)
            self.optimiser.step(direction, self.rate())
            key = [self.seed, seed.DOWNLINK, orders.round]
            weights, buffers = self.downlink.publish(weights, self.weights.read(), totals.buffers, key)
            self.buffers.write(buffers)
        if self.average:
            self.average.advance(done.steps, spread.iterates if done.jobs else None, weights)
        self.weights.write(self.average.mean if self.average else weights)
        self.step, before = done.steps.stop, self.tally
        self.tally = Tally(
            before.round + 1,
            before.examples + done.examples,
            before.bytes_up + done.bytes_polled + totals.bytes,
            before.bytes_down + done.bytes_down,
            before.seconds + done.seconds,
            done.selected,
            len(done.jobs),
            spread.drift() if done.jobs and not self.by_class else None,
        )

    def examples_seen(self) -> int:
        return self.tally.examples

    def own_config(self) -> dict[str, Any]:
        names = self.clients.names
        own = {"clients": len(names), "client_names": names, "client_class_counts": self.clients.counts.tolist()}
        return own | (domain_config(self.data) if self.data.domains else {})

    def own_measures(self, right: dict[str, Tensor]) -> dict[str, Any]:
        tally, clients = self.tally, self.clients
        test = self.splits["test"].examples if self.settings.partition.startswith("column") else None
        return {
            "round": tally.round,
            **{f"comm/{name}": getattr(tally, name) for name in ("bytes_up", "bytes_down", "seconds")},
            **{f"clients/{name}": getattr(tally, name) for name in ("selected", "answered", "drift")},
            **client_measures(clients.owners, self.splits["train"].examples, test, right, clients.counts.shape),
            **domain_accuracies(self.data, right),
            **({"privacy/epsilon": self.accountant.epsilon(tally.round)} if self.accountant else {}),
        }

    def state(self) -> dict[str, Any]:
        unsent = {sender: rest for part in self.machine.to_first(self.uplink.unsent) for sender, rest in part.items()}
        own = {"tally": asdict(self.tally), "unsent": unsent, "downlink": self.downlink.state()}
        return super().state() | own | {"average": self.average and self.average.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.tally = Tally(**state["tally"])
        self.uplink.unsent = {
            sender: rest for sender, rest in state["unsent"].items() if self.clients.is_here[sender[0]]
        }
        self.downlink.restore(state["downlink"])
        if self.average:
            self.average.restore(state["average"])

    def _orders(self, planned: Round) -> Orders:
        steps: Any = planned.steps
        if self.planner.timetable.epochs:
            steps = [self.step] * max((len(job.rows) for job in planned.jobs), default=1)
        rate = self.settings.local_lr or self.settings.LR
        rates = [within_range(rate * self.schedule(step), self.machine.dtype) for step in steps]
        if self.average:
            return Orders(self.tally.round, self.average.common, rates, self.average.weights_of(planned.steps))
        return Orders(self.tally.round, self.weights.read(), rates, None)

    def _upload_size(self, job: Job) -> int:
        if not self.by_class:
            return self.uplink.size + self.downlink.buffer_bytes
        classes = self.splits["train"].classes_among(job.rows[job.rows != PADDING])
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
        self.machine.add_processes(totals)
        means: np.ndarray = totals.cpu().numpy() / self.clients.sizes[candidates]
        return means

    def _check(self) -> None:
        settings, vector = self.settings, self.downlink.whole
        if settings.noise and self.buffers.tensors:
            raise BadInput(
                f"{settings.Architecture} has statistics (BatchNorm?) that --noise would not hide; use GroupNorm."
            )
        sizes = self.clients.sizes[self.clients.sizes > 0]
        normalises_rows = any(type(layer) is nn.BatchNorm1d and layer.training for layer in self.model.modules())
        if normalises_rows and (sizes // -(-sizes // settings.BS)).min() == 1:
            raise BadInput(
                f"a client would have a batch of one example, which the BatchNorm1d of {settings.Architecture} cannot "
                "take; use GroupNorm, or larger clients and batches."
            )
        if self.by_class or settings.local_rule == "PCNSGD+R":
            cause = "this rule holds every class's gradient"
            self.machine.check_room(4 * len(self.data.names) * vector, cause, "use fewer classes or a smaller network")
        if self.uplink.feeds_back:
            senders = np.count_nonzero(self.clients.counts if self.by_class else self.clients.sizes)
            # Twice: a checkpoint is a copy.
            Machine(torch.device("cpu")).check_room(
                2 * int(senders) * vector, "topk keeps what each client has not sent", "use randk or fewer clients"
            )
