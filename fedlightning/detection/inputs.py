"""Which captures a command is given, and reading one while its windows are scored."""

import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedlightning.dataset import BENIGN
from fedlightning.display import printable
from fedlightning.errors import require
from fedlightning.traffic.capture.reader import CaptureReader, first_time_ns, in_time_order
from fedlightning.traffic.windows.extract import Capture

PIPE = "-"
_TICK_SECONDS = 0.1


def find_captures(inputs: Sequence[str | Path], rotated: bool) -> tuple[list[Capture], list[str]]:
    """The captures, and what to tell the user. A folder holds the rotated files of one."""
    require(bool(inputs), "No capture is given. Name pcap or pcapng files, a folder of them, or - for a pipe.")
    require(PIPE not in map(str, inputs) or len(inputs) == 1, "A pipe (-) must be the only input.")
    groups, notes = [], []
    for path in map(Path, inputs):
        require(str(path) == PIPE or path.exists(), f"{printable(path)} does not exist. Check the path.")
        files = [path]
        if str(path) != PIPE and path.is_dir():
            held = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
            files = [file for file in held if first_time_ns(file) is not None]
            require(bool(files), f"{printable(path)} holds no pcap or pcapng file with packets.")
            notes += [
                f"{printable(file)} is left out: no capture, or an empty one." for file in held if file not in files
            ]
        groups.append((str(path), files))
    if rotated and len(groups) > 1:
        files = list({file.resolve(): file for _, own in groups for file in own}.values())
        groups = [(f"{groups[0][0]} and {len(files) - 1} more", files)]
    return [Capture(tuple(files), BENIGN, name=name) for name, files in groups], notes


def batches_of(capture: Capture, reader: CaptureReader) -> Iterator[np.ndarray]:
    if capture.name != PIPE:
        yield from reader.read_files(in_time_order(capture.files))
        return
    # Unbuffered: a thread that waits in `sys.stdin` holds its lock, and Python could not exit.
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        require(not pipe.isatty(), "- reads a capture from a pipe, as in: tcpdump -U -w - | fedlightning detect DIR -")
        yield from reader.read(pipe, "the pipe")


def in_background(batches: Iterator[np.ndarray]) -> Iterator[np.ndarray | None]:
    """The batches, read by another thread; None whenever none has come for a moment."""
    arrived: queue.Queue[np.ndarray | BaseException] = queue.Queue(4)
    wanted = True

    def hand_over(item: np.ndarray | BaseException) -> None:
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
