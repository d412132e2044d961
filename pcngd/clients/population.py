"""The clients of a run: what each holds, and which process it lives in."""

import numpy as np

from pcngd.clients.partition import client_names, partition
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, notice
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings


class Population:
    def __init__(self, data: Data, settings: Settings, machine: Machine) -> None:
        self.names, self.shares = client_names(data, settings), partition(data, settings)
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
