"""Turns vectors into the bytes that travel, and back. Every count of bytes is the length of such a message.

A codec has `encode` and `decode`. The receiver knows the vector's length and type, so a message holds neither.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Sender = tuple[int, ...]
BUCKET = 512  # numbers that share one scale when quantised


@dataclass(frozen=True)
class TopK:
    """The largest entries, and their indices in ⌈log₂ length⌉ bits each. Biased, so it needs error feedback."""

    fraction: float

    def encode(self, vector: np.ndarray, rng: np.random.Generator) -> bytes:
        kept = kept_of(len(vector), self.fraction)
        # Ranked in fp32: in an fp64 run, rounding errors then do not decide between entries that are equal.
        places = torch.from_numpy(vector).abs().float().topk(kept, sorted=False).indices.numpy()
        return vector[places].tobytes() + pack(places, (len(vector) - 1).bit_length())

    def decode(self, message: bytes, length: int, dtype: np.dtype) -> np.ndarray:
        values = np.frombuffer(message, dtype, kept_of(length, self.fraction))
        places = unpack(message[values.nbytes :], len(values), (length - 1).bit_length())
        vector = np.zeros(length, dtype)
        vector[places] = values
        return vector


@dataclass(frozen=True)
class RandomK:
    """Random entries, scaled so that the mean is correct. Eight bytes of seed stand for their indices."""

    fraction: float

    def encode(self, vector: np.ndarray, rng: np.random.Generator) -> bytes:
        seed = rng.bytes(8)
        return seed + vector[self._places(seed, len(vector))].tobytes()

    def decode(self, message: bytes, length: int, dtype: np.dtype) -> np.ndarray:
        values = np.frombuffer(message[8:], dtype)
        vector = np.zeros(length, dtype)
        vector[self._places(message[:8], length)] = values * (length / len(values))
        return vector

    def _places(self, seed: bytes, length: int) -> np.ndarray:
        rng = np.random.default_rng(int.from_bytes(seed, "little"))
        return rng.choice(length, kept_of(length, self.fraction), replace=False, shuffle=False)


@dataclass(frozen=True)
class Quantised:
    """Rounds at random, without bias, to s levels either side of 0 (Alistarh et al., 2017). The sign is one bit."""

    bits: int

    @property
    def levels(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def encode(self, vector: np.ndarray, rng: np.random.Generator) -> bytes:
        scales = np.maximum.reduceat(np.abs(vector), np.arange(0, len(vector), BUCKET))
        with np.errstate(invalid="ignore"):  # a zero bucket, or a diverged one, is told by its scale
            exact = np.nan_to_num(vector / scales.repeat(BUCKET)[: len(vector)], copy=False) * self.levels
        rounded = np.floor(exact + rng.random(len(vector))).astype(np.int64) + self.levels
        return scales.tobytes() + pack(rounded.clip(0, 2 * self.levels), self.bits)

    def decode(self, message: bytes, length: int, dtype: np.dtype) -> np.ndarray:
        scales = np.frombuffer(message, dtype, math.ceil(length / BUCKET))
        rounded = unpack(message[scales.nbytes :], length, self.bits).astype(dtype) - self.levels
        with np.errstate(invalid="ignore"):
            vector: np.ndarray = rounded * (scales / self.levels).repeat(BUCKET)[:length]
        return vector


def codec_named(name: str) -> TopK | RandomK | Quantised:
    kind, _, value = name.partition(":")
    if kind == "quantize":
        return Quantised(int(value))
    if kind == "topk":
        return TopK(float(value))
    return RandomK(float(value))


def kept_of(length: int, fraction: float) -> int:
    return max(1, math.ceil(round(length * fraction, 6)))


def pack(numbers: np.ndarray, bits: int) -> bytes:
    """One plane of bits after the other."""
    planes = np.empty((bits, len(numbers)), np.uint8)
    for bit in range(bits):
        planes[bit] = (numbers >> bit) & 1
    return np.packbits(planes).tobytes()


def unpack(message: bytes, count: int, bits: int) -> np.ndarray:
    planes = np.unpackbits(np.frombuffer(message, np.uint8), count=bits * count).reshape(bits, count)
    numbers = np.zeros(count, np.uint32)
    for bit, plane in enumerate(planes):
        numbers |= plane.astype(np.uint32) << bit
    return numbers


class Channel:
    """One direction of traffic. A message is a row of bytes; without a codec, the vector's own."""

    def __init__(self, codec: str | None, like: Tensor, tracks: bool = False) -> None:
        """`tracks`: the vectors are differences between a value and the receiver's copy of it.

        What a message leaves out is then part of the next difference, so nothing is fed back. But the noise of an
        unbiased codec would grow from round to round, so each message is scaled to lie nearest to its vector.
        """
        self.codec = codec_named(codec) if codec else None
        self.length = len(like)
        self.dtype = like.dtype
        self.device = like.device
        is_biased = isinstance(self.codec, TopK)
        self.feeds_back = is_biased and not tracks
        self.rescales = tracks and not is_biased
        self.unsent: dict[Sender, Tensor] = {}  # error feedback, by sender
        self.size: int = self.send(like[None], [()], [0]).nbytes  # no codec's size depends on the values
        self.unsent.clear()

    def send(self, vectors: Tensor, senders: Sequence[Sender], key: Sequence[int]) -> Tensor:
        """A sender's random numbers depend on `key` and on the sender alone."""
        if self.codec is None:
            return vectors.contiguous().view(torch.uint8)
        messages = []
        for vector, sender in zip(vectors.cpu(), senders, strict=True):
            meant = vector + self.unsent.get(sender, 0)
            message = self.codec.encode(meant.numpy(), np.random.default_rng([*key, *sender]))
            if self.rescales:
                decoded = self._decoded(message)
                best_scale = (meant.dot(decoded) / decoded.dot(decoded)).nan_to_num(1)
                message = self.codec.encode((best_scale * meant).numpy(), np.random.default_rng([*key, *sender]))
            if self.feeds_back:
                self.unsent[sender] = meant - self._decoded(message)
            messages.append(message)
        return torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).view(len(messages), -1)

    def receive(self, messages: Tensor) -> Tensor:
        if self.codec is None:
            return messages.view(self.dtype).to(self.device)
        return torch.stack([self._decoded(message.tobytes()) for message in messages.numpy()]).to(self.device)

    def _decoded(self, message: bytes) -> Tensor:
        assert self.codec is not None
        return torch.from_numpy(self.codec.decode(message, self.length, np.dtype(f"f{self.dtype.itemsize}")))
