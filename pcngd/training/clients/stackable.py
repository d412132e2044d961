"""Which runs can train their clients side by side. `python -m benchmarks.clients Data stacking` shows what it gains."""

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

ON_MAPS, ON_ROWS = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, *ACTIVATIONS), (nn.Linear, nn.Dropout, *ACTIVATIONS)
# The stacked weights stay in a CPU's last cache. In numbers.
CPU_WEIGHTS, GPU_WEIGHTS = 2**21, 2**28
# Class norms come from products between all examples of a batch, which pays up to this size.
LARGEST_NORMALISED_BATCH = 256


@dataclass(frozen=True)
class Chain:
    """A network that is nothing but these layers, one after the other."""

    trunk: list[nn.Module]  # on maps; empty in a perceptron
    head: list[nn.Module]  # on rows
    dropouts: list[tuple[nn.Dropout, int]]  # those of the head, with their widths
    most_clients: int  # in a stack


def stackable(trainer: Trainer[Any], algorithm: Federated, rule: Rule, family: ClientOptions) -> Chain | None:
    options, max_rows = trainer.options, trainer.method.max_rows or 1
    if (options.engine, options.augment) != ("auto", "none") or trainer.machine.precision == "bf16":
        return None
    chain, largest_batch = _chain(trainer), len(trainer.splits["train"]) if rule.batches is whole_set else options.BS
    if chain is None or rule.needs() is Needs.ALL_GROUPS:
        return None
    if chain.trunk:  # which gives no class's own gradient
        is_plain = rule.needs() is Needs.SIZES and not algorithm.sends_class_gradients
        return chain if is_plain and chain.most_clients > 1 and 2 * largest_batch <= max_rows else None
    if rule.needs() is Needs.OWN_NORM and (rule.batches is whole_set or options.BS > LARGEST_NORMALISED_BATCH):
        return None
    if algorithm.sends_class_gradients:  # all that a round passes through the layers is kept until its end
        is_open_ended = algorithm.local_epochs(family.values()) or family.sync_steps
        return None if is_open_ended or (family.local_steps or 1) * largest_batch > max_rows else chain
    return chain


def _chain(trainer: Trainer[Any]) -> Chain | None:
    inputs = trainer.splits["train"].first_inputs(2)
    calls = [] if trainer.anatomy.couples_examples else _calls(trainer.model, inputs)
    flatten = next((place for place, (layer, _) in enumerate(calls) if type(layer) is nn.Flatten), -1)
    on_maps, on_rows = calls[: max(0, flatten)], calls[flatten + 1 :]
    trunk, head = ([layer for layer, _ in part] for part in (on_maps, on_rows))
    parameters = [id(parameter) for layer in (*trunk, *head) for parameter in layer.parameters()]
    fits = (
        all(type(layer) in ON_MAPS and len(shape) == 4 for layer, shape in on_maps)
        and all(type(layer) in ON_ROWS and len(shape) == 2 and shape[0] == 2 for layer, shape in on_rows)
        and all(getattr(layer, "padding_mode", "zeros") == "zeros" for layer in trunk)
        and (not trunk or nn.Conv2d in map(type, trunk))
        and nn.Linear in map(type, head)
        and parameters == list(map(id, trainer.parameters))
    )
    dropouts = [(layer, shape[1]) for layer, shape in on_rows if type(layer) is nn.Dropout]
    room = CPU_WEIGHTS if trainer.machine.device.type == "cpu" else GPU_WEIGHTS
    return Chain(trunk, head, dropouts, room // trainer.anatomy.parameters) if fits else None


@torch.no_grad()
def _calls(model: nn.Module, inputs: Tensor) -> list[tuple[nn.Module, torch.Size]]:
    """The layers in order, with the shapes of their outputs, if each takes the last one's untouched. Else empty."""
    leaves = [module for module in model.modules() if next(module.children(), None) is None]
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return []
    layers: list[nn.Module] = []
    given, taken = [(inputs, inputs._version)], []

    def after(layer: nn.Module, _: object, output: Any) -> None:
        layers.append(layer)
        given.append((output, output._version if isinstance(output, Tensor) else -1))

    def before(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        taken.append((arguments[0], arguments[0]._version) if arguments and torch.is_tensor(arguments[0]) else (0, 0))

    hooks = [leaf.register_forward_hook(after) for leaf in leaves]
    hooks += [leaf.register_forward_pre_hook(before) for leaf in leaves]
    before(model, (model(inputs),))
    for hook in hooks:
        hook.remove()
    linked = all(out is into and version == then for (out, version), (into, then) in zip(given, taken, strict=True))
    return [(layer, out.shape) for layer, (out, _) in zip(layers, given[1:], strict=True)] if linked else []
