"""Randomness that follows from the seed and a purpose alone, so that no rank count or resume can change it."""

import hashlib
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What random numbers are drawn for. The values are part of every stored run's results."""

    SPLIT = 1
    TRAINING_SAMPLE = 2
    INITIAL_WEIGHTS = 3
    CLIENT_DRAW = 4
    LOCAL_TRAINING = 5
    ADDITIONS = 6
    FAULTS = 7
    PERSONAL_TRAINING = 8
    SEARCH = 9
    IMPORTANCE = 10


def key_of_name(name: str) -> int:
    """What stands for a client in its draws, so that it draws the same alone as among others."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8])


def generator(seed: int, purpose: Purpose, round_number: int = 0, client: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, round_number, client)))


def torch_seed(seed: int, purpose: Purpose, round_number: int = 0, client: int = 0) -> int:
    return int(generator(seed, purpose, round_number, client).integers(2**63))
