"""The processes of a run on one machine. None outlives the one that started it, and a failed rank ends them all."""

import copyreg
import io
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

import numpy as np
import psutil
import torch

from fedlightning.display import console
from fedlightning.errors import RunFailed, UserError
from fedlightning.simulation import watchdog

log = logging.getLogger("fedlightning")

_GRACE_SECONDS = 3  # for the rank that really failed to be seen first


def start_method(threads: int) -> Literal["fork", "spawn"]:
    """Forking saves each process seconds of imports, but is not safe beside CUDA or on macOS.

    A forked process must also keep to one thread: OpenMP would wait for ever for its parent's.
    """
    return "fork" if sys.platform == "linux" and threads == 1 and not torch.cuda.device_count() else "spawn"


def follow_parent() -> None:
    """Leave Ctrl-C to the parent process, and end when it ends, however that happens."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    parent = multiprocessing.parent_process()
    assert parent

    def end_with_it() -> None:  # where the kernel does not, as on macOS
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_it, daemon=True).start()


def end(process: Any) -> None:
    """Kill the process, with any compiler or worker that it started."""
    if process.is_alive():
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
    process.join()


def supervise(function: Callable[[int], None], ranks: int, threads: int, timeout_seconds: float | None) -> None:
    """Call the function with each rank's number, in a process of its own, and wait for all."""
    context: Any = multiprocessing.get_context(start_method(threads))
    running: dict[int, tuple[Any, Connection, watchdog.Watch]] = {}
    try:
        for rank in range(ranks):
            shared, (ours, theirs) = context.RawValue(watchdog.Pulse), context.Pipe(duplex=False)
            process = context.Process(
                target=_run_rank, args=(_ByValue(function), rank, shared, theirs, log.getEffectiveLevel())
            )
            process.start()
            theirs.close()
            running[rank] = process, ours, watchdog.Watch(shared, process.pid, timeout_seconds)
        while running:
            ready = wait([pipe for _, pipe, _ in running.values()], watchdog.TICK_SECONDS)
            for rank, (process, pipe, watch) in list(running.items()):
                if pipe in ready or process.exitcode is not None:
                    _require_success(rank, process, pipe, watch.pulse)
                    process.join()
                    del running[rank]
                elif how := watch.hangs():
                    raise RunFailed(f"Rank {rank} {how}.")
    finally:
        for process, *_ in running.values():
            end(process)


def _require_success(rank: int, process: Any, pipe: Connection, last: watchdog.Pulse) -> None:
    with suppress(EOFError):
        if pipe.poll():
            if (failure := pipe.recv()) is not None:
                raise failure
            return
    process.join()
    how = f"was killed by {signal.Signals(-process.exitcode).name}" if process.exitcode < 0 else "ended early"
    raise RunFailed(f"Rank {rank} {how} {last}." + " It may have run out of memory." * (process.exitcode == -9))


def _run_rank(function: Callable[[int], None], rank: int, shared: watchdog.Pulse, pipe: Connection, level: int) -> None:
    follow_parent()
    watchdog.own = shared
    if not log.hasHandlers():  # a spawned process starts without any
        log.addHandler(console())
        log.setLevel(level)
    try:
        function(rank)
        pipe.send(None)
    except (UserError, OSError) as error:
        pipe.send(UserError(str(error) if isinstance(error, UserError) else f"Rank {rank} failed {shared}: {error}"))
    except Exception:
        time.sleep(_GRACE_SECONDS * shared.waits)
        pipe.send(RunFailed(f"{traceback.format_exc()}Rank {rank} failed {shared}."))


class _ByValue:
    """Gives a spawned process a copy. torch would share its tensors' memory, and all ranks would train one model."""

    def __init__(self, function: Callable[[int], None]) -> None:
        self.function = function

    def __call__(self, rank: int) -> None:
        self.function(rank)

    def __reduce__(self) -> Any:
        content = io.BytesIO()
        pickler = pickle.Pickler(content, protocol=5)
        pickler.dispatch_table = copyreg.dispatch_table | {np.memmap: _by_file}
        pickler.dump(self.function)
        return pickle.loads, (content.getvalue(),)


def _by_file(array: np.memmap) -> Any:
    """A spawned rank maps the cache's files again, in place of receiving a copy of them."""
    whole = array.filename is not None and not isinstance(array.base, np.ndarray)
    return (np.load, (array.filename, "r")) if whole else np.asarray(array).__reduce__()
