"""A long-lived process for each device. Unlike in the standard pools, one that dies takes only its own task along."""

import logging
import multiprocessing
import os
import traceback
from collections import deque
from collections.abc import Callable, Generator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from fedlightning.errors import RunFailed, UserError
from fedlightning.simulation.processes import end, follow_parent, start_method

Task = Callable[[], object]


def run_tasks(tasks: Mapping[str, Task], kind: str, devices: int, threads: int) -> Generator[tuple[str, str | None]]:
    """Do the tasks in order, each on the first free device. Gives each one's name as it ends, and why it failed."""
    waiting = deque(tasks)
    busy: dict[Any, tuple[_Worker, str]] = {}
    idle = [_Worker(kind, device, threads) for device in range(min(devices, len(tasks)))]
    try:
        while waiting or busy:
            while waiting and idle:
                worker, name = idle.pop(), waiting.popleft()
                busy[worker.pipe] = worker, name
                worker.pipe.send(tasks[name])
            worker, name = busy.pop(wait(list(busy))[0])
            try:
                failure = worker.pipe.recv()
            except (EOFError, ConnectionError):
                worker.process.join()
                failure = f"its process ended with status {worker.process.exitcode}; it may have run out of memory"
                worker = _Worker(kind, worker.device, threads)
            idle.append(worker)
            yield name, failure
    finally:
        for worker in [*idle, *(worker for worker, _ in busy.values())]:
            end(worker.process)


class _Worker:
    def __init__(self, kind: str, device: int, threads: int) -> None:
        context: Any = multiprocessing.get_context(start_method(threads))
        self.device, (self.pipe, theirs) = device, context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, kind, device, threads))
        self.process.start()
        theirs.close()


def _serve(pipe: Connection, kind: str, device: int, threads: int) -> None:
    torch.set_num_threads(threads)
    follow_parent()
    logging.getLogger("fedlightning").setLevel(logging.CRITICAL)
    if kind == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device] if visible else str(device)
    while True:
        try:
            pipe.recv()()
            failure = None
        except Exception as error:
            failure = str(error) if isinstance(error, UserError | OSError | RunFailed) else _traced(error)
        pipe.send(failure)


def _traced(error: Exception) -> str:
    """The traceback. Its last line says both what went wrong and where."""
    summary = " ".join("".join(traceback.format_exception_only(error)).splitlines())
    return "".join(traceback.format_tb(error.__traceback__)) + summary
