"""FedAvg's rounds to 97% on MNIST, against whole-client batches, and the bytes that compression saves."""

from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.tables import markdown
from experiments.racing import Counts, Race
from experiments.study import Study
from pcngd.training.clients.trainer import ClientTrainer

GOAL, MOST_ROUNDS, REPLICAS = 0.97, 1500, (1, 2, 3)
RATES = {10: (0.1, 0.2, 0.05), 600: (0.4, 0.8, 0.2)}  # by batch size; 600 is a whole client
CODECS = [
    {"compress": "quantize:8"},
    {"compress": "quantize:2"},
    {"compress": "randk:0.1"},
    {"compress": "topk:0.1"},
    {"compress": "topk:0.01"},
    {"compress": "topk:0.01", "compress_down": "topk:0.01"},
    {"compress": "quantize:2", "compress_down": "quantize:2"},
]


@torch.no_grad()
def is_accurate(split: str, trainer: ClientTrainer) -> bool:
    inputs, targets = trainer.splits[split].take(range(len(trainer.splits[split])))
    return float((trainer.model(inputs).argmax(1) == targets).double().mean()) >= GOAL


def summary(runs: list[Counts]) -> list[str]:
    rounds = ", ".join(f"{counts['rounds']:.0f}" for counts in runs).replace("inf", f"over {MOST_ROUNDS}")
    return [rounds, *(f"{median(counts[way] for counts in runs) / 1e6:,.1f}" for way in ("bytes_up", "bytes_down"))]


def main() -> None:
    study = Study(__doc__)
    goals = {split: partial(is_accurate, split) for split in ("valid", "test")}
    race = Race(study.options.results / "races" / "mnist", goals)
    job: dict[str, Any] = {"Dataset": "MNIST", "DataFolder": study.options.DataFolder, "Architecture": "MLP:200x200"}
    job |= {"algorithm": "FedAvg", "clients": 100, "participation": 0.1}
    columns = ["rounds, by replica", "MB up", "MB down"]

    def tested(params: Mapping[str, Any]) -> list[str]:
        return summary([race.run(params, replica, "test", MOST_ROUNDS) for replica in REPLICAS])

    lines, tuned = [], {}
    for partition in ("iid", "shards:2"):
        for size, rates in RATES.items():
            params = job | {"partition": partition, "BS": size}
            tuned[partition, size] = params = params | {"LR": race.best_rate(params, rates, "valid", MOST_ROUNDS)}
            lines.append([partition, str(size), f"{params['LR']:g}", *tested(params)])
    print(markdown(["partition", "BS", "LR", *columns], lines), end="\n\n")
    lines = [
        [codec.get("compress", ""), codec.get("compress_down", ""), *tested(tuned["iid", 10] | codec)]
        for codec in [{}, *CODECS]
    ]
    print(markdown(["up", "down", *columns], lines))


if __name__ == "__main__":
    main()
