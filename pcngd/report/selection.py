"""Chooses each method's setting. Each function takes rows of a problem's frame, which has a row for each run."""

import math

import pandas as pd

from pcngd.report.results import (
    LEAVE_ONE_OUT,
    NO_VALIDATION,
    SELECTION_SCORE,
    SHIFTED_SELECTION_SCORE,
    VALIDATION,
    Selection,
    results_of,
)
from pcngd.report.runs import TRIAL
from pcngd.store.files import DIVERGED

NEAR_BEST = 0.02  # in macro recall


def selected(runs: pd.DataFrame, selection: Selection, threshold: float) -> pd.DataFrame:
    """Adds each run's results, and whether its setting `competes`, is the `best`, and is the `best_shifted`."""
    results = pd.DataFrame([results_of(run, selection, threshold) for run in runs["run"]], runs.index)
    runs = pd.concat([runs.drop(columns=results.columns, errors="ignore"), results], axis=1).copy()
    scored = runs["counts"]
    if selection is LEAVE_ONE_OUT:
        scored = scored & runs[SELECTION_SCORE].notna()
    runs["replicas"] = scored.groupby(runs["setting"]).transform("sum")
    runs["diverged"] = (runs["state"] == DIVERGED).groupby(runs["setting"]).transform("sum")
    competing = []
    best = []
    best_shifted = []
    for _, method in runs[scored].groupby("method"):
        candidates = _candidates(method)
        competing += candidates["setting"].tolist()
        best.append(_best_setting(_chosen_for(candidates, "plain", selection), SELECTION_SCORE))
        best_shifted.append(_best_after_adjustment(candidates, selection, best[-1]))
    runs["competes"] = runs["setting"].isin(competing)
    runs["best"] = runs["setting"].isin(best)
    runs["best_shifted"] = runs["setting"].isin(best_shifted)
    runs["fewer_replicas"] = runs["best"] & (runs["replicas"] < runs["replicas"][runs["best"]].max())
    return runs


def _candidates(method: pd.DataFrame) -> pd.DataFrame:
    """The runs of the settings that compete."""
    # One stray run must not decide. Settings with a single replica compete only where they are the rule.
    is_single = method["replicas"] == 1
    if is_single.mean() < 0.5:
        method = method[~is_single]
    # A setting at which a replica diverged is out, unless every setting has one.
    diverged_share = method["diverged"] / (method["diverged"] + method["replicas"])
    return method[diverged_share == diverged_share.min()]


def _chosen_for(candidates: pd.DataFrame, scores: str, selection: Selection) -> pd.DataFrame:
    """Runs without validation data cannot be chosen among, so there the search's word counts."""
    is_chosen = candidates["run"].map(lambda run: scores in run.chosen_for)
    if selection is NO_VALIDATION and is_chosen.any():
        return candidates[candidates["setting"].isin(candidates["setting"][is_chosen])]
    return candidates


def _best_after_adjustment(candidates: pd.DataFrame, selection: Selection, best: int) -> int:
    if selection is NO_VALIDATION:
        return _best_setting(_chosen_for(candidates, "shifted", selection), SELECTION_SCORE)
    measured = candidates.dropna(subset=SHIFTED_SELECTION_SCORE)
    if selection is VALIDATION and len(measured):
        return _best_setting(measured, SHIFTED_SELECTION_SCORE)
    return best


def _best_setting(candidates: pd.DataFrame, score: str) -> int:
    """Settings meet two at a time, so that one with few seeds does not narrow the comparison among the others.

    A tie goes to the setting with more replicas, then to the lower LR.
    """
    by_seed = candidates.pivot(index="seed", columns="setting", values=score)
    order = candidates.sort_values(["replicas", "LR"], ascending=[False, True], kind="stable")
    best, *challengers = order["setting"].unique()
    for challenger in challengers:
        if lead(by_seed[challenger], by_seed[best]) > 0:
            best = challenger
    return int(best)


def lead(first: pd.Series, second: pd.Series) -> float:
    """The mean difference on the seeds that both have, or between their means if they share none."""
    difference = (first - second).mean()
    if math.isnan(difference):
        difference = first.mean() - second.mean()
    return round(float(difference), 12)


def rates_near_best(method: pd.DataFrame) -> tuple[float, float]:
    """The unbroken range of rates whose validation macro recall comes within two points of the best rate's.

    The other tuned values are the best setting's. Both ends are NaN unless several rates were tried.
    """
    best = method[method["best"]].iloc[0]
    differs_only_in_rate = method["tuned"].map(lambda tuned: tuned | {"LR": best["LR"]} == best["tuned"])
    tried = method[differs_only_in_rate & (method["counts"] | method["state"].isin([TRIAL, DIVERGED]))]
    by_seed = tried.groupby(["seed", "LR"])["valid_peak"].mean().unstack()
    if len(by_seed.columns) < 2 or by_seed[best["LR"]].isna().all():
        return math.nan, math.nan
    diverged = set(tried["LR"][tried["run"].map(lambda run: run.diverged_at is not None and not run.counts)])
    lags = by_seed.apply(lambda scores: lead(by_seed[best["LR"]], scores))
    is_far = (~(lags <= NEAR_BEST) | lags.index.isin(diverged)) & (lags.index != best["LR"])
    stretches = is_far.cumsum()[~is_far]
    rates = stretches.index[stretches == stretches[best["LR"]]]
    return float(rates.min()), float(rates.max())
