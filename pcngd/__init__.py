"""Per-class normalised gradient descent. The names in `__all__` are the public library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pcngd.gradients.weighting import GroupStatistics
    from pcngd.library.backward import BackwardResult, backward
    from pcngd.library.sampler import ClassBatchSampler
    from pcngd.report.frame import load_results
    from pcngd.shift.library import measure_shift

__version__ = "0.2.0"
__all__ = ["BackwardResult", "ClassBatchSampler", "GroupStatistics", "backward", "load_results", "measure_shift"]
_HOMES = {
    "BackwardResult": "library.backward",
    "ClassBatchSampler": "library.sampler",
    "GroupStatistics": "gradients.weighting",
    "backward": "library.backward",
    "load_results": "report.frame",
    "measure_shift": "shift.library",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and refusals do not wait for torch.
    if name in __all__:
        return getattr(import_module(f"pcngd.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'pcngd' has no attribute {name!r}")
