"""pcap and pcapng bytes, in chunks of any size → where each frame lies, with its time and link type."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel, read
from fedlightning.traffic.capture.compression import CUT_OFF, BrokenStream
from fedlightning.traffic.capture.packets import SECOND_NS

MAX_FRAME_BYTES = 1 << 20
MAX_BLOCK_BYTES = 1 << 24
MAX_INTERFACES = 4096
MAX_SECONDS = 1 << 33  # the year 2242; nanoseconds fit 64 bits until 2262
NO_TIME = -1

FRAME = np.dtype([(name, np.int64) for name in ("start", "captured_bytes", "wire_bytes", "time_ns", "link_type")])
INTERFACE = np.dtype([(name, np.int64) for name in ("link_type", "snap_bytes", "ticks_per_second", "offset_seconds")])

# Why a scan stopped.
NEEDS_BYTES, AT_HEADER, AT_DAMAGE = 0, 1, 2

MAGIC_BYTES = 4
PCAP_HEADER_BYTES, PCAP_LINK_TYPE_AT = 24, 20
PCAP_SECONDS, PCAP_TICKS, PCAP_CAPTURED, PCAP_WIRE = (0, 4), (4, 4), (8, 4), (12, 4)
# By magic number: ticks in a second, and bytes of a record's header. The third is Kuznetsov's modified format.
PCAP_KINDS = {0xA1B2C3D4: (10**6, 16), 0xA1B23C4D: (10**9, 16), 0xA1B2CD34: (10**6, 24)}
# What would pass for an empty record: the zeros that a crash leaves, or the header of a file appended with `cat`.
NOT_SECONDS = (0, *PCAP_KINDS)

SECTION_BLOCK, INTERFACE_BLOCK, OLD_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK = 0x0A0D0D0A, 1, 2, 3, 6
BYTE_ORDER_MAGIC = 0x1A2B3C4D
MIN_BLOCK_BYTES, BLOCK_TRAILER_BYTES = 12, 4
BLOCK_TYPE, BLOCK_LENGTH, SECTION_BYTE_ORDER, TRAILER_LENGTH = (0, 4), (4, 4), (8, 4), (-4, 4)
BLOCK_INTERFACE, OLD_BLOCK_INTERFACE, SIMPLE_BLOCK_WIRE = (8, 4), (8, 2), (8, 4)
BLOCK_TICKS_HIGH, BLOCK_TICKS_LOW, BLOCK_CAPTURED, BLOCK_WIRE = (12, 4), (16, 4), (20, 4), (24, 4)
BLOCK_DATA_AT, SIMPLE_BLOCK_DATA_AT, INTERFACE_OPTIONS_AT = 28, 12, 16
END_OF_OPTIONS, RESOLUTION_OPTION, OFFSET_OPTION = 0, 9, 14
BINARY_RESOLUTION = 0x80

DAMAGED = "is damaged"


class NotACapture(Exception):
    """The bytes start as neither format does. The message completes "the file ..."."""


def read_frames(chunks: Iterable[bytes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of bytes and the `FRAME` records that point into them. Raises `BrokenStream` after the last whole frame."""
    container: _Pcap | _Pcapng | None = None
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        if container is None and len(pending) < MAGIC_BYTES:
            continue
        container = container or _recognise(bytes(pending[:MAGIC_BYTES]))
        data, at, stop = np.frombuffer(pending, np.uint8), 0, AT_HEADER
        while stop == AT_HEADER:
            frames = np.empty((len(data) - at) // MIN_BLOCK_BYTES, FRAME)
            count, at, stop = container.scan(data, at, frames)
            if count:
                yield data, frames[:count]
            if stop == AT_DAMAGE:
                raise BrokenStream(DAMAGED)
        del data  # a buffer with a view on it cannot grow
        if at:
            pending = pending[at:]
    if container is None:
        raise NotACapture("is not a pcap or pcapng capture" if pending else "is empty")
    if pending:
        raise BrokenStream(CUT_OFF)


def _recognise(magic: bytes) -> "_Pcap | _Pcapng":
    if int.from_bytes(magic) == SECTION_BLOCK:
        return _Pcapng()
    for big_endian, number in (True, int.from_bytes(magic, "big")), (False, int.from_bytes(magic, "little")):
        if number in PCAP_KINDS:
            return _Pcap(big_endian, *PCAP_KINDS[number])
    raise NotACapture("is not a pcap or pcapng capture")


class _Pcap:
    def __init__(self, big_endian: bool, ticks_per_second: int, record_bytes: int) -> None:
        self._big_endian, self._tick_ns, self._record_bytes = big_endian, SECOND_NS // ticks_per_second, record_bytes
        self._link_type: int | None = None

    def scan(self, data: np.ndarray, at: int, frames: np.ndarray) -> tuple[int, int, int]:
        """Fill `frames` from `data[at:]`; return their count, the first unread byte and why the scan stopped."""
        if self._link_type is None:
            if len(data) < PCAP_HEADER_BYTES:
                return 0, at, NEEDS_BYTES
            (word,) = struct.unpack_from(">I" if self._big_endian else "<I", data.data, PCAP_LINK_TYPE_AT)
            self._link_type, at = word & 0xFFFF, PCAP_HEADER_BYTES  # the upper bits describe the checksum
        count, at, stop = _scan_pcap(data, at, frames, self._big_endian, self._tick_ns, self._record_bytes)
        frames["link_type"][:count] = self._link_type
        return count, at, stop


@kernel
def _scan_pcap(
    data: np.ndarray, at: int, frames: np.ndarray, big_endian: bool, tick_ns: int, record_bytes: int
) -> tuple[int, int, int]:
    count = 0
    while at + record_bytes <= len(data):
        captured, wire = read(data, at, PCAP_CAPTURED, big_endian), read(data, at, PCAP_WIRE, big_endian)
        seconds = read(data, at, PCAP_SECONDS, big_endian)
        if captured > MAX_FRAME_BYTES or (captured | wire == 0 and seconds in NOT_SECONDS):
            return count, at, AT_DAMAGE
        if at + record_bytes + captured > len(data):
            break
        frame = frames[count]
        frame["start"], frame["captured_bytes"], frame["wire_bytes"] = at + record_bytes, captured, wire
        frame["time_ns"] = seconds * SECOND_NS + read(data, at, PCAP_TICKS, big_endian) * tick_ns
        count += 1
        at += record_bytes + captured
    return count, at, NEEDS_BYTES


class _Pcapng:
    def __init__(self) -> None:
        self._big_endian = False
        self._interfaces = np.empty(0, INTERFACE)
        self._time_ns = 0  # a simple packet block has no time, and takes that of the packet before it

    def scan(self, data: np.ndarray, at: int, frames: np.ndarray) -> tuple[int, int, int]:
        """As `_Pcap.scan`. It stops after each block that starts a section or describes an interface."""
        count, at, stop = _scan_pcapng(data, at, frames, self._big_endian, self._interfaces, self._time_ns)
        if count:
            self._time_ns = int(frames[count - 1]["time_ns"])
        if stop != AT_HEADER:
            return count, at, stop
        kind, _, byte_order = struct.unpack_from(">III", data.data, at)
        if kind == SECTION_BLOCK:
            self._big_endian, self._interfaces = byte_order == BYTE_ORDER_MAGIC, np.empty(0, INTERFACE)
        order = ">" if self._big_endian else "<"
        _, length, byte_order = struct.unpack_from(order + "III", data.data, at)
        if kind == SECTION_BLOCK:
            return count, at + length, AT_HEADER if byte_order == BYTE_ORDER_MAGIC else AT_DAMAGE
        interface = _parse_interface(data[at : at + length - BLOCK_TRAILER_BYTES].tobytes(), order)
        if interface is None or len(self._interfaces) == MAX_INTERFACES:
            return count, at, AT_DAMAGE
        self._interfaces = np.append(self._interfaces, np.array(interface, INTERFACE))
        return count, at + length, AT_HEADER


def _parse_interface(block: bytes, order: str) -> tuple[int, int, int, int] | None:
    """The `INTERFACE` fields of a description block; None if it is damaged."""
    ticks_per_second, offset_seconds, at = 10**6, 0, INTERFACE_OPTIONS_AT
    option = struct.Struct(order + "HH")
    try:
        _, _, link_type, _, snap_bytes = struct.unpack_from(order + "IIHHI", block)
        while at < len(block):
            code, size = option.unpack_from(block, at)
            at += option.size
            if code == END_OF_OPTIONS:
                break
            if code == RESOLUTION_OPTION:
                binary, exponent = divmod(struct.unpack_from("B", block, at)[0], BINARY_RESOLUTION)
                ticks_per_second = (2 if binary else 10) ** exponent
            elif code == OFFSET_OPTION:
                (offset_seconds,) = struct.unpack_from(order + "q", block, at)
            at += size + -size % 4
    except struct.error:
        return None
    if ticks_per_second >= 1 << 63 or abs(offset_seconds) > MAX_SECONDS:
        return None
    return link_type, snap_bytes, ticks_per_second, offset_seconds


@kernel
def _scan_pcapng(
    data: np.ndarray, at: int, frames: np.ndarray, big_endian: bool, interfaces: np.ndarray, time_ns: int
) -> tuple[int, int, int]:
    count = 0
    while at + MIN_BLOCK_BYTES <= len(data):
        kind = read(data, at, BLOCK_TYPE, big_endian)
        if kind == SECTION_BLOCK:
            big_endian = read(data, at, SECTION_BYTE_ORDER, True) == BYTE_ORDER_MAGIC
        length = read(data, at, BLOCK_LENGTH, big_endian)
        if length < MIN_BLOCK_BYTES or length > MAX_BLOCK_BYTES or length % 4:
            return count, at, AT_DAMAGE
        if at + length > len(data):
            break
        if read(data, at + length, TRAILER_LENGTH, big_endian) != length:
            return count, at, AT_DAMAGE
        if kind in (SECTION_BLOCK, INTERFACE_BLOCK):
            return count, at, AT_HEADER
        if kind in (PACKET_BLOCK, OLD_PACKET_BLOCK, SIMPLE_PACKET_BLOCK):
            frame = frames[count]
            frame["time_ns"] = time_ns
            if not _read_packet_block(data, at, kind, big_endian, interfaces, frame):
                return count, at, AT_DAMAGE
            if frame["start"] + frame["captured_bytes"] > at + length - BLOCK_TRAILER_BYTES:
                return count, at, AT_DAMAGE
            time_ns = frame["time_ns"]
            count += 1
        at += length
    return count, at, NEEDS_BYTES


@inner
def _read_packet_block(
    data: np.ndarray, at: int, kind: int, big_endian: bool, interfaces: np.ndarray, frame: Any
) -> bool:
    """Fill `frame`; False if the block names an interface that was never described."""
    index = 0
    if kind != SIMPLE_PACKET_BLOCK:
        index = read(data, at, BLOCK_INTERFACE if kind == PACKET_BLOCK else OLD_BLOCK_INTERFACE, big_endian)
    if index >= len(interfaces):
        return False
    interface = interfaces[index]
    frame["link_type"] = interface["link_type"]
    if kind == SIMPLE_PACKET_BLOCK:
        wire, snap = read(data, at, SIMPLE_BLOCK_WIRE, big_endian), interface["snap_bytes"]
        frame["start"], frame["wire_bytes"] = at + SIMPLE_BLOCK_DATA_AT, wire
        frame["captured_bytes"] = snap if 0 < snap < wire else wire
    else:
        frame["start"], frame["wire_bytes"] = at + BLOCK_DATA_AT, read(data, at, BLOCK_WIRE, big_endian)
        frame["captured_bytes"] = read(data, at, BLOCK_CAPTURED, big_endian)
        ticks = read(data, at, BLOCK_TICKS_HIGH, big_endian) << 32 | read(data, at, BLOCK_TICKS_LOW, big_endian)
        frame["time_ns"] = _time_ns(ticks, interface["ticks_per_second"], interface["offset_seconds"])
    return True


@inner
def _time_ns(ticks: int, ticks_per_second: int, offset_seconds: int) -> int:
    """`ticks` holds the 64 bits of an unsigned number."""
    whole = np.uint64(ticks) // np.uint64(ticks_per_second)
    if whole > 2 * MAX_SECONDS or not 0 <= int(np.int64(whole)) + offset_seconds < MAX_SECONDS:
        return NO_TIME
    rest = int(np.int64(np.uint64(ticks) - whole * np.uint64(ticks_per_second)))
    if ticks_per_second % SECOND_NS == 0:
        rest_ns = rest // (ticks_per_second // SECOND_NS)
    elif ticks_per_second <= MAX_SECONDS:  # the product fits 64 bits
        rest_ns = rest * SECOND_NS // ticks_per_second
    else:
        rest_ns = int(rest / ticks_per_second * SECOND_NS)
    return (int(np.int64(whole)) + offset_seconds) * SECOND_NS + rest_ns
