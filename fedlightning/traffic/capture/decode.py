"""Frames → `PACKET` records of their innermost IP packets, each frame on its own."""

from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel, mix, read
from fedlightning.traffic.capture.frames import NO_PACKET, NO_TIME
from fedlightning.traffic.capture.links import (
    FIRST_BYTE,
    IPV4,
    IPV6,
    NO_TUNNEL,
    UNKNOWN_LINK,
    describe_frame,
    find_ip,
    hides_ip,
    open_link,
    open_tunnel,
)
from fedlightning.traffic.capture.packets import NO_PORT, PACKET, Skip
from fedlightning.traffic.capture.transport import decode_transport

MAX_TUNNEL_DEPTH = 4
WORD_BYTES = 8

IPV4_BYTES, IPV4_LENGTH, IPV4_ID, IPV4_FRAGMENT, IPV4_PROTOCOL = 20, (2, 2), (4, 2), (6, 2), (9, 1)
IPV4_SRC, IPV4_DST = (12, 4), (16, 4)
IPV4_OFFSET_BITS, MORE_FRAGMENTS, FRAGMENT_UNIT_BYTES = 13, 1, 8

IPV6_BYTES, IPV6_PAYLOAD_LENGTH, IPV6_NEXT_HEADER = 40, (4, 2), (6, 1)
IPV6_SRC_HIGH, IPV6_SRC_LOW, IPV6_DST_HIGH, IPV6_DST_LOW = (8, 8), (16, 8), (24, 8), (32, 8)
HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, NO_NEXT_HEADER, DESTINATION_OPTIONS = 0, 43, 44, 51, 59, 60
MIN_EXTENSION_BYTES, EXTENSION_NEXT_HEADER, EXTENSION_LENGTH = 8, (0, 1), (1, 1)
IPV6_FRAGMENT, IPV6_FRAGMENT_ID, IPV6_OFFSET_MASK = (2, 2), (4, 4), 0xFFF8


def decode(data: np.ndarray, frames: np.ndarray, is_modbus: np.ndarray) -> np.ndarray:
    """A record for each `FRAME` of `data`. Its `skip` says whether it is usable; `tracking` fills in its flow.

    `is_modbus` says for each TCP port whether it carries Modbus.
    """
    packets = np.zeros(len(frames), PACKET)
    # The 64-bit word at every byte position, for hashing eight bytes at a time.
    words = np.ndarray(len(data) - WORD_BYTES + 1, "<u8", data, strides=(1,))
    _decode_frames(data, words, frames, is_modbus, packets)
    return packets


@kernel
def _decode_frames(
    data: np.ndarray, words: np.ndarray, frames: np.ndarray, is_modbus: np.ndarray, packets: np.ndarray
) -> None:
    for index in range(len(frames)):
        frame, packet = frames[index], packets[index]
        packet["time_ns"], packet["src_port"], packet["dst_port"] = frame["time_ns"], NO_PORT, NO_PORT
        packet["skip"] = _decode_frame(data, words, frame, is_modbus, packet)


@inner
def _decode_frame(data: np.ndarray, words: np.ndarray, place: Any, is_modbus: np.ndarray, packet: Any) -> Skip:
    if place["link_type"] == NO_PACKET:
        return Skip.NO_PACKET
    if place["time_ns"] == NO_TIME:
        return Skip.BAD_TIME
    start = place["start"]
    frame = data[start : start + place["captured_bytes"]]
    wire_end = place["wire_bytes"] if place["wire_bytes"] > len(frame) else len(frame)
    kind, at = open_link(frame, place["link_type"], packet)
    if kind == UNKNOWN_LINK:
        return Skip.UNKNOWN_LINK_TYPE
    for _ in range(MAX_TUNNEL_DEPTH + 1):
        kind, ip_at, ethernet_at = find_ip(frame, kind, at, packet)
        if ip_at > len(frame):
            return Skip.TRUNCATED
        if kind == IPV4:
            skip, at = _decode_ipv4(frame, ip_at, wire_end, packet)
        elif kind == IPV6:
            skip, at = _decode_ipv6(frame, ip_at, wire_end, packet)
        elif hides_ip(frame, kind, ip_at):
            return Skip.UNKNOWN_ENCAPSULATION
        else:
            describe_frame(frame, place["link_type"], kind, ip_at, ethernet_at, packet)
            packet["ip_length"] = wire_end - max(ethernet_at, 0)
            return Skip.NOT_IP
        if skip != Skip.NONE:
            return skip
        end = ip_at + packet["ip_length"]
        frame = frame[:end]  # without Ethernet's padding and checksum
        kind, inside = (NO_TUNNEL, at) if packet["fragment_offset"] else open_tunnel(frame, at, packet)
        if kind == NO_TUNNEL:
            packet["content"] = _hash_bytes(words, start + ip_at, start + len(frame), packet["scope"])
            return Skip.NONE if packet["fragment_offset"] else decode_transport(frame, at, end, is_modbus, packet)
        if packet["datagram"]:
            packet["carrier"], packet["datagram"] = packet["datagram"], 0
        at, packet["broadcast"] = inside, False
    return Skip.TUNNEL_TOO_DEEP


@inner
def _decode_ipv4(frame: np.ndarray, at: int, wire_end: int, packet: Any) -> tuple[Skip, int]:
    """Returns where the payload starts."""
    if at + IPV4_BYTES > len(frame):
        return Skip.TRUNCATED, at
    first, length = read(frame, at, FIRST_BYTE), read(frame, at, IPV4_LENGTH)
    header_bytes = (first & 0x0F) * 4
    if length == 0:  # left for the network card to fill in, or over 64 KiB
        length = wire_end - at
    if first >> 4 != 4 or header_bytes < IPV4_BYTES or length < header_bytes:
        return Skip.MALFORMED, at
    fragment, protocol = read(frame, at, IPV4_FRAGMENT), read(frame, at, IPV4_PROTOCOL)
    packet["ip_version"], packet["ip_length"], packet["protocol"] = 4, length, protocol
    packet["src_high"], packet["src_low"] = 0, read(frame, at, IPV4_SRC)
    packet["dst_high"], packet["dst_low"] = 0, read(frame, at, IPV4_DST)
    packet["ip_flags"] = fragment >> IPV4_OFFSET_BITS
    packet["fragment_offset"] = (fragment & (1 << IPV4_OFFSET_BITS) - 1) * FRAGMENT_UNIT_BYTES
    _name_datagram(packet, read(frame, at, IPV4_ID) << 8 | protocol)
    return Skip.NONE, at + header_bytes


@inner
def _decode_ipv6(frame: np.ndarray, at: int, wire_end: int, packet: Any) -> tuple[Skip, int]:
    """Returns where the payload starts, after the extension headers."""
    if at + IPV6_BYTES > len(frame):
        return Skip.TRUNCATED, at
    if read(frame, at, FIRST_BYTE) >> 4 != 6:
        return Skip.MALFORMED, at
    length, protocol = IPV6_BYTES + read(frame, at, IPV6_PAYLOAD_LENGTH), read(frame, at, IPV6_NEXT_HEADER)
    if length == IPV6_BYTES and protocol != NO_NEXT_HEADER:  # as in IPv4
        length = wire_end - at
    packet["ip_version"], packet["ip_length"], packet["ip_flags"] = 6, length, 0
    packet["src_high"], packet["src_low"] = read(frame, at, IPV6_SRC_HIGH), read(frame, at, IPV6_SRC_LOW)
    packet["dst_high"], packet["dst_low"] = read(frame, at, IPV6_DST_HIGH), read(frame, at, IPV6_DST_LOW)
    end, at = at + length, at + IPV6_BYTES
    while protocol in (HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, DESTINATION_OPTIONS):
        if at + MIN_EXTENSION_BYTES > end:
            return Skip.MALFORMED, at
        if at + MIN_EXTENSION_BYTES > len(frame):
            return Skip.TRUNCATED, at
        extra_bytes = read(frame, at, EXTENSION_LENGTH) * (4 if protocol == AUTHENTICATION else 8)
        if protocol == FRAGMENT:
            fragment, extra_bytes = read(frame, at, IPV6_FRAGMENT), 0
            packet["ip_flags"], packet["fragment_offset"] = fragment & MORE_FRAGMENTS, fragment & IPV6_OFFSET_MASK
            _name_datagram(packet, read(frame, at, IPV6_FRAGMENT_ID))
        protocol, at = read(frame, at, EXTENSION_NEXT_HEADER), at + MIN_EXTENSION_BYTES + extra_bytes
        if packet["fragment_offset"]:
            break
    packet["protocol"] = protocol
    return Skip.NONE, at


@inner
def _name_datagram(packet: Any, identification: int) -> None:
    if packet["fragment_offset"] or packet["ip_flags"] & MORE_FRAGMENTS:
        sender = mix(mix(mix(packet["scope"], identification), packet["src_high"]), packet["src_low"])
        packet["datagram"] = mix(mix(sender, packet["dst_high"]), packet["dst_low"])


@inner
def _hash_bytes(words: np.ndarray, start: int, end: int, state: Any) -> Any:
    """The range holds an IP header, so it is longer than a word. The last word may overlap the one before it."""
    while start + WORD_BYTES < end:
        state = mix(state, words[start])
        start += WORD_BYTES
    return mix(state, words[end - WORD_BYTES])
