"""Why a normalised rule neglects the hardest class of the photos: each class's measures early in training."""

from pathlib import Path

import pandas as pd

import pcngd
from benchmarks.tables import markdown
from experiments.pages import SCORES, store

STEP = 100
HARDEST = "horse"
RULES = ["SGD+O", "PCNSGD+O", "Floored+O"]
COLUMNS = {  # each measure's title and format
    "train/loss": ("training loss", ".2g"),
    "grad/norm": ("norm of the gradient", ".2g"),
    "cosine": (f"cosine with the {HARDEST}s' gradient", ".2f"),
    "test/recall": ("test recall", ".0%"),
}


def collect(results: Path) -> None:
    if not (results / "own-data-photos").exists():
        return
    rows = pcngd.load_results(results / "own-data-photos")
    rows = rows[rows["best"] & (rows["step"] == STEP) & rows["algorithm"].isin(RULES)]
    hardest = rows["classes"].iloc[0].index(HARDEST)
    rows = rows.assign(cosine=rows["grad/cosine"].str[hardest])
    by_class = ["classes", "class_counts", *COLUMNS]
    store("own-data-photos-classes", rows[["algorithm", "SampleIndex", *by_class]].explode(by_class))


def table() -> str:
    rows = pd.read_csv(SCORES / "own-data-photos-classes.csv")
    lines = []
    for rule in RULES:
        classes = rows[rows["algorithm"] == rule].groupby(["classes", "class_counts"], sort=False)
        for (name, count), means in classes[list(COLUMNS)].mean().iterrows():
            cells = [f"{means[key]:{form}}".replace("-0.", "−0.") for key, (_, form) in COLUMNS.items()]
            lines.append([rule, name, str(count), *cells])
    return markdown(["rule", "class", "examples", *(title for title, _ in COLUMNS.values())], lines)
