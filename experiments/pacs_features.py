"""Saves a frozen backbone's features of PACS as Arrays: python -m experiments.pacs_features DataFolder FILE.npz

MLP:N on them is the head of --freeze --head-width N, without 130 MB of backbone in each of thousands of run folders.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import CodeBlocks
from benchmarks.small_cifar import save_arrays
from pcngd.data.domains import read_domains
from pcngd.machine import set_up_machine
from pcngd.networks.pretrained import at_backbone_size, cached_features

BACKBONE = "timm:resnet18.a1_in1k"


def save(folder: str, path: str) -> None:
    settings = CodeBlocks.checked({"Dataset": "PACS", "DataFolder": folder, "Architecture": BACKBONE})
    machine = set_up_machine(settings.machine)
    classes, domains = read_domains(at_backbone_size(settings.data, BACKBONE))
    x = np.concatenate([cached_features(settings.data, BACKBONE, images, machine) for images in domains.values()])
    y = np.concatenate([np.array(classes)[images.labels] for images in domains.values()])
    domain = np.concatenate([[name] * len(images.rows) for name, images in domains.items()])
    # A domain comes from the one split that has it, on whichever side a run lists it.
    arrays: dict[str, Any] = {}
    for split, rows in (("train", domain != "sketch"), ("test", domain == "sketch")):
        arrays |= {f"x_{split}": x[rows], f"y_{split}": y[rows], f"domain_{split}": domain[rows]}
    save_arrays(Path(path), arrays)


if __name__ == "__main__":
    save(*sys.argv[1:])
