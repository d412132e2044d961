"""The options that say where and how precisely a run computes."""

from pcngd.config import checks
from pcngd.config.options import NETWORK, Options, option


class MachineOptions(Options):
    device: str = option(
        "auto",
        "where to train: cpu, cuda, cuda:N, or auto, which takes a GPU if there is one",
        checks.device,
        named_in=None,
    )
    precision: str = option(
        "fp32",
        "the arithmetic: fp32, fp64, or bf16 with fp32 weights",
        checks.one_of(["fp32", "fp64", "bf16"]),
        named_in=NETWORK,
    )
    process_timeout: float = option(
        600.0,
        "under torchrun, the number of seconds after which a silent process counts as dead",
        checks.number(lambda value: 1 <= value <= 1e8, "from 1 to 1e8"),
        named_in=None,
    )
