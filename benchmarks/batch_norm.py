"""How near `batch_norm="approximate"` stays to the exact direction, along a run that follows it.

python -m benchmarks.batch_norm DataFolder
"""

import argparse
import warnings
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import pcngd
from benchmarks.runs import trainer_for
from benchmarks.tables import markdown

RUN = {"Dataset": "CIFAR10", "Architecture": "CifarResNet32", "imbalance": 100, "BS": 120, "LR": 0.03, "seed": 0}
COMPARED = (0, 10, 30, 100, 200, 300)


def direction(model: torch.nn.Module, batch: Any, batch_norm: str) -> Tensor:
    model = deepcopy(model)
    model.zero_grad()
    pcngd.backward(model, *batch.fetch(range(sum(batch.sizes))), batch_norm=batch_norm)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def along_a_run(rule: str, data_folder: str) -> list[str]:
    trainer = trainer_for(RUN | {"DataFolder": data_folder, "algorithm": rule, "batch_norm": "approximate"})
    cells = []
    for step in range(max(COMPARED) + 1):
        batch = trainer.draw_batch()
        if step in COMPARED:
            near, exact = (direction(trainer.model, batch, way) for way in ("approximate", "exact"))
            cells.append(f"{F.cosine_similarity(near, exact, 0):.3f} ({near.norm() / exact.norm():.2f})")
        trainer.update(trainer.direction(batch))
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder", help="where CIFAR-10 is, or gets downloaded to")
    folder = parser.parse_args().DataFolder
    warnings.simplefilter("ignore")
    rows = ([rule, *along_a_run(rule, folder)] for rule in ("PCNSGD", "PCNSGD+O"))
    print(markdown(["cosine (ratio of lengths) at step", *map(str, COMPARED)], rows))
