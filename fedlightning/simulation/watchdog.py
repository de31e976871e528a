"""What a rank is doing, where a supervisor can read it: to name it when the rank fails, and to tell if it hangs."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from fedlightning.errors import RunFailed

TICK_SECONDS = 0.5
IDLE_SECONDS = 15  # without progress or processor time, while a rank should be computing
_WORKING, _COMPUTING, _WAITING = range(3)


class Pulse(ctypes.Structure):
    _fields_ = (
        ("beats", ctypes.c_int64),
        ("round", ctypes.c_int),
        ("kind", ctypes.c_int),
        ("task", ctypes.c_char * 240),
    )

    def __str__(self) -> str:
        where = f"in round {self.round}, " * (self.round > 0)
        return f"{where}while {self.task.decode(errors='replace') or 'starting'}"

    @property
    def waits(self) -> bool:
        return bool(self.kind == _WAITING)


own = Pulse()  # a supervised rank replaces it with one in shared memory


def mark(task: str, computing: bool = False, round_number: int | None = None) -> None:
    """A sign of progress. A task that is not `computing` may also sleep, as on a lock, a disk or a compiler."""
    own.task, own.kind = task.encode(errors="replace")[:239], _COMPUTING if computing else _WORKING
    own.round = own.round if round_number is None else round_number
    own.beats += 1


@contextmanager
def waiting() -> Iterator[None]:
    """For other ranks, which may take as long as they make progress. An error leaves the rank marked as waiting."""
    before, own.kind = own.kind, _WAITING
    yield
    own.kind, own.beats = before, own.beats + 1


class Watch:
    """Looks at a rank once a tick. It counts ticks, so that a suspended machine or job does not seem to hang."""

    def __init__(self, pulse: Pulse, pid: int, timeout_seconds: float | None) -> None:
        self.pulse, self.process, self.timeout_seconds = pulse, psutil.Process(pid), timeout_seconds
        self.beats, self.cpu_seconds, self.silent_seconds, self.idle_seconds = -1, 0.0, 0.0, 0.0

    def hangs(self) -> str | None:
        """How the rank hangs, if it does."""
        cpu_seconds, status = sum(self.process.cpu_times()[:2]), self.process.status()
        silent = self.pulse.beats == self.beats
        asleep = status == psutil.STATUS_SLEEPING and cpu_seconds - self.cpu_seconds < TICK_SECONDS / 10
        idle = status == psutil.STATUS_STOPPED or (asleep and self.pulse.kind == _COMPUTING)
        self.beats, self.cpu_seconds = self.pulse.beats, cpu_seconds
        self.idle_seconds = (self.idle_seconds + TICK_SECONDS) * (silent and idle)
        self.silent_seconds = (self.silent_seconds + TICK_SECONDS) * (silent and not self.pulse.waits)
        if self.timeout_seconds and (self.idle_seconds >= IDLE_SECONDS or self.silent_seconds >= self.timeout_seconds):
            return f"hangs {self.pulse}: it has made no progress for {self.silent_seconds or IDLE_SECONDS:.0f} s"
        return None


@contextmanager
def watched(rank: int, timeout_seconds: float | None) -> Iterator[None]:
    """Supervise a rank that runs in this process: say where it fails, and interrupt it if it hangs."""
    mark("starting", round_number=0)
    watch, done, verdict = Watch(own, os.getpid(), timeout_seconds), threading.Event(), list[str]()

    def look() -> None:
        while not done.wait(TICK_SECONDS):
            if how := watch.hangs():
                verdict.append(f"Rank {rank} {how}.")
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                return

    def interrupt(*_: Any) -> None:
        if verdict:
            raise RunFailed(verdict[0])

    thread, before = threading.Thread(target=look, daemon=True), None
    if threading.current_thread() is threading.main_thread():  # no other can be interrupted
        before = signal.signal(signal.SIGUSR2, interrupt)
        thread.start()
    try:
        yield
    except Exception as error:
        error.add_note(f"Rank {rank} failed {own}.")
        raise
    finally:
        done.set()
        if thread.ident:
            thread.join()
            signal.signal(signal.SIGUSR2, before)
