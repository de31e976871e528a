"""Which captures a command is given, and reading one while its windows are scored."""

import os
import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedlightning.dataset import BENIGN
from fedlightning.errors import UserError, require
from fedlightning.traffic.capture.finding import find_captures
from fedlightning.traffic.capture.packets import PACKET
from fedlightning.traffic.capture.reader import CaptureReader, in_time_order
from fedlightning.traffic.windows.extract import Capture

Batch = TypeVar("Batch")
PIPE = "-"
_TICK_SECONDS = 0.1


def captures_of(inputs: Sequence[str | Path], rotated: bool) -> list[Capture]:
    if PIPE in map(str, inputs):
        require(len(inputs) == 1, "A pipe (-) must be the only input.")
        require(not os.isatty(0), "- reads a capture from a pipe, as in: tcpdump -U -w - | fedlightning detect DIR -")
        return [Capture((Path(PIPE),), BENIGN)]
    return [Capture(files, BENIGN, name=name) for name, files in find_captures(inputs, rotated)]


def batches_of(capture: Capture, reader: CaptureReader) -> Iterator[np.ndarray]:
    """A file that cannot be opened, or is no capture, counts as damage, and the next one is read."""
    if capture.name == PIPE:
        parts = [_read_pipe(reader)]
    else:
        readable = {file: os.access(file, os.R_OK) for file in capture.files}
        files = in_time_order([file for file in readable if readable[file]])
        parts = [reader.read_files([file]) for file in (*files, *(file for file in readable if not readable[file]))]
    for part in parts:
        try:
            yield from part
        except UserError as error:
            reader.damage.append(str(error))
            yield np.empty(0, PACKET)


def _read_pipe(reader: CaptureReader) -> Iterator[np.ndarray]:
    # Unbuffered: a thread that waits in `sys.stdin` holds its lock, and Python could not exit.
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        yield from reader.read(pipe, "the pipe")


def in_background(batches: Iterator[Batch]) -> Iterator[Batch | None]:
    """The batches, read by another thread; None whenever none has come for a moment."""
    arrived: queue.Queue[Batch | BaseException] = queue.Queue(4)
    wanted = True

    def hand_over(item: Batch | BaseException) -> None:
        while wanted:
            try:
                return arrived.put(item, timeout=_TICK_SECONDS)
            except queue.Full:
                continue

    def read() -> None:
        try:
            while wanted:
                hand_over(next(batches))
        except BaseException as error:
            hand_over(error)

    threading.Thread(target=read, daemon=True).start()
    try:
        while True:
            try:
                item = arrived.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                yield None
                continue
            if isinstance(item, StopIteration):
                return
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        wanted = False
