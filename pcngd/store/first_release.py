"""Brings what release 4a7cbcd stored up to date. These tables are facts of that release, and never change."""

from typing import Any

# Its options that name a run's folder, in the order of the name, with their defaults.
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


def described(config: dict[str, Any]) -> dict[str, Any]:
    """With the keys by which a later config.json describes itself."""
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
