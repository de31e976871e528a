"""Telling from a rank's heartbeat whether it hangs."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from fedlightning.errors import RunFailed
from fedlightning.training import heartbeat

TICK_SECONDS = 0.5
IDLE_SECONDS = 15  # without progress or processor time, while a rank should be computing


class Watchdog:
    """Looks at a rank once a tick. It counts ticks, so that a suspended machine or job does not seem to hang."""

    def __init__(self, beat: heartbeat.Heartbeat, pid: int, timeout_seconds: float | None) -> None:
        self.heartbeat, self.process, self.timeout_seconds = beat, psutil.Process(pid), timeout_seconds
        self.beats, self.cpu_seconds, self.silent_seconds, self.idle_seconds = -1, 0.0, 0.0, 0.0

    def hangs(self) -> str | None:
        """How the rank hangs, if it does."""
        cpu_seconds, status = sum(self.process.cpu_times()[:2]), self.process.status()
        silent = self.heartbeat.beats == self.beats
        asleep = status == psutil.STATUS_SLEEPING and cpu_seconds - self.cpu_seconds < TICK_SECONDS / 10
        idle = status == psutil.STATUS_STOPPED or (asleep and self.heartbeat.kind == heartbeat.COMPUTING)
        self.beats, self.cpu_seconds = self.heartbeat.beats, cpu_seconds
        self.idle_seconds = self.idle_seconds + TICK_SECONDS if silent and idle else 0.0
        self.silent_seconds = self.silent_seconds + TICK_SECONDS if silent and not self.heartbeat.waits else 0.0
        if self.timeout_seconds and (self.idle_seconds >= IDLE_SECONDS or self.silent_seconds >= self.timeout_seconds):
            return f"hangs {self.heartbeat}: it has made no progress for {self.silent_seconds or IDLE_SECONDS:.0f} s"
        return None


@contextmanager
def watched(rank: int, timeout_seconds: float | None) -> Iterator[None]:
    """Supervise a rank that runs in this process: say where it fails, and interrupt it if it hangs."""
    heartbeat.mark("starting", round_number=0)
    watch, done, verdict = Watchdog(heartbeat.current, os.getpid(), timeout_seconds), threading.Event(), list[str]()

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
        error.add_note(f"Rank {rank} failed {heartbeat.current}.")
        raise
    finally:
        done.set()
        if thread.ident:
            thread.join()
            signal.signal(signal.SIGUSR2, before)
