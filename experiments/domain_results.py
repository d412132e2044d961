"""Prints the tables of docs/results-domains.md and draws its figures, from the scores in experiments/scores."""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import pcngd
from benchmarks.tables import markdown
from experiments.pages import SCORES, all_runs, mean_and_error, print_tables, replace_scores
from pcngd.report.figures.looks import nth_look
from pcngd.report.statistics import paired

RULES = ["ERM", "IRM", "VREx", "GroupDRO", "CORAL", "DANN", "Mixup"]
WAYS = {"validation": "training domains", "leave_one_out": "leaving out one", "oracle": "test domains (oracle)"}
RULE_OPTIONS = ["irm_weight", "vrex_weight", "dro_rate", "coral_weight", "dann_weight", "mixup_alpha"]
CONTEST_SCORES = r"_best$|^(validation|leave_one_out|oracle)_(mean|score)|^chosen_(step|test_accuracy)"
ACCURACIES = ["train/accuracy", "valid/accuracy", "test/accuracy"]


def collect(results: Path) -> None:
    """From the studies there."""
    for name in ("colored-mnist", "pacs"):
        if (results / name).exists():
            runs = all_runs(results / name)
            chosen = runs[runs.filter(regex="_best$").eq(1).any(axis=1)]
            scores = chosen.filter(regex=CONTEST_SCORES)
            kept = chosen.filter(["train_domains", "algorithm", "LR", *RULE_OPTIONS, "replica"]).join(scores)
            replace_scores(name, kept, "train_domains")
    if (results / "irm-recipe").exists():
        rows = pcngd.load_results(results / "irm-recipe", ACCURACIES).query("state == 'finished'")
        replace_scores("irm-recipe", rows[["data_seed", "SampleIndex", "step", *ACCURACIES]], "data_seed")
    if (results / "domain-settings").exists():
        rows = pcngd.load_results(results / "domain-settings", ACCURACIES).query("step > 0")
        names = ["Dataset", "train_domains", "algorithm", "irm_weight", "irm_warmup", "dann_weight", "dann_ramp"]
        replace_scores("domain-settings", rows[[*names, "SampleIndex", *ACCURACIES]], "Dataset")


def contest(name: str, way: str = "validation") -> pd.DataFrame:
    """The replicas of each rule's chosen setting."""
    runs = pd.read_csv(SCORES / f"{name}.csv", dtype={"train_domains": str})
    runs["train"] = runs["train_domains"].str.replace("^domains? |_painting|#2", "", regex=True)
    return runs[runs[f"{way}_best"] == 1]


def against_erm(runs: pd.DataFrame, score: str) -> list[str]:
    """ERM's score, then each rule's gain on it. Bold: the 95% interval of the paired gain excludes 0."""
    by_replica = runs.pivot_table(score, "replica", "algorithm")
    cells = [mean_and_error(by_replica["ERM"])]
    for rule in RULES[1:]:
        if rule not in by_replica:
            cells.append("")
            continue
        gain = paired(by_replica[rule].to_dict(), by_replica["ERM"].to_dict())
        text = f"{100 * gain.mean:+.1f}".replace("-", "−")
        cells.append(f"**{text}**" if gain.excludes_zero else text)
    return cells


def colored_mnist(figure: Figure) -> str:
    trainings = contest("colored-mnist").groupby("train")
    flips = (0.3, 0.5, 0.7, 0.9)
    lines = []
    panels = figure.subplots(1, len(trainings), sharey=True, squeeze=False)[0]
    columns = [f"chosen_test_accuracy[{flip}]" for flip in flips]
    for axes, (train, runs) in zip(panels, trainings, strict=True):
        # A test domain with a training domain's flip probability is named 0.5#2.
        runs = runs.dropna(axis=1, how="all").rename(columns=lambda column: re.sub(r"#\d+", "", column))
        for rule, means in runs.groupby("algorithm")[columns].mean().reindex(RULES).dropna().iterrows():
            axes.plot(flips, 100 * means, label=rule, markersize=3, **nth_look(RULES.index(rule)))
        axes.set(title=f"trained on {train}", xlabel="test flip probability", xticks=flips)
        lines += [[str(train), str(flips[place]), *against_erm(runs, columns[place])] for place in (1, 3)]
    panels[0].set_ylabel("test accuracy, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return markdown(["train", "test", *RULES], lines)


def ways_to_select() -> str:
    lines = []
    for way, words in WAYS.items():
        if len(runs := contest("colored-mnist", way).query("train == '0.1 + 0.2'")):
            lines.append([words, *against_erm(runs, f"{way}_mean_domain_accuracy")])
    return markdown(["selected on", *RULES], lines)


def pacs() -> str:
    runs = contest("pacs")
    score = "validation_mean_domain_accuracy"
    lines = []
    for count, alike in runs.groupby(runs["train"].str.count(r"\+") + 1):
        lines += [[str(train), *against_erm(split, score)] for train, split in alike.groupby("train")]
        lines.append([f"mean, training on {count}", *against_erm(alike, score)])
    return markdown(["train", *RULES], lines)


def recipe(figure: Figure) -> str:
    rows = pd.read_csv(SCORES / "irm-recipe.csv")
    lines = []
    axes = figure.add_subplot(xlabel="step", ylabel="test accuracy, %")
    for place, ((draw, replica), run) in enumerate(rows.groupby(["data_seed", "SampleIndex"])):
        label = f"data seed {draw}, replica {replica}"
        look = nth_look(place)
        look["marker"] = ""
        axes.plot(run["step"], 100 * run["test/accuracy"], label=label, **look)
        lines.append([label, *(f"{100 * run[key].iloc[-1]:.1f}" for key in ACCURACIES)])
    axes.legend()
    return markdown(["run", "train", "valid", "test"], lines)


def spread() -> str:
    runs = pd.read_csv(SCORES / "domain-settings.csv", dtype={"train_domains": str}).query("Dataset == 'ColoredMNIST'")
    cells = runs.pivot_table("test/accuracy", "train_domains", "algorithm", aggfunc=mean_and_error)
    cells = cells.reindex(["0.2", "0.2,0.2", "0.15,0.25", "0.05,0.35"])
    return markdown(["train", *cells.columns], ([str(train), *row] for train, row in cells.iterrows()))


def harsh_settings() -> str:
    runs = pd.read_csv(SCORES / "domain-settings.csv").query("Dataset != 'ColoredMNIST'")
    lines = []
    for rule, options in (("ERM", []), ("IRM", ["irm_weight", "irm_warmup"]), ("DANN", ["dann_weight", "dann_ramp"])):
        means = runs[runs["algorithm"] == rule].groupby(["algorithm", *options], as_index=False)[ACCURACIES].mean()
        for _, row in means.iterrows():
            setting = ", ".join(f"{row[option]:g}" for option in options)
            lines.append([rule, setting, *(f"{100 * row[key]:.1f}" for key in ACCURACIES[1:])])
    return markdown(["rule", "weight, delay", "valid", "test"], lines)


if __name__ == "__main__":
    figures = [(recipe, "domains-irm-recipe", (5, 2.8)), (colored_mnist, "domains-colored-mnist", (6.75, 2.6))]
    print_tables(__doc__, collect, figures, [ways_to_select, pacs, spread, harsh_settings])
