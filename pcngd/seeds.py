"""Where a run's seed comes from, and what it seeds."""

import os
import random
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Independent streams of one seed.
DROPOUT, AUGMENTATION, MIXUP, NEW_HEAD = range(1, 5)
SELECTION, DEVICES, UPLINK, DOWNLINK, NOISE, STATE_UP, STATE_DOWN = range(11, 18)  # on clients
DOMAIN_DRAWS, OBJECTIVE = range(11, 13)  # under a domain rule, which has no clients


def clock_seed() -> int:
    """The clock's low bytes reversed, so that close starts get distant seeds."""
    milliseconds = (time.time_ns() // 1_000_000) % 2**32
    reversed_bytes = int.from_bytes(milliseconds.to_bytes(4, "big"), "little")
    # Two runs in one millisecond differ by their process or their machine.
    return reversed_bytes ^ os.getpid() ^ zlib.crc32(socket.gethostname().encode())


def seed_everything(seed: int) -> None:
    # numpy's and torch's CPU generators take 32 bits, so a longer seed is folded, not cut.
    short = seed if seed < 2**32 else derived_seed(seed)
    random.seed(seed)
    np.random.seed(short)  # noqa: NPY002
    torch.manual_seed(short)


@contextmanager
def kept_as_they_are() -> Iterator[None]:
    """The caller's random numbers go on afterwards as if nothing had been seeded or drawn."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def derived_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def seed_device(device: torch.device, seed: int) -> None:
    """Each step seeds its own dropout, so a checkpoint needs no generator's state."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
