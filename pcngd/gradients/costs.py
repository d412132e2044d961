"""What things cost on each kind of device. Costs choose between ways to the same gradient."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from pcngd.gradients.precision import upcast


@dataclass(frozen=True)
class Costs:
    """The first four are in multiply-adds, and the sizes in numbers."""

    call: int  # the fixed cost of one more batched product, with the calls around it
    cached: int  # writing a gradient's entry and reading it back twice, while the gradients fit the cache
    stored: int  # the same beyond the cache
    overlap: int  # the elementwise work on one pair of rows in a ghost norm
    cache: int
    workspace: int  # the size of a temporary matrix
    tile: int  # rows that meet the other rows in one product of a Gram matrix
    is_gpu: bool = False
    has_tensor_cores: bool = False  # matrix products read half precision, and add in fp32

    def operand(self, tensor: Tensor) -> Tensor:
        """The tensor in the precision in which products read it."""
        return tensor if self.has_tensor_cores else upcast(tensor)


CPU = Costs(call=2**20, cached=16, stored=80, overlap=80, cache=2**22, workspace=2**21, tile=2**7)
# At an H100's rates, moving a byte costs 10 multiply-adds in fp32, and 150 in half precision.
GPU = Costs(call=2**28, cached=120, stored=120, overlap=280, cache=0, workspace=2**26, tile=2**11, is_gpu=True)
TENSOR_CORES = replace(GPU, call=2**31, cached=1800, stored=1800, overlap=4200, has_tensor_cores=True)


def costs_for(tensor: Tensor) -> Costs:
    if tensor.is_cpu:
        return CPU
    return TENSOR_CORES if _has_tensor_cores(tensor.device, tensor.dtype) else GPU


def matrix_products(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`, with sums and a result in at least fp32."""
    if left.shape[-1] == 1:  # for this shape, bmm on CUDA builds a Triton kernel, which needs a C compiler
        return upcast(left) * right
    if left.dtype == right.dtype and _has_tensor_cores(left.device, left.dtype):
        return torch.bmm(left, right, torch.float32)
    return torch.bmm(upcast(left), upcast(right))


@cache
def _has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.bmm` takes this type and returns fp32. The meta device stands for a recent GPU."""
    if dtype not in (torch.float16, torch.bfloat16):
        return False
    if device.type != "cuda" or torch.version.hip:
        return device.type == "meta"
    generation, _ = torch.cuda.get_device_capability(device)
    return generation >= (8 if dtype == torch.bfloat16 else 7)
