"""Whether a batch may be cut into several forward passes: no example may depend on its company.

The autograd graph cannot tell. Examples can mix where no gradient flows (`x - x.mean(0)` on the
inputs, a detached statistic, a loss that counts the batch's labels). So the same examples are run in
other company, and must give the same losses and the same gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from pcngd.gradients.gradient import Gradient, gradient_of, trainable
from pcngd.gradients.precision import rounding
from pcngd.gradients.recurrent import without_cudnn_recurrence
from pcngd.gradients.weighting import same_draws_afterwards

Losses = Callable[[Tensor], Tensor]  # of the examples with these row numbers, from one forward pass

SAMPLE = 6
# The arguments that switch an operation's chance off, with the value that does it.
SWITCHES = {"dropout_p": 0.0, "dropout": 0.0, "train": False, "training": False}


class WithoutChance(TorchDispatchMode):
    """Makes random draws constants, so that dropout treats an example alike wherever it stands."""

    def __init__(self, parameter: Tensor) -> None:
        super().__init__()
        self.has_acted = False
        # Of the weights and activations so far. An fp64 model may have fp32 norms, and an fp32 one a bf16 body.
        self.least_precise = parameter

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for value in args:
            if isinstance(value, Tensor) and (value.requires_grad or isinstance(value, nn.Parameter)):
                self._note_precision(value)
        names, switch = _switch_of(func)
        if switch:
            arguments = dict(zip(names, args, strict=False)) | kwargs
            self.has_acted |= bool(arguments.get(switch))
            arguments[switch] = SWITCHES[switch]
            positional = [arguments.pop(name) for name in names[: len(args)]]  # `self` cannot be passed by name
            return func(*positional, **arguments)
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "randperm" not in func.name()
        # A lazy layer draws its weights in its first forward pass, and keeps them.
        if not is_random or (func._schema.is_mutable and isinstance(args[0], nn.Parameter)):
            return func(*args, **kwargs)
        self.has_acted = True
        return func(*args, **kwargs).fill_(1 if "bernoulli" in func.name() else 0.5)

    def _note_precision(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() and 1 < tensor.itemsize < self.least_precise.itemsize:
            self.least_precise = torch.empty(0, dtype=tensor.dtype, device=tensor.device)


@cache
def _switch_of(func: Any) -> tuple[list[str], str | None]:
    """The names of an operation's arguments, and which of them is its switch.

    The backward passes of attention, recurrent layers and RReLU are not marked as random, but must match.
    """
    names = [argument.name for argument in func._schema.arguments]
    is_random = torch.Tag.nondeterministic_seeded in func.tags or {"dropout_p", "dropout", "noise"} & set(names)
    return names, next((name for name in SWITCHES if name in names), None) if is_random else None


@contextmanager
def trial(model: nn.Module) -> Iterator[WithoutChance]:
    """Forward passes that leave no trace in the model's buffers or in the random state."""
    parameter = trainable(model)[0]
    # The passes get copies, since not every buffer can be written back.
    swaps = [
        (module._buffers, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not is_lazy(buffer)
    ]
    try:
        for buffers, name, _, copy in swaps:
            buffers[name] = copy
        with (
            same_draws_afterwards(parameter.device),
            without_cudnn_recurrence(model),
            torch.enable_grad(),
            WithoutChance(parameter) as mode,
        ):
            yield mode
    finally:
        for buffers, name, buffer, copy in swaps:
            if buffers.get(name) is copy:  # a cache that the model has rebuilt must stay
                buffers[name] = buffer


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
    """But for rounding. `parameter` is any tensor of the least precise type in the forward pass."""
    tolerance = _rounding(parameter) ** 0.5 / (1e3 if parameter.dtype == torch.float64 else 1)
    return _are_close(first, second, tolerance + _lost_digits(first, second, parameter))


def sample_is_independent(losses_of: Losses, parameters: Sequence[Tensor], ids: Tensor, max_rows: int) -> bool:
    """A few examples, of the same group and of others, give together the gradient that they give apart.

    Call it within `trial`.
    """
    order = ids.argsort(stable=True)
    size = min(max(3, max_rows), SAMPLE, len(ids))
    both_ends = torch.cat([order[: size - size // 2], order[len(ids) - size // 2 :]])
    spread = order[torch.linspace(0, len(ids) - 1, size, device=ids.device).round().long()].roll(1)
    mode: Any = _get_current_dispatch_mode()
    verdicts = (_adds_up(rows, losses_of, parameters, mode) for rows in (both_ends, spread))
    is_first_right = next(verdicts)
    # In fp32 a ReLU that is nearly tied can fall either way. So a difference counts if a second sample shows one too.
    if mode.least_precise.dtype == torch.float64:
        return is_first_right and next(verdicts)
    return is_first_right or next(verdicts)


def _adds_up(rows: Tensor, losses_of: Losses, parameters: Sequence[Tensor], mode: WithoutChance) -> bool:
    weights = torch.arange(1, len(rows) + 1, device=parameters[0].device)
    losses = losses_of(rows)
    together = gradient_of(losses, parameters, weights)
    apart = Gradient()
    losses_apart = losses.detach().clone()
    places = torch.arange(len(rows), device=rows.device).flip(0)
    cut = 1 if len(rows) < 5 else 2
    for part in (places[:cut], places[cut:]):
        some = losses_of(rows[part])
        losses_apart[part] = some.detach()
        apart.add(gradient_of(some, parameters, weights[part]))
    like = mode.least_precise
    tolerance = 1e-10 if like.dtype == torch.float64 else 3 * _rounding(like) ** 0.5
    tolerance += 4 * _lost_digits(losses.detach(), losses_apart, like)
    return _are_close(together.flat(parameters), apart.flat(parameters), tolerance)


def _lost_digits(first: Tensor, second: Tensor, like: Tensor) -> float:
    """The part of two passes' relative difference that rounding can explain in losses near 0.

    A well-fitted example's loss and gradient are differences of numbers near 1, and keep few digits.
    """
    explained = (first - second).double().abs().clamp(max=2 * _rounding(like))
    return float(2 * explained.norm() / first.double().norm().clamp(min=1e-30))


def _rounding(like: Tensor) -> float:
    """Of the least precise arithmetic in the forward pass."""
    device = like.device.type
    is_cast = like.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return rounding(torch.get_autocast_dtype(device) if is_cast else like.dtype, like.device)


def _are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """What is not finite passes: the direction will show it."""
    return not bool((first - second).double().norm() > tolerance * first.double().norm())
