"""The scores that the scripts in experiments/ take from a study's runs."""

import pandas as pd
import pytest
from report.test_fair_comparison import add, shifted
from report.test_selection import no_validation
from synthetic_runs import write_client_run, write_domain_run, write_run, write_search

from experiments import class_results, client_results, domain_results, pages, rule_results


@pytest.fixture
def scores(tmp_path, monkeypatch):
    (tmp_path / "scores").mkdir()
    for module in (pages, client_results):
        monkeypatch.setattr(module, "SCORES", tmp_path / "scores")
    return lambda name: pd.read_csv(tmp_path / "scores" / f"{name}.csv")


def test_repeating_one_rule_replaces_its_scores_and_leaves_the_others_in_place(tmp_path, scores):
    stored = pd.DataFrame({"method": ["SGD", "PCNSGD", "PCNSGD+O"], "chosen_macro_recall": [0.1, 0.2, 0.3]})
    pages.store("ten-classes", stored)
    write_run(tmp_path / "ten-classes", algorithm="PCNSGD", LR=0.1, valid=0.8, test=0.75, edit=shifted(0.7))
    add(tmp_path / "ten-classes", [1], 0.6, algorithm="PCNSGD", LR=0.3, edit=shifted(0.85))
    class_results.collect(tmp_path)
    found = scores("ten-classes")
    assert found["chosen_macro_recall"].tolist() == [0.1, 0.75, 0.3]
    columns = ["LR", "chosen_valid_macro_recall", "shifted_LR", "chosen_shifted_macro_recall"]
    assert found.loc[1, columns].tolist() == [0.1, 0.8, 0.3, 0.85]
    assert found.loc[1, pages.NEAR_BEST].tolist() == [0.1, 0.1]


def test_the_match_keeps_the_validation_score_of_the_winning_trial(tmp_path, scores):
    def final(rows):
        shifted(0.7)(rows)
        no_validation(rows)

    root = tmp_path / "match" / "PCNSGD"
    held_out = {"valid_from": "train", "own_config": {"data_fingerprint": "other"}}
    trials = {rate: write_run(root, LR=rate, valid=0.9 - rate, **held_out) for rate in (0.1, 0.3)}
    write_search(root, trials, 0.1, [write_run(root, LR=0.1, test=0.6, valid_from="none", edit=final)])
    class_results.collect(tmp_path)
    last = scores("match").iloc[-1]
    assert last[["step", "valid_macro", "macro", "shifted_worst"]].tolist() == [100, 0.8, 0.6, 0.6]


def test_the_best_rule_and_its_logit_adjustment_are_chosen_on_validation_data_and_on_shared_replicas():
    columns = ["replica", "method", "chosen_valid_macro_recall", "chosen_shifted_valid_macro_recall"]
    columns += ["chosen_macro_recall", "chosen_shifted_macro_recall"]
    rows = [
        [1, "SGD", 0.5, 0.8, 0.1, 0.2],
        [1, "SGD+O", 0.7, 0.7, 0.9, 0.9],  # the best test scores
        [2, "SGD+O", 1.0, 1.0, 0.9, 0.9],  # an easy seed that SGD did not have
    ]
    name, test_scores = rule_results.best_on_validation(pd.DataFrame(rows, columns=columns).set_index("replica"))
    assert (name, test_scores.to_dict()) == ("SGD, adjusted", {1: 0.2})


def test_studies_on_clients_and_domains_store_validation_scores_beside_test_scores(tmp_path, scores):
    for study in ("skewed_clients", "fedavg"):
        write_client_run(tmp_path / study, algorithm="FedAvg", valid=0.7, test=0.6)
    write_domain_run(tmp_path / "pacs", accuracies={"sketch": 0.4}, valid=0.9)
    client_results.collect(tmp_path)
    domain_results.collect(tmp_path)
    assert scores("skewed_clients").loc[0, ["chosen_valid_macro_recall", "chosen_macro_recall"]].tolist() == [0.7, 0.6]
    assert scores("fedavg").loc[0, "last_valid_accuracy"] > scores("fedavg").loc[0, "last_accuracy"]
    assert scores("pacs").loc[0, ["validation_score", "validation_mean_domain_accuracy"]].tolist() == [0.9, 0.4]
