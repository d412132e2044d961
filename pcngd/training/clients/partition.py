"""Who holds which training examples. It depends on the data options alone, so all rules and replicas share it."""

from collections.abc import Callable

import numpy as np

from pcngd.algorithms.federated.options import DEFAULT_CLIENTS, ClientOptions
from pcngd.data.prepare import Data
from pcngd.errors import BadInput

# From the labels, the number of clients, the partition's own number and a generator, to each example's client.
Partition = Callable[[np.ndarray, int, float, np.random.Generator], np.ndarray]


def iid(labels: np.ndarray, clients: int, _: float, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(len(labels)) % clients


def shards(labels: np.ndarray, clients: int, each: float, rng: np.random.Generator) -> np.ndarray:
    """The examples, sorted by label, are cut into equal shards (McMahan et al., 2017)."""
    count = clients * int(each)
    if count > len(labels):
        raise BadInput(
            f"{clients:,} clients with {int(each):,} shards each need more than the {len(labels):,} training "
            "examples; use fewer clients or shards."
        )
    sorted_places = np.lexsort((rng.random(len(labels)), labels)).argsort()
    shard_owners = rng.permutation(count) % clients
    return shard_owners[sorted_places * count // len(labels)]


def dirichlet(labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Each class is spread over the clients in shares drawn from Dirichlet(α)."""
    owners = np.empty_like(labels)
    for label in np.unique(labels):
        # α·log of Gamma(α) draws: for a tiny α the draws themselves are all zero.
        logs = alpha * np.log(rng.gamma(alpha + 1, size=clients)) - rng.exponential(size=clients)
        with np.errstate(over="ignore"):
            shares = np.exp((logs - logs.max()) / alpha)
        members = np.flatnonzero(labels == label)
        owners[members] = rng.permutation(_in_shares(len(members), shares))
    return owners


def unequal(labels: np.ndarray, clients: int, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """IID, with one example each and the rest in log-normal shares."""
    logs = sigma * rng.normal(size=clients)
    rest = _in_shares(len(labels) - clients, np.exp(logs - logs.max()))
    return rng.permutation(np.concatenate([np.arange(clients), rest]))


PARTITIONS: dict[str, Partition] = {"iid": iid, "shards": shards, "dirichlet": dirichlet, "unequal": unequal}


def owners_of_examples(data: Data, options: ClientOptions, clients: int, data_seed: int) -> np.ndarray:
    """Each training example's client."""
    train = data.splits["train"]
    if are_in_the_data(data, options):
        assert train.groups is not None
        return train.groups
    kind, _, value = options.partition.partition(":")
    rng = np.random.default_rng([data_seed, clients])
    return PARTITIONS[kind](train.labels, clients, float(value or 0), rng)


def are_in_the_data(data: Data, options: ClientOptions) -> bool:
    """Whether the data say whose each example is, in every split."""
    return data.holders is not None or options.client_column() is not None


def client_names(data: Data, options: ClientOptions) -> list[str]:
    if are_in_the_data(data, options):
        if options.clients not in (None, len(data.group_names)):
            maker = f"--partition {options.partition}" if data.holders is None else "the folder"
            raise BadInput(
                f"{maker} makes {len(data.group_names):,} clients, not {options.clients:,}; leave out --clients."
            )
        return data.group_names
    clients = options.clients or DEFAULT_CLIENTS
    if clients > sum(data.counts):
        raise BadInput(
            f"{clients:,} clients are more than the {sum(data.counts):,} training examples; lower --clients."
        )
    return [str(number) for number in range(clients)]


def _in_shares(count: int, shares: np.ndarray) -> np.ndarray:
    """`count` clients' numbers, each as often as its share says."""
    ends = np.rint(shares.cumsum() / shares.sum() * count).astype(int)
    return np.repeat(np.arange(len(shares)), np.diff(ends, prepend=0))
