"""The settings that all runs share, and the check of a run's `params`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from pcngd.clients.settings import ClientSettings, check_client_settings
from pcngd.data import IMAGE_FILES, READERS
from pcngd.data.limits import LONGEST_SIDE
from pcngd.domains.settings import DomainSettings, check_domain_settings
from pcngd.errors import BadInput, choose
from pcngd.rules import RULES
from pcngd.rules.clients import CLIENT_RULES
from pcngd.rules.domains import DOMAIN_RULES
from pcngd.runs import checks
from pcngd.runs.checks import Check, below_one, fraction, integer, is_pretrained, not_negative, number, one_of, positive
from pcngd.runs.declare import DATA, NETWORK, RULE, option, setting

ALGORITHMS = [*RULES, *CLIENT_RULES, *DOMAIN_RULES]
LOSSES: dict[str, tuple[float, Check] | None] = {
    "cross-entropy": None,
    "inverse-frequency": None,
    "effective-number": (0.999, below_one),
    "focal": (2.0, not_negative),
    "balanced-softmax": None,
    "logit-adjustment": (1.0, not_negative),
}


# fmt: off
@dataclass(frozen=True)
class CommonSettings:
    SampleIndex: int = setting(1, integer(0), "the replica's number")
    FolderName: str = setting("Results", checks.place, "where results go")
    Dataset: str = setting("Digits", one_of(READERS), ", ".join(READERS))
    Architecture: str = setting("CNN", checks.text, "a network named in CodeBlocks.py, MLP:200x200 or timm:NAME")
    DataFolder: str = setting("Data", checks.place, "where the data are, or get downloaded to")
    LR: float = setting(0.1, positive, "learning rate")
    BS: int = setting(64, integer(1), "batch size, over all classes")
    GF: int = setting(0, checks.zero_if_negative(integer(-2**31)), "channels in each GroupNorm group; 0 or less: none")
    DP: float = setting(0, checks.zero_if_negative(number(lambda value: value < 1, "below 1")),
                        "dropout probability; 0 or less: none")

    algorithm: str = setting("PCNSGD+O", one_of(ALGORITHMS), ", ".join(ALGORITHMS))
    epochs: int = setting(10, integer(0), "the budget; for GD and PCNGD an epoch is one step")
    steps: int | None = setting(None, integer(0), "the budget in steps, which wins over --epochs")
    seed: int | None = setting(None, integer(0), "default: the run's stored seed, or else one from the clock")
    refresh: int = setting(1, integer(1), "PCNSGD+R: reuse the whole-set gradients for this many steps", RULE)
    projection_floor: float = setting(0.01, fraction, "PCNSGD+R: the smallest size of p_l", RULE)

    classes: str | None = setting(None, checks.names, "keep these, by name or number, in this order; + merges", DATA)
    imbalance: float | None = setting(None, number(lambda value: value >= 1, "of 1 or more"),
                                      "cut the training set so that class 0 is this many times the last", DATA)
    profile: str = setting("exp", one_of(["exp", "step"]), "how the counts fall in between: exp or step", DATA)
    majority: int | None = setting(None, integer(1), "keep at most this many training examples of class 0", DATA)
    data_seed: int = setting(0, integer(0), "decides which training examples a cut keeps", DATA)

    image_size: int | None = setting(None, integer(1, LONGEST_SIDE), "image files or timm: resize images to this side; "
                                     "default for image files: 64, or a timm network's own", DATA)
    freeze: bool = setting(False, checks.switch, "timm: train the last layer alone", NETWORK, alone=True)
    label: str | None = setting(None, checks.text, "Table: the column that holds the class; default: the last", DATA)
    drop_columns: str | None = setting(None, checks.names, "Table: leave these columns out", DATA)
    text_columns: str | None = setting(None, checks.names, "Table: read these columns as text, whatever they hold",
                                       DATA)
    header_line: int | None = setting(None, integer(0), "Table: the line that names the columns; 0: none does", DATA)
    decimal: str | None = setting(None, one_of(["point", "comma"]), "Table: the decimal mark, point or comma", DATA)

    optimizer: str = setting("sgd", one_of(["sgd", "adam"]), "what applies the rule's direction: sgd or adam", RULE)
    momentum: float = setting(0.0, below_one, "for sgd", RULE)
    weight_decay: float = setting(0.0, not_negative, "added to the direction, after normalising", RULE)
    schedule: str = setting("constant", one_of(["constant", "cosine", "step", "inverse"]),
                            "constant, cosine, step or inverse", RULE)
    horizon: int | None = setting(None, integer(1), "the steps that a schedule spans; default: the budget", RULE)
    augment: str = setting("none", one_of(["none", "crop", "flip", "crop+flip"]),
                           "crop, flip or, given alone, crop+flip", RULE, alone="crop+flip")
    loss: str = setting("cross-entropy", checks.with_number(LOSSES),
                        "cross-entropy, inverse-frequency, effective-number[:BETA], focal[:GAMMA], balanced-softmax "
                        "or logit-adjustment[:TAU]", RULE)
    first_rule: str | None = setting(None, one_of(RULES), "begin with this rule, then switch to --algorithm", RULE)
    first_steps: int | None = setting(None, integer(1), "the steps of --first-rule", RULE)
    first_lr: float | None = setting(None, positive, "the learning rate of --first-rule; default: LR", RULE)

    measurements: int | None = setting(None, integer(0, 10**6), "log-spaced, besides the first and the last step; "
                                       "default: 6 to 30, as many as are cheap")
    measure_every: int | None = setting(None, integer(1), "measure at even spaces instead")
    gradient_sample: int | None = setting(None, integer(0), "training examples behind the gradient measures; 0: none; "
                                          "default: all, where that is cheap")
    tau_threshold: float = setting(0.7, fraction, "tau counts the steps until macro recall reaches this")
    checkpoint_seconds: float = setting(60.0, not_negative, "the longest time between checkpoints")
    wandb: str = setting("auto", one_of(["auto", "online", "offline", "off"]), "auto, online, offline or off")

    device: str = setting("auto", checks.device, "auto, cpu, cuda or cuda:N")
    precision: str = setting("fp32", one_of(["fp32", "fp64", "bf16"]), "fp32, fp64 or bf16", NETWORK)
    engine: str = setting("auto", one_of(["auto", "loop"]), "auto, or loop: one backward pass for each class", NETWORK)
    batch_norm: str = setting("exact", one_of(["exact", "approximate"]), "class norms under BatchNorm: exact, or "
                              "approximate in two passes", NETWORK)
    compile: bool = setting(False, checks.switch, "compile the network's training pass", NETWORK, alone=True)
    patience: float = setting(600.0, number(lambda value: 1 <= value <= 1e8, "from 1 to 1e8"),
                              "under torchrun: the seconds after which a silent process counts as dead")
# fmt: on


@dataclass(frozen=True)
class Settings(DomainSettings, ClientSettings, CommonSettings):
    pass


FIELDS = {declared.name: declared for declared in fields(Settings)}
COMMON = {declared.name for declared in fields(CommonSettings)}
POSITIONAL = [name for name in FIELDS if name[0].isupper()]
TABLE_OPTIONS = ("label", "drop_columns", "text_columns", "header_line", "decimal")


def spelling(name: str) -> str:
    return name if name in POSITIONAL else option(name)


def check_params(params: Mapping[str, Any]) -> Settings:
    """A key that is left out, or None, takes its default."""
    values = {}
    for key, value in params.items():
        if key not in FIELDS:
            raise BadInput(f"unknown key {key!r} in params. Did you mean {choose(key, FIELDS, 'params key')}?")
        declared = FIELDS[key].metadata
        if declared["alone"] is not None and isinstance(value, bool):
            value = declared["alone"] if value else None
        if value is not None:
            values[key] = declared["check"](value, spelling(key))
    settings = Settings(**values)
    _check_together(settings)
    check_client_settings(settings)
    check_domain_settings(settings)
    return settings


def _check_together(settings: Settings) -> None:
    for name in TABLE_OPTIONS:
        if getattr(settings, name) is not None and settings.Dataset != "Table":
            raise BadInput(f"{spelling(name)} is for the Dataset Table, not {settings.Dataset}; leave it out.")
    if settings.freeze and not is_pretrained(settings.Architecture):
        raise BadInput("--freeze keeps a pretrained network as it is; use an Architecture timm:NAME, or leave it out.")
    if settings.image_size and settings.Dataset not in IMAGE_FILES and not is_pretrained(settings.Architecture):
        raise BadInput(f"--image-size is for {', '.join(IMAGE_FILES)} or an Architecture timm:NAME; leave it out.")
    if settings.momentum and settings.optimizer != "sgd":
        raise BadInput("--momentum is for --optimizer sgd, and adam has its own; leave one of them out.")
    if settings.horizon and settings.schedule == "constant":
        raise BadInput("--horizon needs a schedule to span; add --schedule cosine or --schedule step.")
    if settings.schedule == "inverse" and not settings.horizon:
        raise BadInput("--schedule inverse is LR·a/(a + t); give a as --horizon.")
    if (settings.first_rule is None) != (settings.first_steps is None) or (
        settings.first_lr and not settings.first_rule
    ):
        raise BadInput("a switch of rules needs both --first-rule and --first-steps.")
