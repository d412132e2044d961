"""Data sets: reading, splitting, cutting and drawing batches. A reader is imported when it is used."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reader:
    """A data set that comes with pcngd."""

    function: str  # from `DataOptions` to a `Source`
    is_published: bool = False  # its name says what it holds, and its classes are balanced
    has_domains: bool | None = False  # None: some do
    has_image_files: bool = False  # decoded at any --image-size
    architecture: str = "CNN"  # unless another is given


READERS = {
    "Digits": Reader("pcngd.data.digits:read", is_published=True),
    "CIFAR10": Reader("pcngd.data.cifar:read_cifar10", is_published=True),
    "CIFAR100": Reader("pcngd.data.cifar:read_cifar100", is_published=True),
    "MNIST": Reader("pcngd.data.mnist:read_mnist", is_published=True),
    "FashionMNIST": Reader("pcngd.data.mnist:read_fashion_mnist", is_published=True),
    "Arrays": Reader("pcngd.data.arrays:read", has_domains=None),
    "ImageFolder": Reader("pcngd.data.images:read", has_image_files=True),
    "ImageList": Reader("pcngd.data.images.lists:read", has_image_files=True),
    "Table": Reader("pcngd.data.table:read", architecture="MultiPerceptron"),
    "ClientFolder": Reader("pcngd.data.clients:read", has_image_files=True, architecture="MultiPerceptron"),
    "ColoredMNIST": Reader("pcngd.data.colored_mnist:read", has_domains=True),
    "PACS": Reader("pcngd.data.images.by_domain:read_pacs", has_domains=True, has_image_files=True),
    "DomainFolder": Reader("pcngd.data.images.by_domain:read", has_domains=True, has_image_files=True),
}
# For a function from DataFolder to torch Datasets.
USERS_READER = Reader("pcngd.data.torch_datasets:read", has_image_files=True)
BUILT_IN = [name for name, reader in READERS.items() if reader.is_published]
WITH_DOMAINS = [name for name, reader in READERS.items() if reader.has_domains]
WHERE_DOMAINS_ARE = f"use {', '.join(WITH_DOMAINS)}, or Arrays with domain_train and domain_test"


def white_of(dataset: str, bytes_in_a_pixel: int = 1) -> int:
    """The value of a pixel at full brightness."""
    return 16 if dataset == "Digits" else int(256**bytes_in_a_pixel - 1)
