"""The settings of runs on clients, and which of them go together."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from pcngd.errors import BadInput
from pcngd.rules import RULES
from pcngd.rules.clients import CLIENT_RULES, EPOCHS, ONE_STEP
from pcngd.runs import checks
from pcngd.runs.checks import fraction, integer, number, one_of, positive
from pcngd.runs.declare import DATA, RULE, option, setting

if TYPE_CHECKING:
    from pcngd.runs.settings import Settings

DEFAULT_CLIENTS = 10

moderate = number(lambda value: 1e-12 <= value <= 1e12, "from 1e-12 to 1e12")
partition = checks.with_number(
    {
        "iid": None,
        "shards": (2, integer(1)),
        "dirichlet": (0.5, number(lambda value: 0 < value <= 1e12, "above 0, and at most 1e12")),
        "unequal": (1.0, number(lambda value: 0 <= value <= 100, "from 0 to 100")),
        "column": (None, checks.text),
    }
)
codec = checks.with_number({"topk": (0.01, fraction), "randk": (0.1, fraction), "quantize": (8, integer(2, 16))})


def step_list(value: Any, name: str) -> str:
    steps = {integer(1)(word, f"each step in {name}") for word in checks.names(value, name).split(",")}
    return ",".join(map(str, sorted(steps)))


# fmt: off
@dataclass(frozen=True)
class ClientSettings:
    clients: int | None = setting(None, integer(1), f"their number; default: {DEFAULT_CLIENTS}", DATA)
    partition: str = setting("iid", partition, "iid, shards:N, dirichlet:ALPHA, unequal:SIGMA or column:NAME", DATA)

    rounds: int | None = setting(None, integer(0), "the budget in rounds, which wins over --epochs")
    local_steps: int | None = setting(None, integer(1), "H, a client's steps in a round; default: 1", RULE)
    local_epochs: int | None = setting(None, integer(1), "E, its epochs instead; default for FedAvg: 1", RULE)
    sync_steps: str | None = setting(None, step_list, "or the steps after which the models are averaged", RULE)
    local_rule: str = setting("SGD", one_of(RULES), "the rule by which a client steps", RULE)
    local_lr: float | None = setting(None, positive, "the clients' learning rate, where LR is the server's", RULE)
    average_iterates: bool = setting(False, checks.switch, "measure and save the mean of all iterates, with weights "
                                     "(horizon + t)²", RULE, alone=True)

    participation: float = setting(1.0, fraction, "the share of the clients that is selected for a round", RULE)
    selection: str = setting("uniform", one_of(["uniform", "size", "loss"]), "uniform, size or loss", RULE)
    candidates: int | None = setting(None, integer(1), "--selection loss: the clients that are asked for their loss; "
                                     "default: twice the selected", RULE)

    compress: str | None = setting(None, codec, "what clients send: topk:FRACTION, randk:FRACTION or quantize:BITS",
                                   RULE)
    compress_down: str | None = setting(None, codec, "the same for what the server sends", RULE)

    client_speed: float = setting(1000.0, moderate, "the median device's examples a second", RULE)
    bandwidth: float = setting(1e6, moderate, "the median device's bytes a second, each way", RULE)
    device_spread: float = setting(0.0, number(lambda value: 0 <= value <= 10, "from 0 to 10"),
                                   "the standard deviation of the logarithms of both", RULE)
    failure_rate: float = setting(0.0, number(lambda value: 0 <= value <= 1, "from 0 to 1"),
                                  "the chance that a selected client does not answer", RULE)
    deadline: float | None = setting(None, positive, "simulated seconds after which a round goes on without the rest",
                                     RULE)

    clip: float | None = setting(None, moderate, "the greatest norm of a client's update", RULE)
    noise: float = setting(0.0, number(lambda value: value == 0 or 1e-6 <= value <= 1e3, "from 1e-6 to 1e3, or 0"),
                           "the Gaussian noise on the updates' sum, in units of --clip", RULE)
    delta: float = setting(1e-5, number(lambda value: 0 < value < 1, "between 0 and 1"),
                           "the δ at which ε is reported", RULE)
# fmt: on


def check_client_settings(settings: Settings, typed: Collection[str] = ()) -> None:
    """`typed` names the options on the command line, which count even where they have their default."""
    given = [
        one.name for one in fields(ClientSettings) if one.name in typed or getattr(settings, one.name) != one.default
    ]
    if settings.algorithm not in CLIENT_RULES:
        if given:
            raise BadInput(
                f"{option(given[0])} is for rules with clients, and {settings.algorithm} has none; leave it out, "
                f"or choose --algorithm from {', '.join(CLIENT_RULES)}."
            )
        return
    work = [option(name) for name in ("local_steps", "local_epochs", "sync_steps") if name in given]
    longer = settings.local_epochs or settings.sync_steps or (settings.local_steps or 1) > 1
    refusals = [
        (len(work) > 1, f"{' and '.join(work)} each say how long a client works; give one of them."),
        (
            longer and CLIENT_RULES[settings.algorithm].works_for == ONE_STEP,
            f"{settings.algorithm} averages after every step; leave out {''.join(work)}, or use LocalSGD.",
        ),
        (
            settings.rounds is not None and settings.steps is not None,
            "--rounds and --steps are both the budget; give one of them.",
        ),
        (
            settings.partition.startswith("column") and settings.Dataset != "Table",
            f"--partition column is for the Dataset Table, not {settings.Dataset}; choose another partition.",
        ),
        (settings.candidates and settings.selection != "loss", "--candidates is for --selection loss; leave it out."),
        (settings.first_rule, "--first-rule is for rules without clients; leave it out."),
        (settings.compile, "--compile is for rules without clients; leave it out."),
        (
            settings.average_iterates and settings.schedule != "inverse",
            "--average-iterates takes its weights from --schedule inverse; add that, with its --horizon.",
        ),
        (
            settings.average_iterates and (settings.algorithm == "FedPCN" or local_epochs(settings)),
            "--average-iterates averages clients that step together; use LocalSGD.",
        ),
        (
            settings.average_iterates and settings.selection == "loss",
            "--average-iterates shows another model than the clients train; leave it out, or --selection loss.",
        ),
        (settings.noise and not settings.clip, "--noise is in units of --clip, which bounds an update; add --clip."),
        (
            settings.noise and settings.selection != "uniform",
            "the privacy accountant assumes that clients are drawn uniformly; leave out --selection, or --noise.",
        ),
        (
            settings.noise and (settings.compress or settings.average_iterates),
            "the privacy accountant covers neither --compress nor --average-iterates; leave them out, or --noise.",
        ),
    ]
    for applies, message in refusals:
        if applies:
            raise BadInput(message)


def local_epochs(settings: Settings) -> int | None:
    """None where a round is counted in steps."""
    by_default = CLIENT_RULES[settings.algorithm].works_for == EPOCHS
    return settings.local_epochs or (1 if by_default and not (settings.local_steps or settings.sync_steps) else None)
