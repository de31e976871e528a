"""The record of one decoded packet, and the reasons for which a packet is not used."""

from datetime import UTC, datetime, timedelta
from enum import IntEnum
from ipaddress import IPv6Address
from typing import Any

import numpy as np

SECOND_NS, MILLISECOND_NS = 1_000_000_000, 1_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NO_PORT = -1

ICMP, TCP, UDP, ICMPV6 = 1, 6, 17, 58
TCP_FLAGS = {"fin": 1, "syn": 2, "rst": 4, "psh": 8, "ack": 16, "urg": 32}
PROTOCOLS = {
    "icmp": ICMP,
    "igmp": 2,
    "tcp": TCP,
    "udp": UDP,
    "gre": 47,
    "esp": 50,
    "ah": 51,
    "icmpv6": ICMPV6,
    "ospf": 89,
    "vrrp": 112,
    "sctp": 132,
}


class Skip(IntEnum):
    """Why a packet is not used. People see the name in lower case."""

    NONE = 0
    NOT_IP = 1
    DUPLICATE = 2
    TRUNCATED = 3
    MALFORMED = 4
    UNKNOWN_LINK_TYPE = 5
    BAD_TIME = 6
    TUNNEL_TOO_DEEP = 7
    TUNNEL_FRAGMENT = 8
    TOO_MANY_FLOWS = 9
    UNKNOWN_ENCAPSULATION = 10
    NO_PACKET = 11  # a block that only takes up a frame number, and is not counted


# Packets that may hide an attack. The others that are skipped are harmless, as ARP is, or have been used once already.
UNREADABLE = (
    Skip.TRUNCATED,
    Skip.MALFORMED,
    Skip.UNKNOWN_LINK_TYPE,
    Skip.BAD_TIME,
    Skip.TUNNEL_TOO_DEEP,
    Skip.UNKNOWN_ENCAPSULATION,
)


# The innermost IP packet of a frame. A field of a header that the packet lacks is 0, and a port `NO_PORT`.
# A frame without IP is skipped as `NOT_IP`, and has `ip_version` 0. Its MAC addresses are the low halves, and the high
# ones are an ARP request's IPv4 addresses. Its EtherType is `dst_port`, its APPID or PROFINET frame id `src_port`, and
# its size `ip_length`.
PACKET = np.dtype(
    [
        ("time_ns", np.int64),  # on the capture's timeline, which is the timestamp unless clocks disagree
        ("src_high", np.uint64),  # an address as two halves; IPv4 uses the low one
        ("src_low", np.uint64),
        ("dst_high", np.uint64),
        ("dst_low", np.uint64),
        ("scope", np.uint64),  # hash of the VLAN stack and tunnel ids
        ("content", np.uint64),  # hash of the scope and the IP packet's bytes
        ("datagram", np.uint64),  # hash that the fragments of one datagram share; 0 if not fragmented
        ("carrier", np.uint64),  # `datagram` of the tunnel packet around this one
        ("flow", np.uint64),  # hash of the scope and the 5-tuple, equal in both directions
        ("shift_ns", np.int64),  # `time_ns` minus the timestamp in the file
        ("src_port", np.int32),
        ("dst_port", np.int32),
        ("ip_length", np.uint32),
        ("tcp_payload_length", np.uint32),
        ("tcp_sequence", np.uint32),
        ("tcp_acknowledgement", np.uint32),
        ("fragment_offset", np.uint16),  # bytes
        ("tcp_flags", np.uint16),
        ("tcp_window", np.uint16),
        ("udp_length", np.uint16),
        ("modbus_length", np.uint16),
        ("modbus_transaction", np.uint16),
        ("vlan", np.uint16),  # the innermost; 0 is none
        (
            "modbus_request",
            np.uint8,
        ),  # the function asked of a server; of several in one segment, the first that writes
        ("modbus_protocol", np.uint8),  # two bytes on the wire, but 0 in every valid message
        ("modbus_unit", np.uint8),
        ("modbus_function", np.uint8),
        ("ip_version", np.uint8),
        ("ip_flags", np.uint8),
        ("protocol", np.uint8),
        ("tcp_header_length", np.uint8),
        ("icmp_type", np.uint8),
        ("icmp_code", np.uint8),
        ("side", np.uint8),  # which of the flow's two ends sent it
        ("broadcast", np.bool_),  # whether the link layer sent it to every host
        ("skip", np.uint8),
    ],
    align=True,
)


def timestamps_ns(records: Any, time_field: str = "time_ns") -> Any:
    """The times of packets or windows as the file gives them, and as Wireshark shows them."""
    return records[time_field] - records["shift_ns"]


def is_group(records: Any) -> Any:
    """Whether a packet or window, or each of an array's, goes to a multicast or broadcast address.

    A subnet's broadcast address ends in binary ones, but so do some hosts' addresses. The frame tells them apart.
    """
    low = records["dst_low"]
    group_in_ipv4 = (low >> 28 == 0xE) | (low == 0xFFFFFFFF) | (records["broadcast"] & (low & 0b11 == 0b11))
    return np.where(records["ip_version"] == 4, group_in_ipv4, records["dst_high"] >> 56 == 0xFF)


def protocol_name(number: int) -> str:
    return next((name for name, known in PROTOCOLS.items() if known == number), str(number))


def address_text(version: int, high: int, low: int) -> str:
    if version == 0:
        return low.to_bytes(6).hex(":")
    if version == 4:  # several times faster than `IPv4Address`
        return f"{low >> 24}.{low >> 16 & 255}.{low >> 8 & 255}.{low & 255}"
    return str(IPv6Address(high << 64 | low))


def iso_time(time_ns: int) -> str:
    return (EPOCH + timedelta(microseconds=time_ns // 1000)).isoformat()
