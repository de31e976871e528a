"""Finds the frames of a pcapng file."""

import re
import struct
from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel, read
from fedlightning.traffic.capture.frames import AT_DAMAGE, AT_HEADER, NEEDS_BYTES, NO_PACKET, NO_TIME
from fedlightning.traffic.capture.packets import SECOND_NS

MAX_BLOCK_BYTES, MAX_USUAL_BLOCK_BYTES = 1 << 24, 1 << 17
MAX_INTERFACES = 4096
MAX_SECONDS = 1 << 33  # the year 2242; nanoseconds fit 64 bits until 2262

INTERFACE = np.dtype([(name, np.int64) for name in ("link_type", "snap_bytes", "ticks_per_second", "offset_seconds")])
UNREADABLE_INTERFACE = (0xFFFF, 0, 10**6, 0)  # stands in for a damaged description, so later ones keep their numbers

SECTION_BLOCK, INTERFACE_BLOCK, OLD_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK = 0x0A0D0D0A, 1, 2, 3, 6
BYTE_ORDER_MAGIC = 0x1A2B3C4D
MIN_BLOCK_BYTES, BLOCK_TRAILER_BYTES = 12, 4
BLOCK_TYPE, BLOCK_LENGTH, SECTION_BYTE_ORDER, TRAILER_LENGTH = (0, 4), (4, 4), (8, 4), (-4, 4)
BLOCK_INTERFACE, OLD_BLOCK_INTERFACE, SIMPLE_BLOCK_WIRE = (8, 4), (8, 2), (8, 4)
BLOCK_TICKS_HIGH, BLOCK_TICKS_LOW, BLOCK_CAPTURED, BLOCK_WIRE = (12, 4), (16, 4), (20, 4), (24, 4)
BLOCK_DATA_AT, SIMPLE_BLOCK_DATA_AT, INTERFACE_OPTIONS_AT = 28, 12, 16
END_OF_OPTIONS, RESOLUTION_OPTION, OFFSET_OPTION = 0, 9, 14
BINARY_RESOLUTION = 0x80
# Wireshark gives these a frame number too: systemd's journal, custom blocks and Sysdig's events.
NUMBERED_BLOCKS = (9, 0xBAD, 0x40000BAD, 0x204, 0x216, 0x221)
MAX_BLOCK_TYPE, BLOCK_TYPE_FLAGS = 0xFFFF, 0xC0000000  # the flags mean "do not copy" and "for local use"

MAGIC = struct.pack(">I", SECTION_BLOCK)
SIGNATURES = [re.escape(MAGIC) + b"...." + re.escape(struct.pack(order + "I", BYTE_ORDER_MAGIC)) for order in "<>"]


class Pcapng:
    """The state of reading one file. Its methods are those of `pcap.Pcap`."""

    def __init__(self) -> None:
        self._big_endian = False
        self._interfaces = np.empty(0, INTERFACE)
        self._time_ns = 0  # a simple packet block has no time, and takes that of the packet before it

    def scan(self, data: np.ndarray, at: int, frames: np.ndarray) -> tuple[int, int, int]:
        """It stops after each block that starts a section or describes an interface."""
        count, at, stop = _scan(data, at, frames, self._big_endian, self._interfaces, self._time_ns)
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
            return (count, at + length, AT_HEADER) if byte_order == BYTE_ORDER_MAGIC else (count, at, AT_DAMAGE)
        if len(self._interfaces) >= MAX_INTERFACES:
            return count, at, AT_DAMAGE
        interface = _parse_interface(data[at : at + length - BLOCK_TRAILER_BYTES].tobytes(), order)
        self._interfaces = np.append(self._interfaces, np.array(interface or UNREADABLE_INTERFACE, INTERFACE))
        return (count, at + length, AT_HEADER) if interface else (count, at, AT_DAMAGE)

    def find_record(self, data: np.ndarray, at: int, at_end: bool) -> tuple[int, bool]:
        return _find_block(data, at, at_end, self._big_endian, len(self._interfaces))

    def claimed_bytes(self, data: np.ndarray, at: int) -> int:
        kind, length = struct.unpack_from(">II" if self._big_endian else "<II", data.data, at)
        if kind == INTERFACE_BLOCK:  # scanning it again, with more bytes, would describe a further interface
            return 0
        return int(length) if MIN_BLOCK_BYTES <= length <= len(data) - at else MIN_BLOCK_BYTES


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
def _scan(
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
        if length > MAX_USUAL_BLOCK_BYTES and at + BLOCK_DATA_AT <= len(data):  # or we would wait long for its end
            captured = read(data, at, BLOCK_CAPTURED, big_endian)
            if kind == PACKET_BLOCK and length > captured + MAX_USUAL_BLOCK_BYTES:
                return count, at, AT_DAMAGE
            if kind != SECTION_BLOCK and kind & ~BLOCK_TYPE_FLAGS > MAX_BLOCK_TYPE:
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
        elif kind in NUMBERED_BLOCKS:
            frame = frames[count]
            frame["start"] = frame["captured_bytes"] = frame["wire_bytes"] = 0
            frame["time_ns"], frame["link_type"] = time_ns, NO_PACKET
            count += 1
        at += length
    return count, at, NEEDS_BYTES


@kernel
def _find_block(data: np.ndarray, at: int, at_end: bool, big_endian: bool, interfaces: int) -> tuple[int, bool]:
    """An interface's description, or a packet of a known interface, counts if its two lengths agree."""
    while at + MIN_BLOCK_BYTES <= len(data):
        kind, length = read(data, at, BLOCK_TYPE, big_endian), read(data, at, BLOCK_LENGTH, big_endian)
        known = kind == PACKET_BLOCK and read(data, at, BLOCK_INTERFACE, big_endian) < interfaces
        wanted = known or kind in (OLD_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, INTERFACE_BLOCK)
        if wanted and MIN_BLOCK_BYTES < length <= MAX_USUAL_BLOCK_BYTES and length % 4 == 0:
            if at + length > len(data) and not at_end:
                break
            if read(data, at + length, TRAILER_LENGTH, big_endian) == length:
                return at, True
        at += 1
    return at, False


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
