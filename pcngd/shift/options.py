"""Which data a shift is measured on, and by which features."""

from dataclasses import dataclass

from pcngd.config.machine import MachineOptions
from pcngd.config.options import DATA
from pcngd.data.options import DataOptions

# A run's own data options, so that the shift is that of the run's data.
DATA_OPTIONS = {
    name: option for name, option in DataOptions.declared().items() if option.named_in == DATA and name != "valid_from"
}


@dataclass(frozen=True)
class ShiftOptions:
    data: DataOptions
    features: str | None  # timm:NAME
    machine: MachineOptions
