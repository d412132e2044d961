"""What the runner finds out about a network before it trains it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pcngd.errors import BadInput, is_out_of_memory
from pcngd.gradients import independence
from pcngd.gradients.gradient import cross_entropy, trainable
from pcngd.gradients.recurrent import without_cudnn_recurrence

# Activations that a CPU's cache holds, in numbers, and that any GPU has room for.
CPU_ACTIVATIONS = 2**25
GPU_ACTIVATIONS = 2**28
# What the engine adds to a plain step on a CPU, and what one more pass adds, in multiply-adds of a forward pass.
ENGINE_FIXED = 1.5e8
ENGINE_SHARE = 0.05
PASS_FIXED = 3e7
PASS_PER_PARAMETER = 400


@dataclass(frozen=True)
class Anatomy:
    parameters: int
    activations: int  # numbers that the layers put out for one example
    multiply_adds: int  # in one example's forward pass
    couples_examples: bool  # in training, one example's output depends on the others
    has_dropout: bool
    has_convolutions: bool
    last_linear: nn.Linear | None

    def fewest_groups_for_the_engine(self, rows: int, device: torch.device) -> int:
        """With fewer groups in a batch of this size, a pass over each group's own examples is faster."""
        if device.type != "cpu":
            return 1 if self.has_convolutions else 4  # the engine launches the kernels of about three passes
        engine_cost = ENGINE_FIXED + ENGINE_SHARE * rows * self.multiply_adds
        pass_cost = PASS_FIXED + PASS_PER_PARAMETER * self.parameters
        return 2 + int(engine_cost / pass_cost)

    def rows_at_once(self, device: torch.device) -> int:
        """The batch that runs fastest for its size. Each one reads all weights, so large networks want more."""
        room = max(CPU_ACTIVATIONS, 8 * self.parameters) if device.type == "cpu" else GPU_ACTIVATIONS
        return max(16, room // self.activations)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with without_cudnn_recurrence(model):
            yield
    finally:
        for module, training in modes:
            module.training = training


@torch.no_grad()
def examine(model: nn.Module, sample: Tensor, name: str, classes: int) -> Anatomy:
    calls: list[tuple[nn.Module, int]] = []

    def note(module: nn.Module, inputs: object, output: object) -> None:
        calls.append((module, output.numel() // len(sample) if isinstance(output, Tensor) else 0))

    leaves = [module for module in model.modules() if next(module.children(), None) is None]
    hooks = [module.register_forward_hook(note) for module in leaves]
    try:
        with evaluating(model):
            logits = model(sample)
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        cause = f"inputs of shape {tuple(sample.shape[1:])} ({str(error).strip().splitlines()[0]})"
        raise BadInput(f"{name} cannot take {cause}; choose another Architecture, or --image-size.") from None
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(logits, Tensor) or logits.shape != (len(sample), classes):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise BadInput(
            f"{name} returns {found} for {len(sample)} inputs; give it spec.classes ({classes}) logits for each."
        )
    weighted = [(layer, size) for layer, size in calls if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
    parameters = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return Anatomy(
        parameters,
        sample[0].numel() + sum(size for _, size in calls),
        max(parameters, sum(layer.weight[0].numel() * size for layer, size in weighted)),
        couples_examples(model, sample),
        any(isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0 for layer in leaves),
        any(not isinstance(layer, nn.Linear) for layer, _ in weighted),
        next((layer for layer, _ in reversed(calls) if isinstance(layer, nn.Linear)), None),
    )


def couples_examples(model: nn.Module, sample: Tensor) -> bool:
    if independence.has_batch_norm_in_training(model) or sample.is_meta:
        return independence.has_batch_norm_in_training(model)
    inputs = torch.cat([sample, 1 - 2 * sample])
    groups = torch.arange(2 * len(sample)) % 2

    def losses_of(rows: Tensor) -> Tensor:
        logits = model(inputs[rows])
        return cross_entropy(logits, groups[rows].to(logits.device))

    with independence.trial(model):
        return not independence.sample_is_independent(losses_of, trainable(model), groups, len(inputs))
