"""The long-tail methods that change a network's last layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcngd.errors import BadInput

COSINE_SCALE = 30


class CosineHead(nn.Linear):
    """LDAM's last layer: 30·cos between the features and each class's weights."""

    def forward(self, features: Tensor) -> Tensor:
        return COSINE_SCALE * F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=1))


def head_of(model: nn.Module, classes: int, wanted_by: str) -> tuple[str, nn.Linear]:
    """The last linear layer with an output for each class, and its name."""
    heads = [
        pair for pair in model.named_modules() if isinstance(pair[1], nn.Linear) and pair[1].out_features == classes
    ]
    if not heads or not heads[-1][0]:
        raise BadInput(f"{wanted_by} changes the network's last nn.Linear layer, and it has none; use another network.")
    return heads[-1]  # type: ignore[return-value]


def give_cosine_head(model: nn.Module, classes: int) -> None:
    name, head = head_of(model, classes, "--loss ldam")
    cosine = CosineHead(head.in_features, classes, bias=False)
    # Rows of unit length, as in Cao et al.: the head's gradient is inversely proportional to it.
    cosine.weight = nn.Parameter(F.normalize(torch.randn_like(cosine.weight), dim=1))
    model.set_submodule(name, cosine)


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
