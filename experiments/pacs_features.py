"""Saves a frozen backbone's features of PACS as Arrays: python -m experiments.pacs_features DataFolder FILE.npz

MLP:N on them is the head of --freeze --head-width N, without 130 MB of backbone in each of thousands of run folders.
"""

import io
import sys
from pathlib import Path

import numpy as np

import CodeBlocks
from pcngd.data.domains import read_domains
from pcngd.machine import set_up_machine
from pcngd.networks.pretrained import at_backbone_size, cached_features
from pcngd.store.files import write_atomically

BACKBONE = "timm:resnet18.a1_in1k"


def save(folder: str, path: str) -> None:
    settings = CodeBlocks.checked({"Dataset": "PACS", "DataFolder": folder, "Architecture": BACKBONE})
    machine = set_up_machine(settings.machine)
    classes, domains = read_domains(at_backbone_size(settings.data, BACKBONE))
    x = np.concatenate([cached_features(settings.data, BACKBONE, own, machine) for own in domains.values()])
    y = np.concatenate([np.array(classes)[own.labels] for own in domains.values()])
    domain = np.concatenate([[name] * len(own.rows) for name, own in domains.items()])
    # A domain comes from the one split that has it, on whichever side a run lists it.
    train, test = domain != "sketch", domain == "sketch"
    np.savez(content := io.BytesIO(), x_train=x[train], y_train=y[train], domain_train=domain[train],
             x_test=x[test], y_test=y[test], domain_test=domain[test])  # fmt: skip
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(path), content.getvalue())


if __name__ == "__main__":
    save(*sys.argv[1:])
