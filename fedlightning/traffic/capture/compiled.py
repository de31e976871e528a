"""How the per-packet code is compiled, and the two primitives that all of it shares."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

from fedlightning.runs.cache import code_digest

Function = TypeVar("Function", bound=Callable[..., Any])
Field = tuple[int, int]  # offset and size in bytes

# Every module whose functions or constants end up in a kernel.
KERNEL_MODULES = ("traffic/capture", "traffic/windows/flows.py")

# Kernels allocate nothing, so they go without reference counts, which would cost more than the decoding.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}

# The multipliers of the SplitMix64 finaliser.
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and keep the machine code on disk."""
    # numba notices edits to the function's own file only, but names its cache files after the function.
    function.__qualname__ += "_" + code_digest(*KERNEL_MODULES)[:12]
    return cast(Function, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))


def inner(function: Function) -> Function:
    """Let kernels call this function. It stays an ordinary one for Python."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


@inner
def read(data: np.ndarray, header: int, field: Field, big_endian: bool = True) -> int:
    """A field of the header that starts at `data[header]`; 0 if it lies outside `data`, so no read is out of bounds."""
    start, size = header + field[0], field[1]
    if start < 0 or start + size > len(data):
        return 0
    value, done = 0, 0
    while done < size:
        value = value << 8 | data[start + (done if big_endian else size - 1 - done)]
        done += 1
    return value


@inner
def mix(state: Any, value: Any) -> Any:
    """Fold an integer, or an array of them, into a 64-bit hash."""
    mixed = (np.uint64(state) * _MULTIPLIERS[1] ^ np.uint64(value) ^ _MULTIPLIERS[1]) * _MULTIPLIERS[0]
    mixed = (mixed ^ mixed >> np.uint64(32)) * _MULTIPLIERS[1]
    return mixed ^ mixed >> np.uint64(29)
