"""Finds the frames of a pcap file."""

import re
import struct

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel, read
from fedlightning.traffic.capture.frames import AT_DAMAGE, NEEDS_BYTES
from fedlightning.traffic.capture.packets import SECOND_NS

HEADER_BYTES = 24
SECONDS, TICKS, CAPTURED, WIRE = (0, 4), (4, 4), (8, 4), (12, 4)
# By magic number: ticks in a second, and bytes of a record's header. The third is Kuznetsov's modified format.
KINDS = {0xA1B2C3D4: (10**6, 16), 0xA1B23C4D: (10**9, 16), 0xA1B2CD34: (10**6, 24)}
MAGICS = tuple(struct.pack(order + "I", magic) for magic in KINDS for order in "<>")
# A whole signature, with the version 2.4, for finding a file header among other bytes.
SIGNATURES = [re.escape(struct.pack(order + "IHH", magic, 2, 4)) for magic in KINDS for order in "<>"]
# No record's time: the start of another file's header, in either byte order, or of a pcapng section.
NOT_SECONDS = (*(int.from_bytes(magic) for magic in MAGICS), 0x0A0D0D0A)

MAX_FRAME_BYTES, MAX_USUAL_FRAME_BYTES = 1 << 20, 1 << 16
MIN_FRAME_BYTES, JUMBO_FRAME_BYTES = 14, 9216
EXCESS_BYTES = 64  # some writers leave a pseudo-header out of the length on the wire
DAY_SECONDS, FIRST_LIKELY_SECOND, NO_SECONDS = 86_400, 10**8, -1


class Pcap:
    """The state of reading one file. Misread bytes are told from a record by their lengths and their time."""

    def __init__(self, header: bytes) -> None:
        self._big_endian = int.from_bytes(header[:4], "big") in KINDS
        magic, link_type = struct.unpack(">I16xI" if self._big_endian else "<I16xI", header)
        ticks_per_second, self._record_bytes = KINDS[magic]
        self._tick_ns = SECOND_NS // ticks_per_second
        self._link_type = link_type & 0xFFFF  # the upper bits describe the checksum
        self._last_seconds = NO_SECONDS

    def scan(self, data: np.ndarray, at: int, frames: np.ndarray) -> tuple[int, int, int]:
        """Fill `frames` from `data[at:]`; return their count, the first unread byte and why the scan stopped."""
        count, at, stop, self._last_seconds = _scan(
            data, at, frames, self._big_endian, self._tick_ns, self._record_bytes, self._last_seconds
        )
        frames["link_type"][:count] = self._link_type
        return count, at, stop

    def find_record(self, data: np.ndarray, at: int, at_end: bool) -> tuple[int, bool]:
        """The first place from `at` on where a record may start, and whether one does; if not, more bytes will tell."""
        return _find_record(data, at, at_end, self._big_endian, self._tick_ns, self._record_bytes, self._last_seconds)

    def claimed_bytes(self, data: np.ndarray, at: int) -> int:
        """How much belongs to the impossible record at `at`."""
        return self._record_bytes


@kernel
def _scan(
    data: np.ndarray, at: int, frames: np.ndarray, big_endian: bool, tick_ns: int, record_bytes: int, last_seconds: int
) -> tuple[int, int, int, int]:
    count = 0
    while at + record_bytes <= len(data):
        captured, wire = read(data, at, CAPTURED, big_endian), read(data, at, WIRE, big_endian)
        seconds, ticks = read(data, at, SECONDS, big_endian), read(data, at, TICKS, big_endian)
        far, regular = abs(seconds - last_seconds) > DAY_SECONDS, _is_regular(captured, wire, ticks, tick_ns)
        if far or not regular:
            too_long = captured > (min(wire + EXCESS_BYTES, MAX_FRAME_BYTES) if wire else MAX_USUAL_FRAME_BYTES)
            odd_in_two_ways = far and last_seconds != NO_SECONDS and not regular
            if too_long or odd_in_two_ways or seconds | captured | wire == 0 or seconds in NOT_SECONDS:
                return count, at, AT_DAMAGE, last_seconds
        if at + record_bytes + captured > len(data):
            break
        frame, last_seconds = frames[count], seconds
        frame["start"], frame["captured_bytes"], frame["wire_bytes"] = at + record_bytes, captured, wire
        frame["time_ns"] = seconds * SECOND_NS + ticks * tick_ns
        count += 1
        at += record_bytes + captured
    return count, at, NEEDS_BYTES, last_seconds


@inner
def _is_regular(captured: int, wire: int, ticks: int, tick_ns: int) -> bool:
    # Read four bytes late, every record passes for a truncated one, with its captured length as its ticks.
    if captured != wire and (MIN_FRAME_BYTES <= ticks <= captured or captured > JUMBO_FRAME_BYTES):
        return False
    return 0 < captured <= wire <= MAX_FRAME_BYTES and ticks * tick_ns < SECOND_NS


@kernel
def _find_record(
    data: np.ndarray, at: int, at_end: bool, big_endian: bool, tick_ns: int, record_bytes: int, last_seconds: int
) -> tuple[int, bool]:
    """A regular record with a likely time counts if another follows within a day, or the stream ends with it."""
    while at + record_bytes <= len(data):
        seconds, captured = read(data, at, SECONDS, big_endian), read(data, at, CAPTURED, big_endian)
        likely = seconds >= FIRST_LIKELY_SECOND or abs(seconds - last_seconds) <= DAY_SECONDS
        if likely and captured <= MAX_USUAL_FRAME_BYTES and _is_regular_at(data, at, big_endian, tick_ns):
            second = at + record_bytes + captured
            if second + record_bytes > len(data):
                if not at_end or second == len(data):
                    return at, at_end
            elif abs(read(data, second, SECONDS, big_endian) - seconds) <= DAY_SECONDS and _is_regular_at(
                data, second, big_endian, tick_ns
            ):
                return at, True
        at += 1
    return at, False


@inner
def _is_regular_at(data: np.ndarray, at: int, big_endian: bool, tick_ns: int) -> bool:
    captured, wire = read(data, at, CAPTURED, big_endian), read(data, at, WIRE, big_endian)
    return _is_regular(captured, wire, read(data, at, TICKS, big_endian), tick_ns)
