"""Which runs can train their clients side by side. `python -m benchmarks.clients Data stacking` shows what it gains."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.algorithms.federated import Federated
from pcngd.algorithms.federated.options import ClientOptions
from pcngd.algorithms.per_class import Rule
from pcngd.data.samplers import whole_set
from pcngd.gradients.needs import Needs
from pcngd.training.clients.stacked_layers import ACTIVATIONS
from pcngd.training.trainer import Trainer

ON_MAPS = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, *ACTIVATIONS)
ON_ROWS = (nn.Linear, nn.Dropout, *ACTIVATIONS)
CPU_WEIGHTS = 2**21  # numbers in a stack, so that it stays in the last cache
GPU_WEIGHTS = 2**28
# Class norms come from products between all examples of a batch, which pays up to this size.
LARGEST_NORMALISED_BATCH = 256


@dataclass(frozen=True)
class Chain:
    """A network that is nothing but these layers, one after the other."""

    trunk: list[nn.Module]  # on maps; empty in a perceptron
    head: list[nn.Module]  # on rows
    dropouts: list[tuple[nn.Dropout, int]]  # those of the head, with their widths
    most_clients: int  # in a stack


def stackable(trainer: Trainer[Any], algorithm: Federated, rule: Rule, client_options: ClientOptions) -> Chain | None:
    """None where the clients must train one at a time."""
    options = trainer.options
    if options.engine != "auto" or options.augment != "none" or trainer.machine.precision == "bf16":
        return None
    chain = _chain(trainer)
    if chain is None or rule.needs() is Needs.ALL_GROUPS:
        return None
    needs_norms = rule.needs() is Needs.OWN_NORM
    max_rows = trainer.gradient_setup.max_rows or 1
    largest_batch = len(trainer.splits["train"]) if rule.batches is whole_set else options.BS

    if chain.trunk:  # which gives no class's own gradient
        if needs_norms or algorithm.sends_class_gradients or chain.most_clients < 2 or 2 * largest_batch > max_rows:
            return None
    elif needs_norms and (rule.batches is whole_set or options.BS > LARGEST_NORMALISED_BATCH):
        return None
    elif algorithm.sends_class_gradients:  # all that a round passes through the layers is kept until its end
        is_open_ended = algorithm.local_epochs(client_options.values()) or client_options.sync_steps
        if is_open_ended or (client_options.local_steps or 1) * largest_batch > max_rows:
            return None
    return chain


def _chain(trainer: Trainer[Any]) -> Chain | None:
    if trainer.anatomy.couples_examples:
        return None
    calls = _calls(trainer.model, trainer.splits["train"].first_inputs(2))
    flatten = next((place for place, (layer, _) in enumerate(calls) if type(layer) is nn.Flatten), -1)
    on_maps = calls[: max(0, flatten)]
    on_rows = calls[flatten + 1 :]
    trunk = [layer for layer, _ in on_maps]
    head = [layer for layer, _ in on_rows]
    parameters = [id(parameter) for layer in (*trunk, *head) for parameter in layer.parameters()]
    fits = (
        all(type(layer) in ON_MAPS and len(shape) == 4 for layer, shape in on_maps)
        and all(type(layer) in ON_ROWS and len(shape) == 2 and shape[0] == 2 for layer, shape in on_rows)
        and all(getattr(layer, "padding_mode", "zeros") == "zeros" for layer in trunk)
        and (not trunk or nn.Conv2d in map(type, trunk))
        and nn.Linear in map(type, head)
        and parameters == list(map(id, trainer.parameters))
    )
    if not fits:
        return None
    dropouts = [(layer, shape[1]) for layer, shape in on_rows if type(layer) is nn.Dropout]
    room = CPU_WEIGHTS if trainer.machine.device.type == "cpu" else GPU_WEIGHTS
    return Chain(trunk, head, dropouts, room // trainer.anatomy.parameters)


@torch.no_grad()
def _calls(model: nn.Module, inputs: Tensor) -> list[tuple[nn.Module, torch.Size]]:
    """The layers in order, with the shapes of their outputs, if each takes the last one's untouched. Else empty."""
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return []
    calls: list[tuple[nn.Module, torch.Size]] = []
    latest = inputs
    latest_version = inputs._version  # it rises with each change in place
    is_chain = True

    def check_link(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        nonlocal is_chain
        is_chain = is_chain and bool(arguments) and arguments[0] is latest and latest._version == latest_version

    def note_output(layer: nn.Module, _: object, output: Any) -> None:
        nonlocal latest, latest_version
        if isinstance(output, Tensor):
            latest = output
            latest_version = output._version
        calls.append((layer, latest.shape))

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_pre_hook(check_link))
                hooks.enter_context(module.register_forward_hook(note_output))
        check_link(model, (model(inputs),))
    return calls if is_chain else []
