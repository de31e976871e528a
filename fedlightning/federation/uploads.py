"""Smaller uploads: a client sends the largest entries of its change, in few bits, and keeps the rest for next time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlightning.errors import require
from fedlightning.strategies import ModelState, Update
from fedlightning.strategies.strategy import Memory

_BLOCK = 256  # values that share a scale
_FLOAT_BITS = 32


@dataclass(frozen=True)
class UploadSettings:
    """How a client shrinks its update. What that leaves out is added to its next one (error feedback).

    Args:
        bits: For each value that is sent: 1 to 16, or 32 to send it as it is.
        keep: The share of the values that is sent, the largest first.
    """

    bits: int = _FLOAT_BITS
    keep: float = 1.0

    def __post_init__(self) -> None:
        require(self.bits in (*range(1, 17), _FLOAT_BITS), f"upload.bits is {self.bits}; give 1 to 16, or 32.")
        require(0 < self.keep <= 1, f"upload.keep is {self.keep}; it must be above 0, up to 1.")

    @property
    def compresses(self) -> bool:
        return self != UploadSettings()


class Packed(NamedTuple):
    """`kept` of a vector's values, in `bits` each. Their `places` are a bitmap or a list, whichever is shorter."""

    kept: int
    bits: int
    places: np.ndarray
    values: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, vector: Tensor, settings: UploadSettings) -> "Packed":
        size, bits = len(vector), settings.bits
        kept, places, values = math.ceil(settings.keep * size), np.zeros(0, np.uint8), vector.float().numpy()
        if kept < size:
            taken = np.sort(np.argsort(-np.abs(values), kind="stable")[:kept])
            width, values = _place_bits(kept, size), values[taken]
            places = _pack(taken, width) if width else _pack(np.bincount(taken, minlength=size), 1)
        if bits == _FLOAT_BITS:
            return cls(kept, bits, places, values, np.zeros(0, np.float32))
        starts = np.arange(0, kept, _BLOCK)
        if bits == 1:  # a sign, and the block's mean size
            scales = (np.add.reduceat(np.abs(values), starts) / np.diff(starts, append=kept)).astype(np.float32)
            return cls(kept, bits, places, _pack(values > 0, 1), scales)
        most = 2 ** (bits - 1) - 1
        scales = (np.maximum.reduceat(np.abs(values), starts) / most).astype(np.float32)
        levels = np.rint(values / np.where(scales > 0, scales, 1).repeat(_BLOCK)[:kept]).clip(-most, most)
        return cls(kept, bits, places, _pack(levels + most, bits), scales)

    def unpacked(self, size: int) -> Tensor:
        """Raises `ValueError` or `IndexError` if it does not describe a vector of this size."""
        if not (0 < self.kept <= size and 0 < self.bits <= _FLOAT_BITS):
            raise ValueError(f"{self.kept} of {size} values in {self.bits} bits")
        values, vector = self.values, np.zeros(size, np.float32)
        if self.bits != _FLOAT_BITS:
            codes = _unpack(self.values, self.bits, self.kept)
            levels = 2 * codes - 1 if self.bits == 1 else codes - (2 ** (self.bits - 1) - 1)
            values = levels * self.scales.repeat(_BLOCK)[: self.kept]
        if self.kept == size:
            vector[:] = values
        elif width := _place_bits(self.kept, size):
            vector[_unpack(self.places, width, self.kept)] = values
        else:
            vector[_unpack(self.places, 1, size) > 0] = values
        return torch.from_numpy(vector)

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + self.values.nbytes + self.scales.nbytes


class CompressedUpdate(NamedTuple):
    """`rest` is the update without its weights, its gradient, and the buffers that have not changed."""

    rest: Update
    change: Packed
    gradient: Packed | None

    @property
    def nbytes(self) -> int:
        return self.rest.state.nbytes + self.change.nbytes + (self.gradient.nbytes if self.gradient else 0)


def compress(
    update: Update, start: ModelState, memory: Memory, settings: UploadSettings
) -> tuple[CompressedUpdate, Memory]:
    """What is sent, and the client's next memory. `start` is the model that the server sent."""
    memory = dict(memory)

    def packed(vector: Tensor, key: str) -> Packed:
        owed = vector + memory.get(key, 0.0)
        sent = Packed.of(owed, settings)
        memory[key] = owed - sent.unpacked(len(owed))
        return sent

    change = packed(update.state.weights - start.weights, "unsent change")
    gradient = None if update.gradient is None else packed(update.gradient, "unsent gradient")
    buffers = {name: value for name, value in update.state.buffers.items() if not value.equal(start.buffers[name])}
    rest = update._replace(state=ModelState(torch.zeros(0), buffers), gradient=None)
    return CompressedUpdate(rest, change, gradient), memory


def expanded(sent: Update | CompressedUpdate, start: ModelState) -> Update:
    """As the server takes it."""
    if isinstance(sent, Update):
        return sent
    size = len(start.weights)
    state = ModelState(start.weights + sent.change.unpacked(size), start.buffers | sent.rest.state.buffers)
    return sent.rest._replace(state=state, gradient=sent.gradient.unpacked(size).double() if sent.gradient else None)


def _place_bits(kept: int, size: int) -> int:
    """For each place of a list, or 0 where a bitmap is shorter."""
    width = max(1, (size - 1).bit_length())
    return width if kept * width < size else 0


def _pack(numbers: np.ndarray, bits: int) -> np.ndarray:
    return np.packbits((numbers.astype(np.uint32)[:, None] >> np.arange(bits, dtype=np.uint32) & 1).astype(np.uint8))


def _unpack(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    return np.unpackbits(packed)[: count * bits].reshape(count, bits) @ (1 << np.arange(bits))
