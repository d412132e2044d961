"""The clients of a run: what each holds, and which process it lives in."""

import numpy as np

from pcngd.algorithms.federated.options import ClientOptions
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, notice
from pcngd.machine import Machine
from pcngd.training.clients.partition import client_names, partition


class Population:
    def __init__(self, data: Data, options: ClientOptions, data_seed: int, machine: Machine) -> None:
        self.names, self.shares = client_names(data, options), partition(data, options, data_seed)
        self.sizes = np.array([len(share) for share in self.shares])
        self.owners = np.empty(self.sizes.sum(), int)  # of each training example
        self.owners[np.concatenate(self.shares)] = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.counts = np.zeros((len(self.sizes), len(data.names)), int)
        np.add.at(self.counts, (self.owners, data.splits["train"].labels), 1)
        holding = np.count_nonzero(self.sizes)
        ranks = ((self.sizes > 0).cumsum() - 1) % machine.processes if data.holders is None else data.holders
        if idle := set(range(machine.processes)) - set(ranks[self.sizes > 0].tolist()):
            raise BadInput(f"{holding} clients hold examples, and none is in process {min(idle)}; start fewer.")
        if holding < len(self.sizes):
            notice(f"{len(self.sizes) - holding:,} of the {len(self.sizes):,} clients hold no example, and sit out.")
        self.is_here = (self.sizes > 0) & (ranks == machine.rank)

    def rows_here(self, data: Data) -> dict[str, np.ndarray]:
        """By split. Clients with files of their own also keep their validation and test examples."""
        if data.holders is None:
            return {"train": np.flatnonzero(self.is_here[self.owners])}
        return {name: examples.here() for name, examples in data.splits.items()}
