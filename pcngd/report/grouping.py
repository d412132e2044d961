"""Sorts runs into problems, methods and settings. Only runs that are alike in all else are replicas."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pcngd.config.options import spelling
from pcngd.errors import BadInput, choose
from pcngd.report import labels
from pcngd.report.runs import MISMATCHED, TRIAL, StoredRun, has_validation
from pcngd.store.files import DIVERGED


def mark_as_tuned(runs: list[StoredRun], options: Iterable[str]) -> None:
    """Adds these options to the tuned ones of each algorithm that was run with them."""
    configs = [run.config for run in runs if run.config]
    known = {name.replace("_", "-"): name for config in configs for name in config}
    for option in options:
        name = known[choose(option.strip().removeprefix("--").replace("_", "-"), known, "option")]
        if any(name in config["named"]["data"] + config["named"]["network"] for config in configs):
            raise BadInput(
                f"{spelling(name)} changes the data or the network, so its runs are different problems and cannot "
                "be chosen among; leave it out of --tuned."
            )
        algorithms = {config["algorithm"] for config in configs if name in config["named"]["rule"]}
        for config in configs:
            if config["algorithm"] in algorithms and name in config:
                config["tuned"] = [*config["tuned"], name]


def by_problem(runs: list[StoredRun]) -> dict[object, list[StoredRun]]:
    """Runs on the same data with the same network. Trials that stand in for runs go with those."""
    problems: dict[object, list[StoredRun]] = {}
    keys_by_name: dict[str, object] = {}
    for run in sorted(runs, key=lambda run: run.state == TRIAL):
        key: object = labels.problem_key(run.config)
        if run.stands_in:
            key = keys_by_name.get(labels.problem_name(run.config | {"valid_from": "none"}), key)
        elif not has_validation(run.config):
            keys_by_name.setdefault(labels.problem_name(run.config), key)
        problems.setdefault(key, []).append(run)
    return problems


def frame_of(runs: list[StoredRun], can_choose: bool) -> pd.DataFrame:
    """A row for each run of one problem, with its `method`, that method's `label` and the number of its `setting`.

    A method's `family` is its name without the number of its variant.
    """
    frame = pd.DataFrame([_row(run) for run in sorted(runs, key=_follows_another_rate)])
    frame["family"] = _names(frame)
    if not can_choose:
        frame["options"] += _settings_as_options(frame)
        frame["family"] = _names(frame)
    frame["options"] += _variants_as_options(frame)
    frame["method"] = _names(frame)
    frame["label"] = _names(frame, without=labels.shared_options(frame["options"].tolist()))

    order = [_order(row.run, row.options) for row in frame.itertuples()]
    frame = frame.loc[sorted(frame.index, key=order.__getitem__)]
    places = [str(_place_of_setting(run, can_choose)) for run in frame["run"]]
    frame["setting"] = frame.groupby(["method", frame["tuned"].map(repr), pd.Index(places)], sort=False).ngroup()
    _leave_out_mismatches(frame)
    frame["state"] = [run.state for run in frame["run"]]
    frame["counts"] = [run.counts for run in frame["run"]]
    return frame


def _row(run: StoredRun) -> dict[str, object]:
    return {
        "run": run,
        "algorithm": run.config["algorithm"],
        "options": labels.method_options(run.config),
        "tuned": labels.tuned_values(run.config),
        "LR": run.config["LR"],
        "seed": run.config["seed"],
    }


def _names(frame: pd.DataFrame, without: tuple[str, ...] = ()) -> list[str]:
    methods = zip(frame["algorithm"], frame["options"], strict=True)
    return [labels.method_name(algorithm, options, without) for algorithm, options in methods]


def _follows_another_rate(run: StoredRun) -> bool:
    """A trial, or a run that a search made only for the scores after logit adjustment."""
    return run.state == TRIAL or list(run.chosen_for) == ["shifted"]


def _settings_as_options(frame: pd.DataFrame) -> pd.Series:
    """Where nothing can be chosen, each setting is a method. A search's other runs stay with its winner."""
    options = {}
    for _, method in frame.groupby("family"):
        follows = method["run"].map(_follows_another_rate)
        names = labels.varying(method["tuned"][~follows])
        winners: dict[str, tuple[str, ...]] = {}
        for index, tuned in method["tuned"].items():
            values = {name: tuned[name] for name in names if name in tuned}
            words = tuple(labels.in_words(values))
            winner = winners.setdefault(repr(values | {"LR": None}), words)
            options[index] = winner if follows[index] else words
    return pd.Series(options)


def _variants_as_options(frame: pd.DataFrame) -> pd.Series:
    """Runs of one name whose definitions or first stages differ are different methods: variant 1, variant 2."""
    compared = frame.loc[[not run.stands_in for run in frame["run"]]]
    digests = compared["run"].map(lambda run: repr(sorted(run.config["likeness"].items())))
    numbers = pd.Series(pd.factorize(digests)[0], compared.index)
    variants = numbers.groupby([compared["family"], compared["tuned"].map(_shaping_values)]).rank("dense")
    variants = variants.reindex(frame.index, fill_value=1)
    has_variants = variants.groupby(frame["family"]).transform("max") > 1
    return pd.Series([(f"variant {number:g}",) * shown for number, shown in zip(variants, has_variants, strict=True)])


def _shaping_values(tuned: dict[str, float]) -> str:
    """The tuned values that rightly change a digest: those that shape the network, and names of definitions."""
    return repr([value for name, value in tuned.items() if name in ("GF", "DP") or isinstance(value, str)])


def _order(run: StoredRun, options: tuple[str, ...]) -> tuple[object, ...]:
    config = run.config
    work = config["local_epochs"] or 1, config["local_steps"] or 1
    method = labels.rule_order(config), config["algorithm"], work, len(options), options
    return method, tuple(labels.tuned_values(config).items()), run.state == TRIAL


def _place_of_setting(run: StoredRun, can_choose: bool) -> Path | None:
    """One setting lies in several folders where trials stand in for it, or each replica names its own first stage."""
    if not can_choose or labels.first_stage(run.config) != run.config.get("init_from"):
        return None
    return run.folder.parent


def _leave_out_mismatches(frame: pd.DataFrame) -> None:
    """A setting keeps the replicas of its commonest budget (the longest, in a tie), and one for each seed."""
    finished = frame.loc[[run.counts for run in frame["run"]]]
    budgets = finished["run"].map(lambda run: run.budget)
    usual_budgets = budgets.groupby(finished["setting"]).agg(lambda steps: steps.mode().max())
    kept: dict[tuple[int, int], StoredRun] = {}
    for run, setting, seed in zip(finished["run"], finished["setting"], finished["seed"], strict=True):
        usual = usual_budgets[setting]
        if run.budget < usual and run.diverged_at is not None:
            run.leave_out(DIVERGED, f"it diverged at step {run.diverged_at}")
        elif run.budget != usual:
            run.leave_out(MISMATCHED, f"it ran for {run.budget:,} steps, and the averaged replicas for {usual:,}")
        elif kept.setdefault((setting, seed), run) is not run:
            twin = kept[setting, seed].folder.name
            run.leave_out(MISMATCHED, f"it has the seed of {twin}, so it is no independent replica")
