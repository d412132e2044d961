"""The options that say which network a run trains, and where it starts."""

from collections.abc import Mapping
from typing import Any

from pcngd.config import checks
from pcngd.config.checks import integer, is_pretrained, not_negative, number, one_of, zero_if_negative
from pcngd.config.options import NETWORK, Only, Options, option

AUTO = "auto"
ON_TIMM = Only("an Architecture timm:NAME", lambda run: is_pretrained(run["Architecture"]))
SECOND_STAGE = Only("a run with --init-from", lambda run: run["init_from"])


def _takes(name: str, purpose: str) -> Only:
    return Only(purpose, lambda run: name not in run["network_ignores"])


def _has_group_norm(run: Mapping[str, Any]) -> bool:
    has_batch_norm = run["norm"] == "batch" and "norm" not in run["network_ignores"]
    return "GF" not in run["network_ignores"] and not has_batch_norm


class NetworkOptions(Options):
    Architecture: str = option(
        AUTO,
        "the network: a name in NETS such as CNN, or MLP:200x200, torchvision:NAME or timm:NAME; "
        "auto is MultiPerceptron for a table, and else CNN",
        named_in=None,
    )
    GF: int = option(
        0,
        "the number of channels in each GroupNorm group, or 0 for no GroupNorm",
        zero_if_negative(integer(-(2**31))),
        named_in=None,
        only=Only("networks with GroupNorm layers", _has_group_norm),
    )
    DP: float = option(
        0,
        "the dropout probability, or 0 for no dropout",
        zero_if_negative(number(lambda value: value < 1, "below 1")),
        named_in=None,
        only=_takes("DP", "networks with Dropout layers"),
    )
    norm: str = option(
        "group",
        "the normalisation layers: group for GroupNorm as GF says, or batch for BatchNorm",
        one_of(["group", "batch"]),
        named_in=NETWORK,
        only=_takes("norm", "VGG16, ResNet18, StandardResNet18 and ResNet32"),
    )
    freeze: bool = option(
        False, "freeze a timm network's backbone, and train only the layers after it", named_in=NETWORK, only=ON_TIMM
    )
    head_width: int | None = option(
        None,
        "add a hidden layer of this width after a timm network's backbone",
        integer(1, 2**16),
        named_in=NETWORK,
        only=ON_TIMM,
    )
    init_from: str | None = option(
        None,
        "start from the final weights of the run in this folder; if the folder holds the replicas of one setting, "
        "each replica starts from the one with its number",
        checks.place,
    )
    retrain_head: bool = option(
        False, "with --init-from, train a new last layer and nothing else (cRT)", only=SECOND_STAGE
    )
    tau_norm: float | None = option(
        None,
        "with --init-from, divide each class's last-layer weights by their norm to this power, and drop the bias "
        "(τ-normalisation)",
        not_negative,
        only=SECOND_STAGE,
        tuned=True,
    )
