"""Worker processes, for a run's ranks and a sweep's runs. None outlives the one that started it.

Unlike in the standard pools, a worker that dies or hangs takes only its own task along.
"""

import copyreg
import ctypes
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
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import psutil
import torch

from fedlightning.display import console
from fedlightning.errors import RunFailed, UserError
from fedlightning.simulation.watchdog import TICK_SECONDS, Watchdog
from fedlightning.training import heartbeat

log = logging.getLogger("fedlightning")

Task = Callable[[int], object]  # it gets its worker's number
_GRACE_SECONDS = 3  # for the rank that really failed to be seen first
_PR_SET_PDEATHSIG = 1


def run_tasks(
    tasks: Mapping[str, Task], workers: int, threads: int, timeout_seconds: float | None = None
) -> Generator[tuple[str, Exception | None]]:
    """Do the tasks in order, each on the first free worker. Gives each one's name as it ends, and its failure."""
    waiting, busy = deque(tasks), dict[_Worker, str]()
    idle = deque[_Worker]()
    try:
        idle.extend(_Worker(tasks, number, threads, timeout_seconds) for number in range(min(workers, len(tasks))))
        while waiting or busy:
            while waiting and idle:
                worker = idle.popleft()
                busy[worker] = waiting.popleft()
                worker.pipe.send(busy[worker])
            ready = wait([worker.pipe for worker in busy], TICK_SECONDS)
            for worker, name in list(busy.items()):
                if worker.pipe in ready or worker.process.exitcode is not None:
                    failure = worker.outcome(name)
                elif how := worker.watchdog.hangs():
                    failure = RunFailed(f"{name} {how}.")
                    worker.kill()
                else:
                    continue
                yield name, failure
                del busy[worker]
                if worker.process.is_alive():
                    idle.append(worker)
                elif waiting:
                    idle.append(_Worker(tasks, worker.number, threads, timeout_seconds))
        for worker in idle:  # lets the threads of a user's logger finish
            with suppress(ConnectionError):
                worker.pipe.send(None)
        for worker in idle:
            worker.process.join()
    finally:
        for worker in (*idle, *busy):
            worker.kill()


class _Worker:
    def __init__(self, tasks: Mapping[str, Task], number: int, threads: int, timeout_seconds: float | None) -> None:
        # Forking saves seconds of imports, but is not safe beside CUDA or on macOS. A forked process must also keep
        # to one thread: OpenMP would wait for ever for its parent's.
        forks = sys.platform == "linux" and threads == 1 and not torch.cuda.device_count()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self.number, self.heartbeat, (self.pipe, theirs) = number, context.RawValue(heartbeat.Heartbeat), context.Pipe()
        arguments = _ByValue(tasks), number, threads, self.heartbeat, theirs, log.getEffectiveLevel()
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()
        self.watchdog = Watchdog(self.heartbeat, self.process.pid, timeout_seconds)

    def outcome(self, name: str) -> Exception | None:
        with suppress(EOFError, ConnectionError):
            if self.pipe.poll():
                return self.pipe.recv()
        self.process.join()
        status = self.process.exitcode
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
        return RunFailed(f"{name} {how} {self.heartbeat}.{hint}")

    def kill(self) -> None:
        """With any compiler or worker that it started."""
        if self.process.is_alive():
            with suppress(psutil.Error):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
            self.process.kill()
        self.process.join()


def _serve(
    tasks: Mapping[str, Task], number: int, threads: int, beat: heartbeat.Heartbeat, pipe: Connection, level: int
) -> None:
    _follow_parent()
    torch.set_num_threads(threads)
    heartbeat.current = beat
    if not log.hasHandlers():  # a spawned process starts without any
        log.addHandler(console())
        log.setLevel(level)
    while (name := pipe.recv()) is not None:
        failure: Exception | None = None
        try:
            heartbeat.mark("starting", round_number=0)
            tasks[name](number)
        except (UserError, RunFailed) as error:
            failure = error
        except OSError as error:
            failure = UserError(f"{name} failed {beat}: {error}")
        except Exception as error:
            if beat.waits:
                time.sleep(_GRACE_SECONDS)
            summary = " ".join(f"{type(error).__name__}: {error}".splitlines())
            failure = RunFailed(f"{traceback.format_exc()}{name} failed {beat}: {summary}")
        pipe.send(failure)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent process, and end when it ends, however that happens."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # this also ends a process that is stopped
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent = multiprocessing.parent_process()
    assert parent

    def end_with_it() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_it, daemon=True).start()


class _ByValue(dict[str, Task]):
    """Gives a spawned process a copy. torch would share its tensors' memory, and all ranks would train one model."""

    def __reduce__(self) -> Any:
        content = io.BytesIO()
        pickler = pickle.Pickler(content, protocol=5)
        pickler.dispatch_table = copyreg.dispatch_table | {np.memmap: _by_file}
        pickler.dump(dict(self))
        return pickle.loads, (content.getvalue(),)


def _by_file(array: np.memmap) -> Any:
    """A spawned rank maps the cache's files again, in place of receiving a copy of them."""
    whole = array.filename is not None and not isinstance(array.base, np.ndarray)
    return (np.load, (array.filename, "r")) if whole else np.asarray(array).__reduce__()
