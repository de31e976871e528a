"""Reading a folder of rotated captures while it grows."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import IO, NamedTuple, cast

import numpy as np

from fedlightning.compression import SUFFIXES
from fedlightning.display import printable
from fedlightning.errors import UserError
from fedlightning.traffic.capture.containers import FILE_HEADER, SIGNATURE_BYTES
from fedlightning.traffic.capture.finding import files_within, is_hidden, named_as_capture
from fedlightning.traffic.capture.reader import CaptureReader, first_packet, natural_key

POLL_SECONDS, SETTLED_SECONDS = 0.25, 1.0  # a file that has not changed for the second is done, if another waits
_HEAD_BYTES = 4096  # these reach past a pcapng file's header, which is the same in all files of a ring


class Piece(NamedTuple):
    """The frames of a file from `start` up to `end`. `file` tells it by its first packet, whatever it is called."""

    file: str
    start: int
    end: int


class Progress(NamedTuple):
    """How many frames of a file have been read and, once it has ended, its name and size at the time."""

    frames: int
    ended: tuple[str, int] | None = None


class Step(NamedTuple):
    """A batch and where it is from; a file's end; or, with a health `trouble` and its message, something amiss."""

    packets: np.ndarray | None = None
    piece: Piece | None = None
    ended: tuple[str, int] | None = None
    trouble: tuple[str, str] | None = None


@dataclass(frozen=True)
class _Listed:
    path: Path
    first_ns: int
    size: int


class Follower:
    """Reads each file once, the earliest first. Files may be renamed, packed, deleted or rewritten as a ring.

    Attributes:
        present: the files at the last look.
    """

    def __init__(self, folder: Path, reader: CaptureReader, progress: dict[str, Progress], stop: Event) -> None:
        self.present: dict[str, _Listed] = {}
        self._folder, self._reader, self._progress, self._stop = folder, reader, dict(progress), stop
        self._probed: dict[Path, tuple[tuple[int, ...], tuple[str, int] | None]] = {}
        self._troubles: list[tuple[str, str]] = []
        self._complained: set[Path] = set()
        self._looked = -np.inf

    def again(self, pieces: list[Piece]) -> Iterator[Step]:
        """What is left of these pieces."""
        self._look()
        for piece in pieces:
            if piece.file in self.present:
                yield from self._read(piece.file, piece.start, piece.end)

    def steps(self) -> Iterator[Step]:
        """Until `stop` is set."""
        self._look()
        for file, progress in list(self._progress.items()):
            if file not in self.present and not progress.ended:
                self._troubles.append(("gap", "The file that was being read is gone, so its end was never judged."))
                self._progress[file] = Progress(progress.frames, ("", 0))
                yield Step(piece=Piece(file, progress.frames, progress.frames), ended=("", 0))
        while not self._stop.is_set():
            self._look()
            yield from self._reported()
            if not (waiting := self._waiting()):
                self._stop.wait(POLL_SECONDS)
                continue
            for step in self._read(waiting[0], self._progress.get(waiting[0], Progress(0)).frames):
                assert step.piece
                self._progress[step.piece.file] = Progress(step.piece.end, step.ended)
                yield step
                yield from self._reported()

    def _reported(self) -> Iterator[Step]:
        while self._troubles:
            yield Step(trouble=self._troubles.pop(0))

    def _waiting(self) -> list[str]:
        """The files with frames that have not been read: one that was begun, and then the earliest."""
        found = []
        for file, listed in self.present.items():
            ended = self._progress[file].ended if file in self._progress else None
            if not ended or (ended[0] == listed.path.name and listed.size > ended[1]):
                found.append((file not in self._progress, listed.first_ns, natural_key(listed.path.name), file))
        return [file for *_, file in sorted(found)]

    def _read(self, file: str, start: int, end: int | None = None) -> Iterator[Step]:
        path, at = self.present[file].path, start
        try:
            with path.open("rb", buffering=0) as opened:
                if (found := _identify(path)) is None or found[0] != file:  # it has just been rewritten
                    self._looked = -np.inf
                    return
                stream = _Growing(opened, lambda: end is not None or self._is_superseded(file), self._stop)
                for packets in self._reader.read(cast(IO[bytes], stream), printable(path), start, end):
                    yield Step(packets, Piece(file, at, at + len(packets)))
                    at += len(packets)
                if stream.overtaken:
                    self._troubles.append(("gap", f"{printable(path)} was overwritten while it was being read."))
                size = opened.tell()
        except FileNotFoundError:  # renamed, packed or deleted since the last look
            self._looked = -np.inf
            return
        except (OSError, UserError) as error:
            self._troubles.append(("damaged", f"Cannot read {printable(path)}: {error}"))
            size = self.present[file].size if file in self.present else 0
        if end is None and not self._stop.is_set():
            yield Step(piece=Piece(file, at, at), ended=(path.name, size))

    def _is_superseded(self, file: str) -> bool:
        self._look()
        return bool(self._troubles) or any(other != file for other in self._waiting())

    def _look(self) -> None:
        """List the folder, at most every `POLL_SECONDS`. Only files that have changed are opened."""
        if time.monotonic() - self._looked < POLL_SECONDS:
            return
        present, probed = dict[str, _Listed](), {}
        try:
            paths = [path for path in files_within(self._folder) if not is_hidden(path, self._folder)]
            self._complained.discard(self._folder)
        except UserError as error:
            self._complain(self._folder, str(error))
            return
        for path in sorted(paths, key=lambda path: path.suffix in SUFFIXES):  # a packed copy may be unfinished
            try:
                status = path.stat()
                version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode
                known = self._probed.get(path)
                probed[path] = known if known and known[0] == version else (version, self._probe(path, status))
            except OSError:
                continue
            if found := probed[path][1]:
                present.setdefault(found[0], _Listed(path, found[1], status.st_size))
        for file in self.present.keys() - present.keys() - self._progress.keys():
            if not any(each.path.name.startswith(self.present[file].path.name + ".") for each in present.values()):
                self._troubles.append(("gap", f"{printable(self.present[file].path)} went before it was read."))
        self._complained &= {self._folder, *paths}
        self._progress = without_gone(self._progress, present)
        self.present, self._probed, self._looked = present, probed, time.monotonic()

    def _probe(self, path: Path, status: os.stat_result) -> tuple[str, int] | None:
        try:
            found = _identify(path) if path.is_file() else None
        except UserError as error:
            if path.exists():
                self._complain(path, str(error))
            return None
        if found is None and named_as_capture(path) and not _may_yet_hold_packets(path, status.st_size):
            self._complain(path, f"{printable(path)} is no capture that can be read.")
        return found

    def _complain(self, path: Path, message: str) -> None:
        if path not in self._complained:
            self._complained.add(path)
            self._troubles.append(("damaged", message))


def without_gone(progress: dict[str, Progress], present: dict[str, _Listed]) -> dict[str, Progress]:
    """Forget the files that are gone, but for the last thousand. An empty folder may be a disk that is not mounted."""
    old = set(list(progress)[:-1000]) if present else set()
    return {file: each for file, each in progress.items() if file in present or file not in old}


def _may_yet_hold_packets(path: Path, size: int) -> bool:
    """Whether a file without a packet is the start of a capture, or of a packed one."""
    with path.open("rb") as file:
        return path.suffix in SUFFIXES or size < SIGNATURE_BYTES or bool(FILE_HEADER.match(file.read(SIGNATURE_BYTES)))


def _identify(path: Path) -> tuple[str, int] | None:
    """A name for the file's content, and its first time; None if it has no packet yet."""
    found = first_packet(path)
    return None if found is None else (f"{found[0]}-{zlib.crc32(found[1]):08x}", found[0])


class _Growing:
    """A file as a stream that waits at its end, until it is done.

    Attributes:
        overtaken: whether it was rewritten before all that it had held was read.
    """

    def __init__(self, file: IO[bytes], is_superseded: Callable[[], bool], stop: Event) -> None:
        self._file, self._is_superseded, self._stop, self.overtaken = file, is_superseded, stop, False
        self._head, self._at_end = os.pread(file.fileno(), _HEAD_BYTES, 0), False

    def read(self, size: int) -> bytes:
        reached_end = time.monotonic()
        while not self._stop.is_set():
            superseded = self._is_superseded()
            data = self._file.read(size)
            if os.pread(self._file.fileno(), len(self._head), 0) != self._head:
                self.overtaken = not self._at_end
                return b""
            self._at_end = len(data) < size
            unchanged = max(time.time() - os.fstat(self._file.fileno()).st_mtime, time.monotonic() - reached_end)
            if data or (superseded and unchanged >= SETTLED_SECONDS):
                return data
            self._stop.wait(POLL_SECONDS)
        return b""

    def falls_idle(self) -> bool:
        return self._at_end
