"""Refusals of calls that would otherwise train wrongly in silence."""

import inspect
import warnings
from collections.abc import Sequence
from itertools import takewhile
from traceback import walk_stack

from torch import Tensor, distributed, nn
from torch.utils.weak import WeakIdKeyDictionary

# Under the last `.grad` that a call left, the version of each `.grad` then, by the id of its parameter. Clearing or
# changing a tensor in place raises its version.
_versions_left_behind = WeakIdKeyDictionary()


def warn(message: str) -> None:
    """At the user's line that called this package."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())]
    inner_modules = list(takewhile(lambda module: module.startswith(("pcngd.", "torch._")), modules))
    warnings.warn(message, stacklevel=len(inner_modules) + 1)


def has_several_processes() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def refuse_opacus(model: nn.Module, parameters: Sequence[Tensor]) -> None:
    if hasattr(parameters[0], "_forward_counter") and getattr(model, "hooks_enabled", True):
        raise ValueError(
            "Opacus has wrapped this model, and a group's normalised gradient is not differentially private; "
            "to train without privacy, pass the wrapper's to_standard_module(), and use a plain optimizer"
        )


def refuse_if_lightning_will_clear_grad(parameters: Sequence[Tensor]) -> None:
    """The model may be any part of the LightningModule, so only the stack can tell: it holds Lightning's strategy."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name != "training_step":
            continue
        strategy = frame.f_locals.get("self")
        if not getattr(getattr(strategy, "lightning_module", None), "automatic_optimization", False):
            continue
        groups = [group for optimizer in getattr(strategy, "optimizers", ()) for group in optimizer.param_groups]
        if any(set(group["params"]).intersection(parameters) for group in groups):
            raise ValueError(
                "Lightning's automatic optimization clears .grad after training_step, so this direction would be "
                "lost; return the loss of pcngd.integrations.lightning.per_class_loss instead, or set "
                "self.automatic_optimization = False and step the optimizer yourself"
            )


def refuse_to_accumulate(parameters: Sequence[Tensor]) -> None:
    """An optimizer may clear only some of the parameters, so any change to an earlier call's `.grad` counts."""
    last_grad = _last_grad(parameters)
    if last_grad is None or last_grad not in _versions_left_behind:
        return
    earlier_versions = _versions_left_behind[last_grad]
    present_versions = _versions(parameters)
    shared = earlier_versions.keys() & set(map(id, parameters))
    if any(present_versions.get(key) != earlier_versions[key] for key in shared):
        return
    # Clearing through `.data` leaves the version as it is.
    if any(parameter.grad is not None and parameter.grad.any() for parameter in parameters):
        raise ValueError(
            ".grad still holds the direction of an earlier call, and normalised parts do not add up to a normalised "
            "batch; call zero_grad() between steps, and in place of gradient accumulation pass the whole batch with "
            "chunk_size=. To add the two directions on purpose, pass accumulate=True"
        )


def remember_grad(parameters: Sequence[Tensor]) -> None:
    last_grad = _last_grad(parameters)
    if last_grad is not None:
        _versions_left_behind[last_grad] = _versions(parameters)


def _versions(parameters: Sequence[Tensor]) -> dict[int, int]:
    return {id(parameter): parameter.grad._version for parameter in parameters if parameter.grad is not None}


def _last_grad(parameters: Sequence[Tensor]) -> Tensor | None:
    return next((parameter.grad for parameter in reversed(parameters) if parameter.grad is not None), None)
