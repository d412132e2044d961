"""Counts the device operations of one direction on torch's `meta` device. On a GPU, each is a kernel launch.

python -m benchmarks.operations
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.contenders import Row
from benchmarks.tables import markdown
from pcngd.machine import Machine

RULES = ("SGD", "PCNSGD+O", "PCNSGD")


class Operations(TorchDispatchMode):
    """Views and empty tensors launch nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.count = self.largest_in_fp64 = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self.count += not (func.is_view or "empty" in func.name() or "view" in func.name())
        if isinstance(output, Tensor) and output.dtype == torch.float64:
            self.largest_in_fp64 = max(self.largest_in_fp64, output.numel())
        return output


def operations_in_a_step(network: str, rule: str) -> Operations:
    """With 10 classes at 10:1, in a batch of 128."""
    trainer = Row(network, 10, "proportional", 128).trainer({"algorithm": rule}, Machine(torch.device("meta")))
    trainer.direction(batch := trainer.draw_batch())
    with Operations() as operations:
        trainer.direction(batch)
    return operations


if __name__ == "__main__":
    counts = {
        name: [operations_in_a_step(name, rule).count for rule in RULES] for name in ("CNN", "ResNet18", "ResNet32")
    }
    rows = ([name, *map(str, own), f"{own[-1] / own[0]:.1f}"] for name, own in counts.items())
    print(markdown(["network", *RULES, "PCNSGD ÷ SGD"], rows))
