"""The TCP, UDP, ICMP and Modbus/TCP fields of a packet."""

from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, read
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, TCP, UDP, Skip

SRC_PORT, DST_PORT = (0, 2), (2, 2)
TCP_SEQUENCE, TCP_ACKNOWLEDGEMENT, TCP_OFFSET_AND_FLAGS, TCP_WINDOW = (4, 4), (8, 4), (12, 2), (14, 2)
TCP_FLAG_BITS, MIN_TCP_HEADER_BYTES = 12, 20
UDP_LENGTH = (4, 2)
ICMP_TYPE, ICMP_CODE = (0, 1), (1, 1)
# A header is good if the last field that we read is there, so a short snap length loses little.
TCP_NEEDED_BYTES, UDP_NEEDED_BYTES, ICMP_NEEDED_BYTES = sum(TCP_WINDOW), sum(UDP_LENGTH), sum(ICMP_CODE)

MODBUS_PORT = 502
MODBUS_TRANSACTION, MODBUS_PROTOCOL, MODBUS_LENGTH = (0, 2), (2, 2), (4, 2)
MODBUS_UNIT, MODBUS_FUNCTION = (6, 1), (7, 1)
MIN_MODBUS_LENGTH, MAX_MODBUS_LENGTH = 2, 254  # the unit id, and a request or response of 1 to 253 bytes
MODBUS_EXCEPTION = 0x80


@inner
def decode_transport(frame: np.ndarray, at: int, end: int, packet: Any) -> Skip:
    """Read the header at `at`. `frame` stops where the IP packet or its captured part does; the packet at `end`."""
    protocol, needed = packet["protocol"], 0
    if protocol in (TCP, UDP):
        packet["src_port"], packet["dst_port"] = read(frame, at, SRC_PORT), read(frame, at, DST_PORT)
    if protocol == TCP:
        needed = TCP_NEEDED_BYTES
        _decode_tcp(frame, at, end, packet)
    elif protocol == UDP:
        needed = UDP_NEEDED_BYTES
        packet["udp_length"] = read(frame, at, UDP_LENGTH)
    elif protocol in (ICMP, ICMPV6):
        needed = ICMP_NEEDED_BYTES
        packet["icmp_type"], packet["icmp_code"] = read(frame, at, ICMP_TYPE), read(frame, at, ICMP_CODE)
    if at + needed > end:
        return Skip.MALFORMED
    return Skip.TRUNCATED if needed and at + needed > len(frame) else Skip.NONE


@inner
def _decode_tcp(frame: np.ndarray, at: int, end: int, packet: Any) -> None:
    word = read(frame, at, TCP_OFFSET_AND_FLAGS)
    header_bytes = (word >> TCP_FLAG_BITS) * 4
    packet["tcp_header_length"], packet["tcp_flags"] = header_bytes, word & (1 << TCP_FLAG_BITS) - 1
    packet["tcp_sequence"] = read(frame, at, TCP_SEQUENCE)
    packet["tcp_acknowledgement"] = read(frame, at, TCP_ACKNOWLEDGEMENT)
    packet["tcp_window"] = read(frame, at, TCP_WINDOW)
    # Floods send impossible header lengths. Such a packet is used, as one without a payload.
    if header_bytes >= MIN_TCP_HEADER_BYTES and at + header_bytes < end:
        packet["tcp_payload_length"] = end - at - header_bytes
        if packet["src_port"] == MODBUS_PORT or packet["dst_port"] == MODBUS_PORT:
            _decode_modbus(frame, at + header_bytes, packet)


@inner
def _decode_modbus(frame: np.ndarray, at: int, packet: Any) -> None:
    """Read the segment's first message, if it starts as the standard says one must."""
    protocol, length = read(frame, at, MODBUS_PROTOCOL), read(frame, at, MODBUS_LENGTH)
    function = read(frame, at, MODBUS_FUNCTION)
    if protocol == 0 and MIN_MODBUS_LENGTH <= length <= MAX_MODBUS_LENGTH and function & ~MODBUS_EXCEPTION:
        packet["modbus_protocol"], packet["modbus_length"], packet["modbus_function"] = protocol, length, function
        packet["modbus_transaction"] = read(frame, at, MODBUS_TRANSACTION)
        packet["modbus_unit"] = read(frame, at, MODBUS_UNIT)
