"""Six rules on Colored MNIST and on PACS, one domain against one and two against two, with each split's shifts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import CodeBlocks
from experiments.study import Arm, Study
from pcngd.data.domains import read_domains
from pcngd.data.images.by_domain import PACS_DOMAINS
from pcngd.machine import set_up_machine
from pcngd.networks.pretrained import at_backbone_size, cached_features
from pcngd.shift import command, output
from pcngd.store.measures import Row

Params = dict[str, Any]
Side = tuple[str, ...]

BACKBONE = "timm:resnet18.a1_in1k"
REPLICAS = (1, 2, 3)
FLIPS = ("0.3", "0.5", "0.7", "0.9")  # every Colored MNIST network is tested on all of these
COLOURED = [("0.1",), ("0.3",), ("0.1", "0.2"), ("0.3", "0.3"), ("0.1", "0.5")]
SPREADS = [("0.2",), ("0.2", "0.2"), ("0.15", "0.25"), ("0.05", "0.35")]  # pooled, all are 0.2
RATES, MORE_RATES = (1e-3, 3e-3), (3e-4, 1e-3, 3e-3, 1e-2)
# Four trials for every rule: two rates and two values of its own setting, or else four rates.
TRIALS: dict[str, list[Params]] = {
    "ERM": [{"LR": rate} for rate in MORE_RATES],
    "IRM": [{"LR": rate, "irm_weight": weight, "irm_warmup": 150} for rate in RATES for weight in (10, 1000)],
    "GroupDRO": [{"LR": rate, "dro_rate": eta} for rate in RATES for eta in (0.01, 0.1)],
    "Mixup": [{"LR": rate, "mixup_alpha": alpha} for rate in RATES for alpha in (0.2, 2)],
    "DANN": [{"LR": rate, "dann_weight": weight, "dann_ramp": 150} for rate in RATES for weight in (0.1, 1)],
    "PCNSGD+O": [{"LR": rate, "group_by": "class+domain"} for rate in MORE_RATES],
}
# For the spread: a strong penalty, on batches large enough to estimate it. Fixed beforehand, and not selected.
STRONG: dict[str, Params] = {"ERM": {}, "IRM": {"irm_weight": 10_000, "irm_warmup": 150}}
# For the fall to chance: from mild settings to harsh ones.
HARSH: list[Params] = [
    {"algorithm": "ERM"},
    *({"algorithm": "IRM", "irm_weight": w, "irm_warmup": steps} for w in (10, 1000) for steps in (150, 0)),
    {"algorithm": "IRM", "irm_weight": 1000, "irm_warmup": 150, "irm_switch": "reset"},
    *({"algorithm": "DANN", "dann_weight": w, "dann_ramp": steps} for w in (1, 10, 100) for steps in (150, 0)),
]


@dataclass(frozen=True)
class Training:
    """One set of training domains. Its networks are tested on all of `tested`, and so serve several splits."""

    folder: str
    data: Params
    network: Params
    train: Side
    tested: Side

    def test_sides(self) -> list[Side]:
        """As many domains as are trained on."""
        size = len(self.train)
        return [self.tested[start : start + size] for start in range(0, len(self.tested), size)]


class DomainStudy(Study):
    """Each method runs what it needs and is missing, and reads the rest from the run folders."""

    def __init__(self) -> None:
        super().__init__(__doc__, short_runs=True)
        self.root: Path = self.options.results / self.options.size
        self.longer = 1 if self.small else 10

    def coloured(self) -> list[Training]:
        return [self._coloured("colored-mnist", train, FLIPS, batch=256) for train in COLOURED]

    def spreads(self) -> list[Training]:
        return [self._coloured("colored-mnist-spread", train, ("0.9",), batch=2000) for train in SPREADS]

    def pacs(self, size: int, folder: str = "pacs") -> list[Training]:
        data = {"Dataset": "Arrays", "DataFolder": self._pacs_features()}
        network = {"Architecture": "MLP:64" if self.small else "MLP:512", "BS": 56, "steps": 300 * self.longer}
        return [
            Training(folder, data, network, train, tuple(name for name in PACS_DOMAINS if name not in train))
            for train in combinations(PACS_DOMAINS, size)
        ]

    def last(self, training: Training, rule: Params, replica: int) -> Row:
        """The run's last measurement."""
        params = training.data | training.network | {"optimizer": "adam", "measurements": 0, "gradient_sample": 0}
        params |= {"train_domains": ",".join(training.train), "test_domains": ",".join(training.tested)}
        rows = self.measurements(self.params(Arm(training.folder, params | rule), SampleIndex=replica))
        if not rows:
            raise SystemExit(f"{rule} diverged on {training.train}; take it out of the study.")
        return rows[-1]

    def trials(self, training: Training, rule: str) -> Iterator[tuple[Params, Row]]:
        for trial in TRIALS[rule]:
            yield trial, self.last(training, {"algorithm": rule, **trial}, REPLICAS[0])

    def chosen(self, training: Training, rule: str) -> Params:
        """By the mean accuracy on what is held out from the training domains."""
        return max(self.trials(training, rule), key=lambda tried: fmean(tried[1]["valid/domain_accuracy"]))[0]

    def tuned(self, training: Training, rule: str) -> list[Row]:
        params = {"algorithm": rule, **self.chosen(training, rule)}
        return [self.last(training, params, replica) for replica in REPLICAS]

    def strong(self, training: Training, rule: str) -> list[Row]:
        params = {"algorithm": rule, "LR": 3e-3, "weight_decay": 2e-3, **STRONG[rule]}
        return [self.last(training, params, replica) for replica in REPLICAS]

    def harsh(self, rule: Params) -> list[Row]:
        """One replica on each split of two against two."""
        return [self.last(training, {"LR": 3e-3, **rule}, REPLICAS[0]) for training in self.pacs(2, "pacs-settings")]

    def shift(self, training: Training, one: Side, other: Side) -> dict[str, Any]:
        """Saved beside the runs, where the report finds it too."""
        folder = self.root / training.folder

        def saved() -> dict[str, Any] | None:
            for path in (folder / output.FOLDER).glob("*.json"):
                content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
                sides = [tuple(name.partition("#")[0] for name in content[key]) for key in output.LISTS]
                if sides == [one, other]:
                    return content
            return None

        if saved() is None:
            words = [training.data["Dataset"], training.data["DataFolder"], "--save", folder, "--no-pairs"]
            words += ["--train-domains", ",".join(one), "--test-domains", ",".join(other)]
            words += ["--max-examples", 3000] if self.small else []
            if training.data["Dataset"] == "ColoredMNIST":
                words += ["--subsample", "--domain-size", training.data["domain_size"]]
            command.command(list(map(str, words)))
        content = saved()
        assert content is not None
        return content

    def _coloured(self, folder: str, train: Side, tested: Side, batch: int) -> Training:
        data = {"Dataset": "ColoredMNIST", "DataFolder": self.options.DataFolder, "subsample": True}
        data["domain_size"] = 40_000 // len(train)  # one domain or two, equally many examples
        network = {"Architecture": "MLP:64x64" if self.small else "MLP:390x390", "BS": batch}
        return Training(folder, data, network | {"steps": 400 * self.longer}, train, tested)

    def _pacs_features(self) -> Path:
        """As Arrays: MLP:N on them is the head of --freeze --head-width N, without a backbone in every run's folder."""
        path = self.root / "pacs-features.npz"
        if not path.exists():
            params = {"Dataset": "PACS", "DataFolder": self.options.DataFolder, "Architecture": BACKBONE}
            settings, network = CodeBlocks.checked(params), params["Architecture"]
            classes, domains = read_domains(at_backbone_size(settings.data, network))
            arrays = {
                "x": np.concatenate(
                    [
                        cached_features(settings.data, network, examples, set_up_machine(settings.machine))
                        for examples in domains.values()
                    ]
                ),
                "y": np.concatenate([np.array(classes)[examples.labels] for examples in domains.values()]),
                "domain": np.concatenate([[name] * len(examples.rows) for name, examples in domains.items()]),
            }
            # Each domain is whole in both splits, and a run takes it from the one of its side.
            both: Params = {f"{key}_{split}": array for key, array in arrays.items() for split in ("train", "test")}
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(partial := path.with_suffix(".partial.npz"), **both)
            partial.replace(path)
        return path

    def everything_on(self, training: Training) -> None:
        for rule in TRIALS:
            self.tuned(training, rule)
        for side in training.test_sides():
            self.shift(training, training.train, side)

    def spread_of(self, training: Training) -> None:
        for rule in STRONG:
            self.strong(training, rule)
        self.shift(training, training.train, training.tested)
        if len(training.train) == 2:
            self.shift(training, training.train[:1], training.train[1:])


if __name__ == "__main__":
    study = DomainStudy()
    study.map(study.everything_on, [*study.coloured(), *study.pacs(1), *study.pacs(2)])
    study.map(study.spread_of, study.spreads())
    study.map(study.harsh, HARSH)
