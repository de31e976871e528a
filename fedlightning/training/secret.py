"""Random numbers for privacy, from OpenSSL's cryptographic generator. They have no seed, and no state is stored."""

import math
import ssl

import numpy as np
import torch
from torch import Tensor


def chosen(count: int, rate: float) -> Tensor:
    """A Poisson sample: the indices below `count`, each taken with at most this chance."""
    return torch.from_numpy(np.flatnonzero(_words(count, np.uint32) < math.floor(rate * 2**32)))


def uniform(*shape: int) -> Tensor:
    """float32, on [0, 1)."""
    return torch.from_numpy((_words(math.prod(shape), np.uint32) >> 8).astype(np.float32) * 2.0**-24).view(shape)


def normal(count: int) -> Tensor:
    """float32, by Box and Muller. A radius takes 63 bits: with 24, the tails would end at 5.8, which adds to δ."""
    pairs = (count + 1) // 2
    small = torch.from_numpy((_words(pairs, np.uint64) >> 1).view(np.int64).astype(np.float32))
    radius, angle = small.add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_(), uniform(pairs).mul_(2 * math.pi)
    return (torch.stack([angle.cos(), angle.sin()]) * radius).view(-1)[:count]


def laplace(count: int) -> np.ndarray:
    """Of scale 1."""
    first, second = -np.log((_words(2 * count, np.uint64) + 0.5) * 2.0**-64).reshape(2, count)
    return first - second


def _words(count: int, dtype: type[np.unsignedinteger]) -> np.ndarray:
    return np.frombuffer(ssl.RAND_bytes(count * np.dtype(dtype).itemsize), dtype)
