"""Estimates what `pcngd.backward` costs on an H100 in bf16, by counting on torch's `meta` device. It times nothing.

python -m benchmarks.estimate

An operation costs its arithmetic or its memory traffic at the card's peak rate, whichever takes longer.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import pcngd
from benchmarks import models
from benchmarks.tables import markdown

# From NVIDIA's data sheet for the H100 SXM: bytes a second, and operations a second by the operands' size in bytes.
BANDWIDTH = 3.35e12
ARITHMETIC = {2: 989e12, 4: 67e12, 8: 67e12}
# These read only as much as they write.
GATHERS = ("aten::embedding", "aten::index_select", "aten::new_zeros", "aten::zeros_like")


class Ledger(TorchDispatchMode):
    """The estimated seconds, the peak of allocated bytes and the kernel launches of what runs within it."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0
        self.peak_bytes = 0
        self.launches = 0
        self._bytes_by_storage: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read = _on_meta((args, kwargs))
        written = _on_meta(result)
        if func.is_view or func.name() == "aten::_unsafe_view" or not written:
            return result
        if not func._schema.is_mutable:
            self._note_allocations(written)
        if "empty" not in func.name():
            traffic = sum(map(_bytes_of, (written if func.name() in GATHERS else read) + written))
            self.seconds += max(traffic / BANDWIDTH, _arithmetic_seconds(func, args, result))
            self.launches += 1
        return result

    def _note_allocations(self, tensors: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            self._bytes_by_storage[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._bytes_by_storage.pop, id(storage), None)
        self.peak_bytes = max(self.peak_bytes, sum(self._bytes_by_storage.values()))


def _on_meta(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _bytes_of(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # a broadcast tensor is read once


def _arithmetic_seconds(func: Any, args: Any, result: Any) -> float:
    if func.overloadpacket not in flop_registry:
        return 0.0
    operands = [value for value in args if not isinstance(value, torch.dtype)]
    operations: int = flop_registry[func.overloadpacket](*operands, out_val=result)
    return operations / ARITHMETIC[args[1].itemsize]


class Decoder(nn.Module):
    """The sizes of Llama 3.2 1B. It is given its attention mask, since making one would read values."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
        self.model: Any = models.from_transformers("llama", classes, **sizes, num_key_value_heads=8, vocab_size=128256)

    def forward(self, tokens: Tensor) -> Tensor:
        texts, length = tokens.shape
        mask = tokens.new_zeros(texts, 1, length, length, dtype=torch.bfloat16)
        logits: Tensor = self.model.model(tokens, attention_mask=mask, use_cache=False).logits
        return logits


def without_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Attention has no weights and costs both sides the same, so leaving it out only raises the ratios."""
    mixed = key * value
    shared_by = query.shape[1] // key.shape[1]
    return query + (mixed if shared_by == 1 else mixed.repeat_interleave(shared_by, 1))


def cells(build: Callable[[int], nn.Module], classes: int, shape: tuple[int, ...]) -> list[str]:
    with torch.device("meta"):
        model = build(classes).bfloat16()
        inputs = torch.empty(shape, dtype=torch.long if len(shape) == 2 else torch.bfloat16)
    labels = torch.randperm(shape[0], generator=torch.Generator().manual_seed(0)) % classes
    targets = labels.to("meta")
    with patch.object(F, "scaled_dot_product_attention", without_attention):
        with Ledger() as plain:
            F.cross_entropy(model(inputs).float(), targets).backward()
        model.zero_grad()
        with Ledger() as ours:
            pcngd.backward(model, inputs, targets, groups=labels)
    return [
        f"**{ours.seconds / plain.seconds:.2f}**",
        f"{ours.peak_bytes / plain.peak_bytes:.2f}",
        f"{ours.launches / plain.launches:.1f}",
    ]


def main() -> None:
    base = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    bert = partial(models.from_transformers, "bert", **base, vocab_size=30522)
    resnet = partial(models.from_torchvision, "resnet50", norm_layer=partial(nn.GroupNorm, 32))
    vit = partial(models.from_timm, "vit_base_patch16_224")
    image = (3, 224, 224)
    rows: list[tuple[str, Callable[[int], nn.Module], int, tuple[int, ...]]] = [
        ("BERT-base, 128 tokens", bert, 2, (32, 128)),
        ("BERT-base, 128 tokens", bert, 20, (64, 128)),
        ("BERT-base, 64 tokens", bert, 77, (77, 64)),
        ("Llama-1B, 256 tokens", Decoder, 20, (32, 256)),
        ("ResNet-50 with GroupNorm", resnet, 10, (128, *image)),
        ("ResNet-50 with GroupNorm", resnet, 100, (200, *image)),
        ("ViT-B", vit, 10, (128, *image)),
        ("ViT-B", vit, 100, (100, *image)),
    ]
    header = ["model", "classes", "batch", "estimated time", "estimated memory", "kernel launches"]
    table = [[name, str(classes), str(shape[0]), *cells(build, classes, shape)] for name, build, classes, shape in rows]
    print(markdown(header, table))


if __name__ == "__main__":
    main()
