"""Which trainer a run gets: its groups are classes, clients or domains."""

from typing import Any

from torch import nn

from pcngd.clients.trainer import ClientTrainer
from pcngd.data.prepare import Data
from pcngd.domains.trainer import domain_trainer
from pcngd.rules.clients import CLIENT_RULES
from pcngd.runs.machine import Machine
from pcngd.runs.settings import Settings
from pcngd.training.by_class import ClassTrainer
from pcngd.training.trainer import Trainer


def trainer_for(model: nn.Module, data: Data, settings: Settings, machine: Machine) -> Trainer[Any]:
    if settings.algorithm in CLIENT_RULES:
        return ClientTrainer(model, data, settings, machine)
    return domain_trainer(model, data, settings, machine) or ClassTrainer(model, data, settings, machine)
