"""Brings what earlier releases stored up to date, as it is read. The files themselves are not touched.

Two releases called themselves 0.1.0: 4a7cbcd, which is called the first release here, and 9882a0a. The tables are facts
of those releases and of 0.2.0, and never change.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcngd.store.measures import Row
from pcngd.store.names import short_digest

FIRST_VERSION = "0.1.0"
RENAMED_NETWORK = ("ResNet18", "StandardResNet18")

# The digests of what the built-in definitions compute, as released. A run that stores none of its own began with these.
RELEASED: dict[str, str] = {
    "the rule GD": "43bea3053b277a14",
    "the rule SGD": "5cebcb223f72165d",
    "the rule SGD+O": "f65ace941510e25c",
    "the rule PCNGD": "fa5e0906bcaa0ee2",
    "the rule PCNSGD": "3a4d389753968c64",
    "the rule PCNSGD+O": "6c39434757e228cb",
    "the rule PCNSGD+R": "991b555b6b8cb042",
    "the rule BISECTION": "59094c9e65d34dbe",
    "the rule ShuffledSGD": "b38b821eef1be5ed",
    "the rule MinibatchSGD": "c11cbb13fbeab1db",
    "the rule LocalSGD": "5607ac28527d4e1f",
    "the rule FedAvg": "0d7324a72bb0d51a",
    "the rule FedPCN": "e8cba72992871be6",
    "the rule FedProx": "30b6329b081a25ac",
    "the rule SCAFFOLD": "37542c2e5fbd77bc",
    "the rule ERM": "add12c41fb539515",
    "the rule IRM": "737b0db74b200c8d",
    "the rule GroupDRO": "1a4f8ca8c36081fd",
    "the rule Mixup": "6aca4cacb42b11a9",
    "the rule DANN": "81225476652d19c9",
    "the rule VREx": "4421f0565eee7bf0",
    "the rule CORAL": "4a0c975bd8bf3cf0",
    "the rule PCNSGD+R with --rescale product": "896126a3756ae8a6",
    "the loss cross-entropy": "6d49b21778f7cba3",
    "the loss inverse-frequency": "999d2bb2ef74fb60",
    "the loss effective-number": "db7ce4d51d88781a",
    "the loss focal": "33df7f1582e713ad",
    "the loss balanced-softmax": "431eaffab7ee22d3",
    "the loss logit-adjustment": "0d662b1908bb7024",
    "the loss ldam": "9ca2ee37d884ef58",
    "plain descent under sgd": "f9f9367a1c4f8734",
    "the optimiser sgd": "d51ac438bf13cbb6",
    "the optimiser adam": "33a6481bc841a58e",
    "the optimiser adamw": "074cfda2e5acc325",
    "the schedule constant": "700ae33f04cef406",
    "the schedule cosine": "57ab052e36a259d8",
    "the schedule step": "65beb6ef20630a92",
    "the schedule inverse": "37b73fddd8f2e41b",
    "the schedule decades": "221cba0d48d7c69d",
}
# 9882a0a's digests of the built-in rules, which were of their names.
BY_NAME = {
    "GD": "54601f40defcfb2d",
    "SGD": "e72ef8ed5f96a031",
    "SGD+O": "b9065980f43f3009",
    "PCNGD": "b5590409344f46aa",
    "PCNSGD": "4eb7a17b0e188293",
    "PCNSGD+O": "fe56a57310938e86",
    "PCNSGD+R": "1de87c6a06a1ca34",
    "BISECTION": "45240f03bf6a2eb6",
    "ShuffledSGD": "9b2fc76712bf0dc8",
}
OF_CLIENTS_AND_DOMAINS = "4f53cda18c2baa0c"

# The first release's options that name a run's folder, in the order of the name, with their defaults.
# fmt: off
NAMED: dict[str, dict[str, Any]] = {
    "data": {
        "classes": None, "imbalance": None, "profile": "exp", "majority": None, "data_seed": 0, "image_size": None,
        "label": None, "drop_columns": None, "text_columns": None, "header_line": None, "decimal": None,
        "clients": None, "partition": "iid", "train_domains": None, "test_domains": None, "blue": None,
        "subsample": False, "domain_size": None,
    },
    "network": {"freeze": False, "precision": "fp32", "engine": "auto", "compile": False, "head_width": None},
    "rule": {
        "refresh": 1, "projection_floor": 0.01, "optimizer": "sgd", "momentum": 0.0, "weight_decay": 0.0,
        "schedule": "constant", "horizon": None, "augment": "none", "loss": "cross-entropy", "first_rule": None,
        "first_steps": None, "first_lr": None, "local_steps": None, "local_epochs": None, "sync_steps": None,
        "local_rule": "SGD", "local_lr": None, "average_iterates": False, "participation": 1.0, "selection": "uniform",
        "candidates": None, "compress": None, "compress_down": None, "client_speed": 1000.0, "bandwidth": 1e6,
        "device_spread": 0.0, "failure_rate": 0.0, "deadline": None, "clip": None, "noise": 0.0, "delta": 1e-5,
        "group_by": "class", "whole_set": False, "irm_weight": 100.0, "irm_warmup": 500, "irm_switch": "divide",
        "dro_rate": 0.01, "mixup_alpha": 0.2, "dann_weight": 1.0, "dann_ramp": 1000, "dann_width": 64,
    },
}
# fmt: on
DEFAULTS = {name: default for part in NAMED.values() for name, default in part.items()}
ALGORITHMS = {
    "classes": ["GD", "SGD", "SGD+O", "PCNGD", "PCNSGD", "PCNSGD+O", "PCNSGD+R"],
    "clients": ["MinibatchSGD", "LocalSGD", "FedAvg", "FedPCN"],
    "domains": ["ERM", "IRM", "GroupDRO", "Mixup", "DANN"],
}
OWN_OPTIONS = {
    "PCNSGD+R": ["refresh", "projection_floor"],
    "IRM": ["irm_weight", "irm_warmup", "irm_switch"],
    "GroupDRO": ["dro_rate"],
    "Mixup": ["mixup_alpha"],
    "DANN": ["dann_weight", "dann_ramp", "dann_width"],
}
TUNED = ["first_lr", "local_lr", "irm_weight", "irm_warmup", "dro_rate", "mixup_alpha", *OWN_OPTIONS["DANN"]]


def current_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    config = {"data_path": None} | DEFAULTS | dict(stored)
    if "named" not in config:
        config = _described(config)
    if "began_with" not in config:
        config = _as_of_second_version(config)
    return config


def _current_definitions(stored: Mapping[str, str] | None) -> dict[str, str]:
    """Of a run of 0.1.0. A built-in rule's entry goes, which says that it was as released."""
    definitions = {}
    for what, digest in (stored or {}).items():
        by_name = BY_NAME.get(what.removeprefix("the rule "), OF_CLIENTS_AND_DOMAINS)
        if digest.partition(" ")[0] != by_name:
            definitions[what] = digest
    if "the network ResNet18" in definitions:
        definitions["the network StandardResNet18"] = definitions.pop("the network ResNet18")
    return definitions


def current_rows(rows: list[Row], config: Mapping[str, Any]) -> list[Row]:
    """No ε of 0.1.0 holds: its inputs were standardised by all clients' data, and its noise followed from the seed."""
    if not config.get("private"):
        for row in rows:
            row.pop("privacy/epsilon", None)
    return rows


def initialise_as_then(weights: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Turns a new network's weights into those with which 0.1.0 began from the same seed, if it began this run."""
    if options.get("began_with") != FIRST_VERSION:
        return
    if options["Architecture"] == "CNN" and "layers.3.weight" in weights:
        weights["layers.3.weight"].mul_(math.sqrt(16 / (16 + 32)))  # from He's spread to Xavier's
    if options["Architecture"] == "MultiPerceptron":
        for name in weights.keys() & {"layers.1.bias", "layers.3.bias"}:
            weights[name].zero_()


def changed_reading(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Why this version may make other examples than 0.1.0 did, from the same files of a user's own."""
    if old["began_with"] != FIRST_VERSION or old["data_path"] is None:
        return None
    causes = list(new["data_cautions"])
    old_table = old["preprocessing"].get("table", {})
    new_table = new["preprocessing"].get("table", {})
    if old_table.get("label") != new_table.get("label"):
        causes.append(f"The label is now the column {new_table.get('label')!r}.")
    old_kinds = {column["name"]: column["kind"] for column in old_table.get("columns", [])}
    for column in new_table.get("columns", []):
        kind = "free text" if "words" in column else column["kind"]
        if kind != old_kinds.get(column["name"]):
            causes.append(f"The column {column['name']!r} is now read as {kind}.")
    if "range" in new["preprocessing"]:
        causes.append("Images of more than 8 bits are now scaled by their range.")
    return " ".join(causes) or "It knows more names of splits, and joins class folders that differ only in spelling."


def complete_search(root: Path, key: str, search: dict[str, Any], runs: dict[str, Any]) -> None:
    """0.1.0's plan.json listed only the first replica's trials, had one winner, and did not mark a search's runs."""
    settings = {rate: Path(name).parent for rate, name in search["trials"].items()}
    started = [path for setting in settings.values() for path in sorted((root / setting).glob("Sample*"))]
    search["folders"] = sorted({*search["trials"].values(), *(path.relative_to(root).as_posix() for path in started)})
    search["shifted_winner"] = search["winner"]
    search["settled"] = search["winner"] is not None  # trials of this version would not be like its own
    chosen = Path(key)
    if search["winner"] is not None:
        chosen = chosen.with_name(settings[f"{search['winner']:g}"].name)
    for name, entry in runs.items():
        if Path(name).parent == chosen:
            entry["search"] = key


def _as_of_second_version(config: dict[str, Any]) -> dict[str, Any]:
    definitions = _current_definitions(config.get("definitions"))
    # Its network's digest depends on the seed, so it cannot say which runs are alike.
    likeness = {what: digest for what, digest in definitions.items() if what.startswith("the rule")}
    likeness["the version that began it"] = FIRST_VERSION
    if config.get("init_from"):
        stage = Path(config["init_from"])
        setting = stage.parent if stage.name.startswith("Sample") else stage
        likeness["the first stage"] = short_digest(setting.parts[-3:])
    config = config | {"began_with": FIRST_VERSION, "definitions": definitions, "likeness": likeness}
    config["has_loss_head"] = config["loss"].startswith("ldam")
    old_name, new_name = RENAMED_NETWORK
    if config.get("Architecture") == old_name:
        config["Architecture"] = new_name
        config["command"] = config.get("command", "").replace(f" {old_name} ", f" {new_name} ", 1)
    return config


def _described(config: dict[str, Any]) -> dict[str, Any]:
    """The first release's config.json, with the keys by which a later one describes itself."""
    algorithm = str(config["algorithm"])
    kind = next((kind for kind, names in ALGORITHMS.items() if algorithm in names), "classes")
    rules = [config[role] for role in ("algorithm", "first_rule", "local_rule")]
    idle = {name for rule, names in OWN_OPTIONS.items() if rule not in rules for name in names}
    idle |= {"whole_set"} if kind != "domains" else set()
    idle |= {"group_by"} if kind != "classes" else set()
    idle |= {"delta"} if not config["noise"] else set()
    idle |= {"profile"} if config["imbalance"] is None else set()
    values = config | {"classes": config.get("class_selection")}
    named = {
        part: [name for name, default in defaults.items() if values[name] != default and name not in idle]
        for part, defaults in NAMED.items()
    }
    order = ALGORITHMS[kind].index(algorithm) if algorithm in ALGORITHMS[kind] else len(ALGORITHMS[kind])
    tuned = [name for name in TUNED if name not in idle and config[name] is not None]
    works_for = {"FedAvg": "local_epochs"}.get(algorithm, "local_steps") if kind == "clients" else None
    return config | {"works_for": works_for, "kind": kind, "rule_order": order, "named": named, "tuned": tuned}


def algorithm_states(checkpoint: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """By role, as a later checkpoint holds them."""
    if "whole_set" in checkpoint:
        roles = [role for role in ("algorithm", "first_rule") if config[role] == "PCNSGD+R"]
        if not roles:
            return {}
        has_switched = checkpoint["step"] > (config["first_steps"] or 0)
        return {"algorithm" if has_switched and "algorithm" in roles else roles[-1]: checkpoint["whole_set"]}
    state: dict[str, Any] = {}
    for key, tensor in checkpoint.get("objective", {}).items():
        module, dot, inner = key.partition(".")
        state[module] = state.get(module, {}) | {inner: tensor} if dot else tensor
    return {"algorithm": state}
