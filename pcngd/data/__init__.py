"""Data sets by name. A reader is imported when it is used, so that refusals stay quick."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pcngd.data.source import Source
    from pcngd.runs.settings import Settings

# Balanced sets, whose name says what they hold.
BUILT_IN = {
    "Digits": "pcngd.data.digits:read",
    "CIFAR10": "pcngd.data.cifar:read_cifar10",
    "CIFAR100": "pcngd.data.cifar:read_cifar100",
    "MNIST": "pcngd.data.mnist:read_mnist",
    "FashionMNIST": "pcngd.data.mnist:read_fashion_mnist",
}
WITH_DOMAINS = {
    "ColoredMNIST": "pcngd.data.colored_mnist:read",
    "PACS": "pcngd.data.images.by_domain:read_pacs",
    "DomainFolder": "pcngd.data.images.by_domain:read",
}
READERS = {
    **BUILT_IN,
    "Arrays": "pcngd.data.arrays:read",
    "ImageFolder": "pcngd.data.images:read",
    "Table": "pcngd.data.table:read",
    **WITH_DOMAINS,
}
IMAGE_FILES = ("ImageFolder", "PACS", "DomainFolder")  # decoded at any --image-size


def white_of(dataset: str) -> int:
    """The value of a pixel at full brightness."""
    return 16 if dataset == "Digits" else 255


def read_source(settings: Settings) -> Source:
    source: Source = resolve_name(READERS[settings.Dataset])(settings)
    return source
