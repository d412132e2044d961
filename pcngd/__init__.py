"""Per-class normalised gradient descent. The names in `__all__` are the public library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pcngd.library import BackwardResult, backward

__version__ = "0.1.0"
__all__ = ["BackwardResult", "backward"]

_HOMES = {"BackwardResult": "pcngd.library", "backward": "pcngd.library"}


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and refusals do not wait for torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'pcngd' has no attribute {name!r}")
