"""pcap and pcapng bytes, in chunks of any size → where each frame lies, with its time and link type.

A stream may hold several files, as when tcpdump is restarted. After damage, reading goes on at the next record or file.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedlightning.compression import CUT_OFF, Fault
from fedlightning.traffic.capture import pcap, pcapng
from fedlightning.traffic.capture.frames import AT_DAMAGE, AT_HEADER, FRAME, MIN_RECORD_BYTES, NEEDS_BYTES

DAMAGED = Fault("is damaged")
FILE_HEADER = re.compile(b"|".join([*pcap.SIGNATURES, *pcapng.SIGNATURES]), re.DOTALL)
MAGIC_BYTES, SIGNATURE_BYTES = 4, 12
# A record that was cut off takes the start of the next file for its own end, which shows a record or two later.
LOOK_BACK_BYTES = 1 << 14


class NotACapture(Exception):
    """The bytes start as neither format does. The message completes "the file ..."."""


class EmptyFile(NotACapture):
    """There are no bytes at all."""


class Frames(NamedTuple):
    """Bytes, and the `FRAME` records that point into them."""

    data: np.ndarray
    records: np.ndarray


def read_frames(chunks: Iterable[bytes | Fault]) -> Iterator[Frames | Fault]:
    """The whole frames, and the faults between them, those of `chunks` too."""
    scanner = _Scanner()
    for chunk in chunks:
        if isinstance(chunk, Fault):
            yield from scanner.skip_gap()
            yield chunk
        elif chunk:
            yield from scanner.add(chunk)
    yield from scanner.finish()


class _Scanner:
    """Follows a stream through its files and its damage."""

    def __init__(self) -> None:
        self._file: pcap.Pcap | pcapng.Pcapng | None = None
        self._buffer = bytearray()
        self._at = 0  # the first unread byte; before it are up to `LOOK_BACK_BYTES` that have been read
        self._sure_at = 0  # the latest place at which reading started afresh; no search looks back beyond it
        self._at_file_header, self._lost = True, False

    def add(self, chunk: bytes) -> Iterator[Frames | Fault]:
        if self._at or self._file:  # frames may point into the buffer, so it must not grow in place
            dropped = max(self._at - LOOK_BACK_BYTES, 0)
            self._buffer = self._buffer[dropped:]
            self._at, self._sure_at = self._at - dropped, max(self._sure_at - dropped, 0)
        self._buffer += chunk
        yield from self._read(at_end=False)

    def skip_gap(self) -> Iterator[Frames | Fault]:
        """Bytes are missing here, so the next ones do not continue the last record."""
        yield from self._read(at_end=True)
        self._at = len(self._buffer)
        self._at_file_header, self._lost = False, True

    def finish(self) -> Iterator[Frames | Fault]:
        if self._file is None and not self._lost and len(self._buffer) < MAGIC_BYTES:
            raise NotACapture("is not a pcap or pcapng capture") if self._buffer else EmptyFile("is empty")
        yield from self._read(at_end=True)
        if self._at < len(self._buffer) and not self._lost:
            yield CUT_OFF

    def _read(self, at_end: bool) -> Iterator[Frames | Fault]:
        while (not self._lost or self._find_way(at_end)) and (not self._at_file_header or self._open_file()):
            assert self._file is not None
            data = np.frombuffer(self._buffer, np.uint8)
            records = np.empty((len(data) - self._at) // MIN_RECORD_BYTES, FRAME)
            count, self._at, stop = self._file.scan(data, self._at, records)
            if count:
                yield Frames(data, records[:count])
            if stop == AT_HEADER:
                self._sure_at = self._at - 1
            elif stop == NEEDS_BYTES and not (at_end and self._holds_more(data)):
                return
            else:
                claimed = self._file.claimed_bytes(data, self._at) if stop == AT_DAMAGE else len(data)
                reach = self._at + claimed + SIGNATURE_BYTES - 1
                if header := self._restart_before(reach):
                    if header.start() != self._at:
                        yield CUT_OFF
                    self._at, self._at_file_header = header.start(), True
                elif reach > len(data) and not at_end:
                    return
                else:
                    self._at, self._lost = self._at + 1, True
                    yield DAMAGED

    def _holds_more(self, data: np.ndarray) -> bool:
        """Whether the unfinished last record is no true one, as it has others inside it or follows a restart."""
        assert self._file is not None
        if self._at == len(data):
            return False
        return self._file.find_record(data, self._at + 1, True)[1] or bool(self._restart_before(len(data)))

    def _restart_before(self, reach: int) -> re.Match[bytes] | None:
        """The header of a further file, if that is what makes the present record impossible."""
        if self._at > self._sure_at and (header := FILE_HEADER.match(self._buffer, self._at)):
            return header
        return FILE_HEADER.search(self._buffer, max(self._at - LOOK_BACK_BYTES, self._sure_at + 1), reach)

    def _open_file(self) -> bool:
        """Read the file header at the present place; False if it has not all arrived."""
        header = bytes(self._buffer[self._at : self._at + pcap.HEADER_BYTES])
        self._sure_at = self._at
        if header.startswith(pcapng.MAGIC):
            self._file = pcapng.Pcapng()
        elif len(header) >= MAGIC_BYTES and not header.startswith(pcap.MAGICS):
            raise NotACapture("is not a pcap or pcapng capture")
        elif len(header) < pcap.HEADER_BYTES:
            return False
        else:
            self._file, self._at = pcap.Pcap(header), self._at + pcap.HEADER_BYTES
        self._at_file_header = False
        return True

    def _find_way(self, at_end: bool) -> bool:
        """Move on to the next record or file header; False if neither has arrived."""
        data = np.frombuffer(self._buffer, np.uint8)
        record_at, found = self._file.find_record(data, self._at, at_end) if self._file else (len(data), False)
        if header := FILE_HEADER.search(self._buffer, self._at, record_at + SIGNATURE_BYTES):
            self._at, self._at_file_header, self._lost = header.start(), True, False
        elif found:
            self._at, self._sure_at, self._lost = record_at, record_at, False
        else:
            self._at = max(self._at, min(record_at, len(data) - SIGNATURE_BYTES))
        return not self._lost
