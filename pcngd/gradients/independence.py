"""Whether a batch may be cut into several forward passes: no example may depend on its company.

The autograd graph cannot tell. Examples can mix where no gradient flows (`x - x.mean(0)` on the
inputs, a detached statistic, a loss that counts the batch's labels). So the same examples are run in
other company, and must give the same losses and the same gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from pcngd.gradients.gradient import Gradient, gradient_of, trainable
from pcngd.gradients.weighting import same_draws_afterwards

Losses = Callable[[Tensor], Tensor]  # of the examples with these row numbers, from one forward pass

SAMPLE = 6
DROPOUT_ARGUMENTS = ("dropout_p", "dropout", "train")


class WithoutChance(TorchDispatchMode):
    """Makes random draws constants, so that dropout treats an example alike wherever it stands."""

    def __init__(self) -> None:
        super().__init__()
        self.has_acted = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags or "randperm" in func.name():
            return func(*args, **(kwargs or {}))
        names = [argument.name for argument in func._schema.arguments]
        switch = next((name for name in DROPOUT_ARGUMENTS if name in names), None)
        if switch is None:
            self.has_acted = True
            return func(*args, **(kwargs or {})).fill_(1 if "bernoulli" in func.name() else 0.5)
        arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
        self.has_acted |= bool(arguments.get(switch))
        return func(**arguments | {switch: False if switch == "train" else 0.0})


@contextmanager
def trial(model: nn.Module) -> Iterator[WithoutChance]:
    """Forward passes that leave no trace in the model's buffers or in the random state."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with same_draws_afterwards(trainable(model)[0].device), torch.enable_grad(), WithoutChance() as mode:
            yield mode
    finally:
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


def has_batch_norm_in_training(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in model.modules())


def other_company(ids: Tensor, max_rows: int) -> list[Tensor]:
    """Chunks of two sizes, each with examples of all groups, in falling order."""
    size = min(max(3, max_rows), len(ids) - 1)
    order = ids.argsort(stable=True)
    count = len(order) // max(1, size) + 1
    rest = torch.cat([order[first::count] for first in range(count)]).flip(0)
    chunks: list[Tensor] = []
    while len(rest):
        length = max(1, size - len(chunks) % 2)
        chunks.append(rest[:length])
        rest = rest[length:]
    return chunks


def losses_in(chunks: list[Tensor], losses_of: Losses) -> Tensor:
    """In the order of the rows."""
    losses = torch.cat([losses_of(rows).detach() for rows in chunks])
    return losses[torch.cat(chunks).argsort().to(losses.device)]


def same_losses(first: Tensor, second: Tensor, parameter: Tensor) -> bool:
    return _are_close(first, second, _rounding(parameter) ** 0.5 / (1e3 if parameter.dtype == torch.float64 else 1))


def sample_is_independent(losses_of: Losses, parameters: Sequence[Tensor], ids: Tensor, max_rows: int) -> bool:
    """A few examples, of the same group and of others, give together the gradient that they give apart."""
    order, size = ids.argsort(stable=True), min(max(3, max_rows), SAMPLE, len(ids))
    both_ends = torch.cat([order[: size - size // 2], order[len(ids) - size // 2 :]])
    spread = order[torch.linspace(0, len(ids) - 1, size).round().long()].roll(1)
    # In fp32 a ReLU that is nearly tied can fall either way. So a difference counts if a second sample shows one too.
    enough = all if parameters[0].dtype == torch.float64 else any
    return enough(_adds_up(rows, losses_of, parameters) for rows in (both_ends, spread))


def _adds_up(rows: Tensor, losses_of: Losses, parameters: Sequence[Tensor]) -> bool:
    weights = torch.arange(1, len(rows) + 1, device=parameters[0].device)
    together, apart = gradient_of(losses_of(rows), parameters, weights), Gradient()
    places, cut = torch.arange(len(rows)).flip(0), 1 if len(rows) < 5 else 2
    for part in (places[:cut], places[cut:]):
        apart.add(gradient_of(losses_of(rows[part]), parameters, weights[part]))
    tolerance = 1e-10 if parameters[0].dtype == torch.float64 else 3 * _rounding(parameters[0]) ** 0.5
    return _are_close(together.flat(parameters), apart.flat(parameters), tolerance)


def _rounding(parameter: Tensor) -> float:
    """Of the least precise arithmetic in the forward pass."""
    device = parameter.device.type
    if parameter.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.finfo(torch.get_autocast_dtype(device)).eps
    is_tf32 = parameter.is_cuda and parameter.dtype == torch.float32  # cuDNN's default
    return 2**-10 if is_tf32 else torch.finfo(parameter.dtype).eps


def _are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """What is not finite passes: the direction will show it."""
    return not bool((first - second).double().norm() > tolerance * first.double().norm())
