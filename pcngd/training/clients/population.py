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
        if holding < machine.processes:
            raise BadInput(f"only {holding} clients hold examples; start at most that many processes.")
        if holding < len(self.sizes):
            notice(f"{len(self.sizes) - holding:,} of the {len(self.sizes):,} clients hold no example, and sit out.")
        self.is_here = (self.sizes > 0) & (((self.sizes > 0).cumsum() - 1) % machine.processes == machine.rank)

    def rows_here(self) -> np.ndarray:
        return np.flatnonzero(self.is_here[self.owners])
