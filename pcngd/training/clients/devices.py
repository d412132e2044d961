"""Simulated devices: who answers in time, and how long a round takes."""

import math

import numpy as np

from pcngd import seeds
from pcngd.algorithms.federated.options import ClientOptions

FORWARD_SHARE = 1 / 3  # of a training step's work


class Devices:
    def __init__(self, keys: list[int], options: ClientOptions, run_seed: int) -> None:
        luck = np.random.default_rng([run_seed, seeds.DEVICES]).normal(size=(2, len(keys)))
        if options.is_private():  # whether a client is in time must not depend on which others there are
            luck = np.transpose([np.random.default_rng([run_seed, seeds.DEVICES, key]).normal(size=2) for key in keys])
        self.speed = options.client_speed * np.exp(options.device_spread * luck[0])
        self.bandwidth = options.bandwidth * np.exp(options.device_spread * luck[1])
        self.failure_rate = options.failure_rate
        self.deadline = options.deadline or math.inf

    def seconds(self, clients: np.ndarray, examples: np.ndarray, transferred: np.ndarray) -> np.ndarray:
        needed: np.ndarray = examples / self.speed[clients] + transferred / self.bandwidth[clients]
        return needed

    def outcome(self, seconds: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Who answers, and when the round ends. Without a deadline, a failure shows when the answer was due."""
        works = rng.random(len(seconds)) >= self.failure_rate
        answers = works & (seconds <= self.deadline)
        if self.deadline < math.inf and not answers.all():
            return answers, self.deadline
        return answers, float(seconds.max(initial=0))
