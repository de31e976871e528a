"""How the per-packet code is compiled, and the two primitives that all of it shares."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from fedlightning.runs.cache import cache_root, code_digest

Function = TypeVar("Function", bound=Callable[..., Any])
Field = tuple[int, int]  # offset and size in bytes

# Every module whose functions or constants end up in a kernel.
KERNEL_MODULES = ("traffic/capture", *(f"traffic/windows/{name}.py" for name in ("flows", "context")))

# Kernels allocate nothing, so they go without reference counts, which would cost more than the decoding.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}

# The multipliers of the SplitMix64 finaliser.
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use. The machine code is kept in `kernel_folder`."""
    # numba notices edits to the function's own file only, but names its cache files after the function.
    function.__qualname__ += "_" + code_digest(*KERNEL_MODULES)[:12]
    folder, numbas_folder = kernel_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder or "")  # read once, as the function is decorated
    try:
        compiled = numba.njit(nogil=True, **_OPTIONS)(function)
        if folder:
            compiled._cache = _QuickCache(function)  # what `cache=True` does, with numba's own class
        return cast(Function, compiled)
    finally:
        numba.config.CACHE_DIR = numbas_folder


class _QuickCache(FunctionCache):
    """Loads machine code without setting up numba's compiler, which takes half of a short command's time."""

    def load_overload(self, sig: object, target_context: object) -> object:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
        return None


@cache
def kernel_folder() -> Path | None:
    """The first place for machine code that this user alone can write to. Without one, each process compiles anew."""
    places: list[Callable[[], str | Path]] = [
        lambda: numba.config.CACHE_DIR or Path(__file__).parent / "__pycache__",
        cache_root,
        tempfile.gettempdir,
    ]
    for place in places:
        with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home
            folder = Path(place()).resolve() / f"fedlightning-kernels-{os.geteuid() if os.name == 'posix' else 0}"
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            if _is_private(folder):
                tempfile.TemporaryFile(dir=folder).close()
                return folder
    return None


def _is_private(folder: Path) -> bool:
    """Whether no other user but root can enter the folder, or put another in its place."""
    if os.name != "posix":  # Windows has access lists in place of modes, and a temporary folder for each user
        return True
    user, status = os.geteuid(), folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != user or status.st_mode & 0o077:
        return False
    return all(
        above.st_uid in (0, user) and (not above.st_mode & 0o022 or above.st_mode & stat.S_ISVTX)
        for above in map(Path.stat, folder.parents)
    )


def inner(function: Function) -> Function:
    """Let kernels call this function. It stays an ordinary one for Python."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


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
