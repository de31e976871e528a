"""What this process is doing, where a watchdog can read it: to name it in a failure, and to tell if it hangs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

WORKING, COMPUTING, WAITING = range(3)


class Heartbeat(ctypes.Structure):
    _fields_ = (
        ("beats", ctypes.c_int64),
        ("round", ctypes.c_int),
        ("kind", ctypes.c_int),
        ("task", ctypes.c_char * 240),
    )

    def __str__(self) -> str:
        task = f"while {self.task.decode(errors='replace') or 'starting'}"
        return f"in round {self.round}, {task}" if self.round else task

    @property
    def waits(self) -> bool:
        return bool(self.kind == WAITING)


current = Heartbeat()  # a supervised process replaces it with one in shared memory


def mark(task: str, computing: bool = False, round_number: int | None = None) -> None:
    """A sign of progress. A task that is not `computing` may also sleep, as on a lock, a disk or a compiler."""
    current.task, current.kind = task.encode(errors="replace")[:239], COMPUTING if computing else WORKING
    current.round = current.round if round_number is None else round_number
    current.beats += 1


@contextmanager
def waiting() -> Iterator[None]:
    """For other ranks, which may take as long as they make progress. An error leaves the rank marked as waiting."""
    before, current.kind = current.kind, WAITING
    yield
    current.kind, current.beats = before, current.beats + 1
