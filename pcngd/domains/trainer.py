from typing import Any

from torch import nn

from pcngd.data.prepare import Data
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings
from pcngd.training.trainer import Trainer


def domain_trainer(model: nn.Module, data: Data, settings: Settings, machine: Machine) -> Trainer[Any] | None:
    return None
