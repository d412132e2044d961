"""The processes of DistributedDataParallel. The engine goes round its hooks, so the sums over them are ours to make."""

from contextlib import ExitStack

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from pcngd.gradients.gradient import trainable
from pcngd.library import misuse


class Replicas:
    def __init__(self, wrappers: list[DistributedDataParallel]) -> None:
        layers = (layer for wrapper in wrappers for layer in wrapper.modules())
        if any(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in layers):
            raise ValueError("SyncBatchNorm couples the processes' examples; use GroupNorm, or evaluation mode")
        self.process_group = wrappers[0].process_group
        self.device = trainable(wrappers[0])[0].device

    def highest(self, number: int) -> int:
        highest = torch.tensor(number, device=self.device)
        distributed.all_reduce(highest, distributed.ReduceOp.MAX, self.process_group)
        return int(highest)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor, group=self.process_group)
        return tensor


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, DistributedDataParallel):
        return model.module
    return model


def replicas_of(model: nn.Module) -> Replicas | None:
    """The processes that train the model together, if there are several."""
    if not misuse.has_several_processes():
        return None
    wrappers = _wrappers_in(model)
    if not wrappers:
        raise ValueError(
            "several processes are running, but this model is not a DistributedDataParallel, so their directions "
            "cannot be joined; pass the wrapper itself (in Lightning, self.trainer.model). If each process should "
            "normalise its own batch alone, pass synchronise=False"
        )
    synchronised = {parameter for wrapper in wrappers for parameter in wrapper.parameters()}
    if not synchronised.issuperset(trainable(model)) or len({wrapper.process_group for wrapper in wrappers}) > 1:
        raise ValueError(
            "a group's norm runs over all trainable parameters, but only some of them lie in the same "
            "DistributedDataParallel; wrap the whole model, and pass that wrapper"
        )
    return Replicas(wrappers)


def no_sync(model: nn.Module) -> ExitStack:
    """Keeps the wrappers inside the model from waiting for a backward pass that never comes."""
    stack = ExitStack()
    if misuse.has_several_processes():
        for wrapper in _wrappers_in(model):
            stack.enter_context(wrapper.no_sync())
    return stack


def _wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    return [wrapper for wrapper in wrappers if any(parameter.requires_grad for parameter in wrapper.parameters())]
