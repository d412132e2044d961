"""Other ways to a step. Each takes a batch sorted by class, and returns the direction by parameter."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Direction = Callable[[Tensor, Tensor, Sequence[int]], list[Tensor]]

# A rival works in chunks whose gradients hold at most this many numbers (2 GiB in fp32).
MOST_NUMBERS = 2**29


def plain_sgd(model: nn.Module) -> Direction:
    def direction(inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        model.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    return direction


def loop(model: nn.Module) -> Direction:
    """A forward and a backward pass over each class's own examples."""
    parameters = list(model.parameters())

    def direction(inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        total = [torch.zeros_like(parameter) for parameter in parameters]
        for x, y in zip(inputs.split(list(sizes)), targets.split(list(sizes)), strict=True):
            gradient = torch.autograd.grad(F.cross_entropy(model(x), y, reduction="sum"), parameters)
            weight = 1 / torch.stack(torch._foreach_norm(gradient)).norm().clamp(min=1e-12)
            for part, summed in zip(gradient, total, strict=True):
                summed.addcmul_(part, weight)
        return total

    return direction


def vmap(model: nn.Module) -> Direction:
    """Maps over whole classes of equal size, which is far cheaper than mapping over examples."""
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def class_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, (x,)), y, reduction="sum")

    gradients = torch.func.vmap(torch.func.grad(class_loss), in_dims=(None, 0, 0))

    def direction(inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        total, start = [torch.zeros_like(weight) for weight in weights.values()], 0
        for size, run in groupby(sizes):
            stop = start + size * len(list(run))
            tiles = (rows[start:stop].unflatten(0, (-1, size)).split(_at_once(model)) for rows in (inputs, targets))
            for x, y in zip(*tiles, strict=True):
                _add_normalised(total, list(gradients(weights, x, y).values()))
            start = stop
        return total

    return direction


def opacus(model: nn.Module) -> Direction:
    """Each example's gradient, summed by class. Its ghost clipping gives examples' norms, which is not enough."""
    from opacus import GradSampleModule

    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False  # Opacus's hooks do not allow it
    wrapped, parameters = GradSampleModule(model, loss_reduction="sum"), list(model.parameters())

    def class_sums(x: Tensor, y: Tensor, members: Tensor) -> list[Tensor]:
        wrapped.zero_grad(set_to_none=True)
        F.cross_entropy(wrapped(x), y, reduction="sum").backward()
        samples = [parameter.grad_sample for parameter in parameters]  # type: ignore[attr-defined]
        return [torch.tensordot(members.to(sample.dtype), sample, dims=1) for sample in samples]

    def direction(inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        total, most = [torch.zeros_like(parameter) for parameter in parameters], _at_once(model)
        for rows in _whole_classes(sizes, most):
            x, y = inputs[rows], targets[rows]
            chunks = zip(x.split(most), y.split(most), _members(y).split(most, 1), strict=True)
            sums = class_sums(*next(chunks))
            for chunk in chunks:
                torch._foreach_add_(sums, class_sums(*chunk))
            _add_normalised(total, sums)
        return total

    return direction


def opacus_ghost(model: nn.Module) -> Direction:
    """Ghost norms, then a weighted pass. These are the examples' norms, so this is a cost and not our direction."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    wrapped = GradSampleModuleFastGradientClipping(model, loss_reduction="sum")

    def direction(inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        wrapped.zero_grad(set_to_none=True)
        losses = F.cross_entropy(wrapped(inputs), targets, reduction="none")
        losses.sum().backward(retain_graph=True)
        weights = wrapped.get_clipping_coef()
        model.zero_grad()
        wrapped.disable_hooks()
        losses.backward(weights)
        wrapped.enable_hooks()
        return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    return direction


def torchjd_jacobian(model: nn.Module) -> Direction:
    """The Jacobian of the classes' losses."""
    from torchjd.autojac import jac

    parameters = list(model.parameters())
    at_once = 2 if _at_once(model) < 100 else None  # ten classes of VGG16 at once take over 24 GiB

    def direction(inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        losses = F.cross_entropy(model(inputs), targets, reduction="none")
        total = [torch.zeros_like(parameter) for parameter in parameters]
        class_losses = _members(targets).to(losses.dtype) @ losses
        _add_normalised(total, jac(class_losses, parameters, parallel_chunk_size=at_once))
        return total

    return direction


def torchjd_gramian(model: nn.Module) -> Direction:
    """The examples' Gramian gives the classes' norms, and one weighted backward pass the direction."""
    from torchjd.autogram import Engine

    engine, parameters = Engine(model, batch_dim=0), list(model.parameters())

    def direction(inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        model.zero_grad()
        # It holds one layer's per-example gradients at a time.
        for rows in _whole_classes(sizes, MOST_NUMBERS // max(parameter.numel() for parameter in parameters)):
            losses = F.cross_entropy(model(inputs[rows]), targets[rows], reduction="none")
            gramian = engine.compute_gramian(losses)
            members = _members(targets[rows]).to(gramian.dtype)
            losses.backward(((members @ gramian) * members).sum(1).clamp(min=1e-24).rsqrt() @ members)
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    return direction


def _at_once(model: nn.Module) -> int:
    return max(1, MOST_NUMBERS // sum(parameter.numel() for parameter in model.parameters()))


def _members(targets: Tensor) -> Tensor:
    return targets.unique_consecutive()[:, None] == targets


def _whole_classes(sizes: Sequence[int], max_rows: int) -> Iterator[slice]:
    start = 0
    for end, next_end in pairwise([*accumulate(sizes), float("inf")]):
        if next_end - start > max_rows:
            yield slice(start, int(end))
            start = int(end)


def _add_normalised(total: list[Tensor], stacks: Sequence[Tensor]) -> None:
    rows = [stack.flatten(1) for stack in stacks]
    weights = 1 / torch.stack([part.norm(dim=1) for part in rows]).norm(dim=0).clamp(min=1e-12)
    for summed, part in zip(total, rows, strict=True):
        summed += (weights @ part).view(summed.shape)
