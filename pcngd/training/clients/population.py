"""The clients of a run: what each holds, and which process it lives in."""

import zlib

import numpy as np

from pcngd.algorithms.federated.options import ClientOptions
from pcngd.data.prepare import Data
from pcngd.errors import BadInput, notice
from pcngd.machine import Machine
from pcngd.training.clients.partition import client_names, owners_of_examples


class Population:
    def __init__(self, data: Data, options: ClientOptions, data_seed: int, machine: Machine) -> None:
        self.names = client_names(data, options)
        count = len(self.names)
        self.owners = owners_of_examples(data, options, count, data_seed)  # of each training example

        # The rest goes by client.
        self.sizes = np.bincount(self.owners, minlength=count)
        self.rows = np.split(np.argsort(self.owners, kind="stable"), self.sizes.cumsum()[:-1])  # sorted by class
        self.counts = np.zeros((count, len(data.names)), int)  # of each class
        np.add.at(self.counts, (self.owners, data.splits["train"].labels), 1)
        self.keys = list(range(count))  # of its random numbers
        if options.is_private() and data.holders is not None:
            # A new client renumbers the others, and that must not change their batches.
            self.keys = [zlib.crc32(ascii(name).encode()) for name in self.names]

        has_examples = self.sizes > 0
        ranks = data.holders
        if ranks is None:
            ranks = (has_examples.cumsum() - 1) % machine.processes
        self.is_here = has_examples & (ranks == machine.rank)
        if idle := set(range(machine.processes)) - set(ranks[has_examples].tolist()):
            raise BadInput(
                f"{has_examples.sum()} clients hold examples, and none is in process {min(idle)}; start fewer."
            )
        if not has_examples.all():
            notice(f"{count - has_examples.sum():,} of the {count:,} clients hold no example, and sit out.")

    def rows_here(self, data: Data) -> dict[str, np.ndarray]:
        """By split. Clients with files of their own also keep their validation and test examples."""
        if data.holders is None:
            return {"train": np.flatnonzero(self.is_here[self.owners])}
        return {name: examples.here() for name, examples in data.splits.items()}
