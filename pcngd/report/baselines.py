"""What a user of tables would try first: scikit-learn's class-weighted models, on the inputs that the networks had."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np

from pcngd.data.options import DataOptions
from pcngd.data.prepare import Data, prepare
from pcngd.errors import BadInput, notice, say
from pcngd.report.metrics import Config
from pcngd.report.page_tables import Row
from pcngd.report.problems import Problem
from pcngd.report.results import CHOSEN
from pcngd.report.statistics import estimate
from pcngd.report.wording import percent, score
from pcngd.scores import BUILT_IN_SCORES, TITLES, Outcomes
from pcngd.store.migrations import FIRST_VERSION

# Each begins with scikit-learn's default, which wins a tie and serves where there are no validation data.
PENALTIES = (1, 0.1, 10, 0.01, 100, 0.001)
LEAVES = (31, 8, 3)
TREES = (100, 50, 20, 10, 200)
MOST_NUMBERS = 2**27  # of training inputs; under boosting, times the classes that get trees of their own
MOST_BOOSTED_INPUTS = 1000  # free text has thousands, on which trees take minutes
SCORES = {"valid_macro_recall": "validation", "macro_recall": "macro recall", "worst_recall": "worst-class recall"}
SCORES |= TITLES

Candidate = tuple[str, np.ndarray]  # a setting, and its probabilities for the validation and then the test examples


@dataclass
class Baselines:
    rows: Sequence[Row] = ()
    obstacle: str = ""  # why there are none


def baselines(problems: Iterable[Problem]) -> dict[str, Baselines]:
    """By slug, for the problems on a table. The problem's first method heads the rows."""
    by_data: dict[str, Baselines] = {}
    found = {}
    for problem in (problem for problem in problems if problem.config["Dataset"] == "Table" and problem.methods):
        key = problem.config["data_fingerprint"]
        leader = problem.ranking[0]
        if key not in by_data:
            try:
                by_data[key] = Baselines(_fitted(_same_data(problem.config), problem.name))
            except BadInput as error:
                by_data[key] = Baselines(obstacle=str(error))
                notice(f"{problem.name} has no baselines: {error}")
        row: Row = {"method": leader.label, "setting": leader.best.label}
        row |= {name: score(leader.best, CHOSEN + result) for result, name in SCORES.items()}
        found[problem.slug] = Baselines([row, *by_data[key].rows], by_data[key].obstacle)
    return found


def _same_data(config: Config) -> Data:
    """Read by the built-in reader of tables, with options that are checked as a user's are."""
    path = str(config["data_path"])
    stored = config | {"classes": config.get("class_selection")}
    if not os.path.exists(path):
        raise BadInput(f"the table is no longer at {path}; put it back there.")
    values = {name: option.checked(name, stored.get(name)) for name, option in DataOptions.declared().items()}
    options = DataOptions(**values | {"Dataset": "Table", "DataFolder": path})
    kind, _, column = str(config["partition"]).partition(":")
    options.client_column = column if kind == "column" else None
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # the runs have said it all
            data = prepare(options)
    except BadInput:
        data = None
    if data is not None and data.fingerprint == config["data_fingerprint"]:
        return data
    if config["began_with"] == FIRST_VERSION:
        raise BadInput(
            f"version {FIRST_VERSION} made these runs, and it split or encoded {path} differently, or that table has "
            "changed since; run them again in another FolderName."
        )
    raise BadInput(f"the table at {path} has changed since the runs; put the old one back.")


def _fitted(data: Data, name: str) -> list[Row]:
    train, valid, test = (data.splits[split] for split in ("train", "valid", "test"))
    numbers = len(train.rows) * data.shape[0]
    if numbers > MOST_NUMBERS:
        raise BadInput(f"its rows × inputs are more than {MOST_NUMBERS:,}, which would take too long.")
    can_boost = numbers * (len(data.names) - 1) <= MOST_NUMBERS and data.shape[0] <= MOST_BOOSTED_INPUTS
    say(f"Fitting scikit-learn's baselines for {name}; --no-baselines skips that.")
    inputs = train.inputs[train.rows]
    held_out = test.inputs[np.concatenate([valid.rows, test.rows])]
    count = len(valid.rows)

    def on_validation(candidate: Candidate) -> float:
        return _scores(valid.labels, candidate[1][:count])["macro_recall"] if count else np.nan

    rows: list[Row] = []
    for method, candidates in (("logistic regression", _linear), ("gradient boosting", _boosted)):
        if candidates is _boosted and not can_boost:
            rows.append({"method": method, "setting": "not fitted, since the table is too large for it"})
            continue
        tried = candidates(inputs, train.labels, held_out)
        with warnings.catch_warnings(action="ignore"):  # a setting that does not converge is judged as it stands
            best = max(tried, key=on_validation) if count else next(tried)
        setting, probabilities = best
        scores = _scores(test.labels, probabilities[count:])
        scores["valid_macro_recall"] = on_validation(best)
        row: Row = {"method": method, "setting": setting}
        rows.append(row | {name: percent(estimate([scores[result]])) for result, name in SCORES.items()})
    return rows


def _linear(inputs: np.ndarray, labels: np.ndarray, held_out: np.ndarray) -> Iterator[Candidate]:
    from scipy.sparse import csr_array
    from sklearn.linear_model import LogisticRegression

    examples = csr_array(inputs) if np.count_nonzero(inputs) < inputs.size / 10 else inputs  # words are sparse
    for penalty in PENALTIES:
        model = LogisticRegression(C=penalty, class_weight="balanced", max_iter=1000).fit(examples, labels)
        yield f"C {penalty:g}", model.predict_proba(held_out.astype(float))


def _boosted(inputs: np.ndarray, labels: np.ndarray, held_out: np.ndarray) -> Iterator[Candidate]:
    from sklearn.ensemble import HistGradientBoostingClassifier

    fixed = {"class_weight": "balanced", "max_iter": max(TREES), "early_stopping": False, "random_state": 0}
    for leaves in LEAVES:
        # The default of 20 examples in a leaf would leave a small table without a split.
        model = HistGradientBoostingClassifier(
            max_leaf_nodes=leaves, min_samples_leaf=min(20, 1 + len(labels) // 50), **fixed
        ).fit(inputs, labels)
        staged = enumerate(model.staged_predict_proba(held_out), 1)
        stages = {trees: probabilities for trees, probabilities in staged if trees in TREES}
        yield from ((f"{trees} trees of {leaves} leaves", stages[trees]) for trees in TREES)


def _scores(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """As the networks are scored. Probabilities rank as their logarithms do, and no loss is reported."""
    outcomes = Outcomes(probabilities.shape[1], labels, probabilities.argmax(1), np.zeros(len(labels)), probabilities)
    scores = {name: BUILT_IN_SCORES[name].of(outcomes) for name in TITLES}
    return scores | {"worst_recall": np.nanmin(BUILT_IN_SCORES["recall"].of(outcomes))}
