"""Simulated devices: who answers in time, and how long a round takes."""

import math

import numpy as np

from pcngd import seeds
from pcngd.algorithms.federated.options import ClientOptions

FORWARD_SHARE = 1 / 3  # of a training step's work


class Devices:
    def __init__(self, count: int, options: ClientOptions, run_seed: int) -> None:
        luck = np.exp(options.device_spread * np.random.default_rng([run_seed, seeds.DEVICES]).normal(size=(2, count)))
        self.speed, self.bandwidth = options.client_speed * luck[0], options.bandwidth * luck[1]
        self.failure_rate, self.deadline = options.failure_rate, options.deadline

    def seconds(self, clients: np.ndarray, examples: np.ndarray, transferred: np.ndarray) -> np.ndarray:
        needed: np.ndarray = examples / self.speed[clients] + transferred / self.bandwidth[clients]
        return needed

    def outcome(self, seconds: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Who answers, and when the round ends. Without a deadline, a failure shows when the answer was due."""
        answers = (rng.random(len(seconds)) >= self.failure_rate) & (seconds <= (self.deadline or math.inf))
        return answers, self.deadline if self.deadline and not answers.all() else float(seconds.max(initial=0))
