"""LR=auto against rates given by hand, on small versions of the studies: what it finds, and for how many steps.

python -m benchmarks.search DataFolder [--results Results/search] [--only STUDY ...]

The images are CIFAR's, shrunk to 8×8, or the digits. Every search starts from the default rate.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from benchmarks import small_cifar
from benchmarks.measuring import ROOT
from benchmarks.tables import markdown
from pcngd.cli.tuning import measurements_until
from pcngd.store import files
from pcngd.store.measures import SELECTED_BY
from pcngd.store.plan import Plan

GRID = " ".join(f"{0.001 * 2**power:g}" for power in range(11))
HELD_OUT = 3000  # of the test images; half of them validate
MEASURING = "--measurements 4 --even-measurements 8 --train-sample 500 --gradient-sample 0 --wandb off"


class Study(NamedTuple):
    data: str
    network: str
    rules: str
    BS: int
    options: str
    rates: str  # what the search is held against


SIXTY_TO_ONE = "--classes 2+3+4+5+6+7,0+1+8+9 --imbalance 60 --steps 400"
WHOLE_SET = "--classes 1,9 --imbalance 7 --majority 350 --steps 40"
CLIENTS = "--imbalance 30 --clients 10 --partition dirichlet:0.3 --participation 0.5 --local-steps 15 --rounds 16"
TEMPERED = f"--define {ROOT}/experiments/variants.py --imbalance 100 --momentum 0.9 --schedule cosine --steps 240"
STUDIES = {
    "horse-deer": Study(
        "CIFAR10", "MultiPerceptron", "SGD SGD+O PCNSGD PCNSGD+O", 64, "--classes 7,4 --imbalance 7 --steps 400", GRID
    ),
    # With the rates that a search on one replica, in steps of 3, had missed in the full studies.
    "animals-vehicles, SGD": Study("CIFAR10", "CNN", "SGD", 64, SIXTY_TO_ONE, "0.1"),
    "animals-vehicles, PCNSGD": Study("CIFAR10", "CNN", "PCNSGD", 64, SIXTY_TO_ONE, "0.3 1 3"),
    "superclasses": Study("superclasses", "CNN", "SGD", 60, "--imbalance 21.93 --steps 400", "0.03"),
    "automobile-truck": Study("CIFAR10", "CNN", "BISECTION", 512, WHOLE_SET, "0.01 0.03"),
    "skewed clients": Study("Digits", "MLP:64x64", "FedAvg", 10, CLIENTS, "0.1"),
    "variants": Study("CIFAR10", "CNN", "Tempered", 60, TEMPERED, "0.003"),
}


def sweep(study: Study, folder: Path, rates: str) -> None:
    variables = {"FolderName": str(folder), "DataFolder": f"{folder.parent / study.data}.npz", "Seed": "2023"}
    variables |= {"Dataset": "Digits" if study.data == "Digits" else "Arrays", "Architecture": study.network}
    variables |= {"Algorithm": study.rules, "BS": str(study.BS), "LR": rates, "PYTHON": sys.executable}
    command = [str(ROOT / "PythonRunManager.sh"), "1", "3", *MEASURING.split(), *study.options.split()]
    if subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=False).returncode > 1:
        sys.exit("the sweep did not run; its message is above.")


def scores(folder: Path, key: str, rate: str) -> list[float]:
    """Each replica's best validation macro recall. That of one which diverged is 0."""
    replicas = (folder / key.replace("_LRauto_", f"_LR{rate}_")).glob("Sample*")
    curves = [measurements_until(replica, 1) for replica in replicas]
    return [max(row[SELECTED_BY] for row in rows) if rows else 0 for rows in curves]


def steps_in(folder: Path, key: str) -> int:
    return sum(files.read_status(run)["step"] for run in folder.glob(key.replace("_LRauto_", "_LR*_") + "/Sample*"))


def compared(name: str, results: Path) -> list[list[str]]:
    study = STUDIES[name]
    searched = results / f"{name}, searched"
    by_hand = results / f"{name}, by hand"
    sweep(study, searched, "auto")
    sweep(study, by_hand, study.rates)
    rows = []
    for key, search in Plan(searched).searches.items():
        winner = f"{search['winner']:g}"
        found = scores(searched, key, winner)
        given = {rate: fmean(scores(by_hand, key, rate)) for rate in study.rates.split()}
        best = max(given, key=given.__getitem__)
        share = f"{steps_in(searched, key) / steps_in(by_hand, key):.2f}" if study.rates == GRID else ""
        rule = Path(key).name.partition("_")[0]
        score = f"{100 * fmean(found):.1f} ± {100 * stdev(found) / len(found) ** 0.5:.1f}"
        rows.append([name.partition(",")[0], rule, winner, score, best, f"{100 * given[best]:.1f}", share])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder", type=Path, help="where CIFAR-10 and CIFAR-100 are, or get downloaded to")
    parser.add_argument("--results", type=Path, default=Path("Results/search"))
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES), metavar="STUDY")
    given = parser.parse_args()
    for data in ("CIFAR10", "superclasses"):
        small_cifar.save(given.DataFolder, data, 8, given.results / f"{data}.npz", HELD_OUT)
    rows = [row for name in given.only for row in compared(name, given.results)]
    header = ["study", "rule", "searched rate", "validation", "best given rate", "validation", "steps ÷ the grid's"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
