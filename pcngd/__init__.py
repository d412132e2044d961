"""Per-class normalised gradient descent. The names in `__all__` are the public library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pcngd.library.backward import BackwardResult, backward
    from pcngd.library.sampler import ClassBatchSampler

__version__ = "0.1.0"
__all__ = ["BackwardResult", "ClassBatchSampler", "backward"]


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and refusals do not wait for torch.
    if name in __all__:
        home = "sampler" if name == "ClassBatchSampler" else "backward"
        return getattr(import_module(f"pcngd.library.{home}"), name)
    raise AttributeError(f"module 'pcngd' has no attribute {name!r}")
