"""The processes of DistributedDataParallel. The engine goes round its hooks, so the sums over them are ours to make."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from pcngd.gradients.gradient import trainable
from pcngd.library import misuse


class Replicas:
    def __init__(self, wrappers: list[DistributedDataParallel], inner: list[DistributedDataParallel]) -> None:
        """`inner` are those of the wrappers that the model's own forward pass calls."""
        layers = (layer for wrapper in wrappers for layer in wrapper.modules())
        if any(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in layers):
            raise ValueError("SyncBatchNorm couples the processes' examples; use GroupNorm, or evaluation mode")
        self.process_group, self.device, self.inner = wrappers[0].process_group, trainable(wrappers[0])[0].device, inner

    def highest(self, number: int) -> int:
        highest = torch.tensor(number, device=self.device)
        distributed.all_reduce(highest, distributed.ReduceOp.MAX, self.process_group)
        return int(highest)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor, group=self.process_group)
        return tensor

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keeps the wrappers from waiting for a backward pass that never comes."""
        with ExitStack() as stack:
            for wrapper in self.inner:
                stack.enter_context(wrapper.no_sync())
            yield


def unwrapped(model: nn.Module) -> tuple[nn.Module, Replicas | None]:
    """The module to call, and the processes that train it together."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper hides the layers
    if isinstance(model, DistributedDataParallel):
        return model.module, Replicas([model], inner=[])
    if not misuse.has_several_processes():
        return model, None
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    wrappers = [wrapper for wrapper in wrappers if any(p.requires_grad for p in wrapper.parameters())]
    if not wrappers:
        misuse.warn(
            "several processes are running, but this model is not a DistributedDataParallel, so each one normalises "
            "its own batch and nothing is synchronised; pass the wrapper itself (in Lightning, self.trainer.model)"
        )
        return model, None
    synchronised = {parameter for wrapper in wrappers for parameter in wrapper.parameters()}
    if not synchronised.issuperset(trainable(model)) or len({wrapper.process_group for wrapper in wrappers}) > 1:
        raise ValueError(
            "a group's norm runs over all trainable parameters, but only some of them lie in the same "
            "DistributedDataParallel; wrap the whole model, and pass that wrapper"
        )
    return model, Replicas(wrappers, inner=wrappers)
