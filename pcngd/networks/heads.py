"""The long-tail methods that change a network's last layer."""

from collections.abc import Callable

import torch
from torch import nn

from pcngd.errors import BadInput, blamed_on


def head_of(model: nn.Module, classes: int, wanted_by: str) -> tuple[str, nn.Linear]:
    """The last linear layer with an output for each class, and its name."""
    for name, module in reversed(list(model.named_modules())):
        if name and isinstance(module, nn.Linear) and module.out_features == classes:
            return name, module
    raise BadInput(f"{wanted_by} changes the network's last nn.Linear layer, and it has none; use another network.")


def give_loss_its_head(model: nn.Module, classes: int, make_head: Callable[[int, int], nn.Module], loss: str) -> None:
    name, linear = head_of(model, classes, f"--loss {loss}")
    with blamed_on(f"the head of LOSSES[{loss!r}]", "from (features, classes) to an nn.Module"):
        head = make_head(linear.in_features, classes)
        model.set_submodule(name, head)
    vars(head)["belongs_to_loss"] = True


def head_of_loss(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if "belongs_to_loss" in vars(module)), None)


def retrain_only_head(model: nn.Module, classes: int) -> None:
    """cRT (Kang et al., ICLR 2020). The other layers are fixed, BatchNorm's statistics included."""
    _, head = head_of(model, classes, "--retrain-head")
    model.requires_grad_(False).eval()
    head.requires_grad_(True).reset_parameters()


@torch.no_grad()
def normalise_head(model: nn.Module, classes: int, tau: float) -> None:
    """τ-normalisation, from the same paper."""
    _, head = head_of(model, classes, "--tau-norm")
    head.weight /= head.weight.norm(dim=1, keepdim=True).clamp(min=1e-12) ** tau
    if head.bias is not None:
        head.bias.zero_()
