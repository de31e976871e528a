"""The TCP, UDP, ICMP and Modbus/TCP fields of a packet."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedlightning.errors import UserError
from fedlightning.traffic.capture.compiled import inner, read
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, TCP, UDP, Skip

SRC_PORT, DST_PORT = (0, 2), (2, 2)
TCP_SEQUENCE, TCP_ACKNOWLEDGEMENT, TCP_OFFSET_AND_FLAGS, TCP_WINDOW = (4, 4), (8, 4), (12, 2), (14, 2)
TCP_FLAG_BITS, MIN_TCP_HEADER_BYTES = 12, 20
UDP_LENGTH = (4, 2)
ICMP_TYPE, ICMP_CODE = (0, 1), (1, 1)
# An IP packet that ends before the last field that we read is malformed.
TCP_READ_BYTES, UDP_READ_BYTES, ICMP_READ_BYTES = sum(TCP_WINDOW), sum(UDP_LENGTH), sum(ICMP_CODE)
PORTS_BYTES, ICMP_TYPE_BYTES = sum(DST_PORT), sum(ICMP_TYPE)

MODBUS_PORTS = (502,)
PORTS = 1 << 16
MODBUS_TRANSACTION, MODBUS_PROTOCOL, MODBUS_LENGTH = (0, 2), (2, 2), (4, 2)
MODBUS_UNIT, MODBUS_FUNCTION = (6, 1), (7, 1)
MIN_MODBUS_LENGTH, MAX_MODBUS_LENGTH = 2, 254  # the unit id, and a request or response of 1 to 253 bytes
MODBUS_EXCEPTION = 0x80
MODBUS_WRITES = (5, 6, 15, 16, 21, 22, 23)


def port_mask(ports: Sequence[int], setting: str) -> np.ndarray:
    """bool [`PORTS`], true at these ports. `setting` names them in an error."""
    if not isinstance(ports, list | tuple) or not all(type(port) is int and 0 < port < PORTS for port in ports):
        raise UserError(f"{setting} is {ports}; give a list of ports from 1 to {PORTS - 1}, such as [502, 5020].")
    mask = np.zeros(PORTS, bool)
    mask[list(ports)] = True
    return mask


@inner
def decode_transport(frame: np.ndarray, at: int, end: int, is_modbus: np.ndarray, packet: Any) -> Skip:
    """Read the header at `at`. `frame` stops where the IP packet or its captured part does; the packet at `end`.

    A short snap length leaves the packet usable as long as its flow can be told. The fields that are cut off are 0.
    """
    protocol = packet["protocol"]
    if protocol in (TCP, UDP):
        packet["src_port"], packet["dst_port"] = read(frame, at, SRC_PORT), read(frame, at, DST_PORT)
    if protocol == TCP:
        read_bytes, needed_bytes = TCP_READ_BYTES, PORTS_BYTES
        _decode_tcp(frame, at, end, is_modbus, packet)
    elif protocol == UDP:
        read_bytes, needed_bytes = UDP_READ_BYTES, PORTS_BYTES
        packet["udp_length"] = read(frame, at, UDP_LENGTH) if at + read_bytes <= len(frame) else end - at
    elif protocol in (ICMP, ICMPV6):
        read_bytes, needed_bytes = ICMP_READ_BYTES, ICMP_TYPE_BYTES
        packet["icmp_type"], packet["icmp_code"] = read(frame, at, ICMP_TYPE), read(frame, at, ICMP_CODE)
    else:
        return Skip.MALFORMED if at > end else Skip.NONE
    if at + read_bytes > end:
        return Skip.MALFORMED
    return Skip.TRUNCATED if at + needed_bytes > len(frame) else Skip.NONE


@inner
def _decode_tcp(frame: np.ndarray, at: int, end: int, is_modbus: np.ndarray, packet: Any) -> None:
    word = read(frame, at, TCP_OFFSET_AND_FLAGS)
    header_bytes = (word >> TCP_FLAG_BITS) * 4
    packet["tcp_header_length"], packet["tcp_flags"] = header_bytes, word & (1 << TCP_FLAG_BITS) - 1
    packet["tcp_sequence"] = read(frame, at, TCP_SEQUENCE)
    packet["tcp_acknowledgement"] = read(frame, at, TCP_ACKNOWLEDGEMENT)
    packet["tcp_window"] = read(frame, at, TCP_WINDOW)
    # Floods send impossible header lengths. Such a packet is used, as one without a payload.
    if header_bytes >= MIN_TCP_HEADER_BYTES and at + header_bytes < end:
        packet["tcp_payload_length"] = end - at - header_bytes
        if is_modbus[packet["src_port"]] or is_modbus[packet["dst_port"]]:
            _decode_modbus(frame, at + header_bytes, packet)
            if is_modbus[packet["dst_port"]] and packet["modbus_function"]:
                packet["modbus_request"] = _request(frame, at + header_bytes)


@inner
def _decode_modbus(frame: np.ndarray, at: int, packet: Any) -> None:
    """Read the segment's first message, if it starts as the standard says one must."""
    protocol, length = read(frame, at, MODBUS_PROTOCOL), read(frame, at, MODBUS_LENGTH)
    function = read(frame, at, MODBUS_FUNCTION)
    if protocol == 0 and MIN_MODBUS_LENGTH <= length <= MAX_MODBUS_LENGTH and function & ~MODBUS_EXCEPTION:
        packet["modbus_protocol"], packet["modbus_length"], packet["modbus_function"] = protocol, length, function
        packet["modbus_transaction"] = read(frame, at, MODBUS_TRANSACTION)
        packet["modbus_unit"] = read(frame, at, MODBUS_UNIT)


@inner
def _request(frame: np.ndarray, at: int) -> int:
    """The function of the message at `at`, unless a write follows it in the segment, where it would hide."""
    first = function = read(frame, at, MODBUS_FUNCTION)
    while function not in MODBUS_WRITES:
        at += MODBUS_UNIT[0] + read(frame, at, MODBUS_LENGTH)
        if at >= len(frame) or read(frame, at, MODBUS_PROTOCOL):
            return 0 if first & MODBUS_EXCEPTION else first
        function = read(frame, at, MODBUS_FUNCTION)
    return function
