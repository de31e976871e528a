"""Ethernet frames with right lengths and checksums, and the pcap file that holds them. Nothing is ever sent."""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

ICMP, TCP, UDP = 1, 6, 17
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
ECHO_REPLY, ECHO_REQUEST = 0, 8

_NUMBERS = "microseconds protocol source destination ttl dont_fragment ip_id source_port destination_port"
_TRANSPORT_NUMBERS = "flags sequence acknowledgement window option_bytes"

# `body` is all that follows the fixed transport header: TCP options, then the payload. An ICMP echo has its type
# in `flags`, its identifier in `source_port` and its number in `sequence`.
PACKET = np.dtype([*((name, np.int64) for name in f"{_NUMBERS} {_TRANSPORT_NUMBERS}".split()), ("body", object)])

_PCAP_HEADER = struct.pack(">IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)  # big-endian, microseconds, Ethernet
_RECORD_HEADER_BYTES, _ETHERNET_BYTES, _IP_BYTES, _SHORTEST_FRAME_BYTES = 16, 14, 20, 60

Words = list[np.ndarray | int]  # the 16-bit words of a header, each for all packets


def write_pcap(file: Path, batches: Iterable[np.ndarray]) -> None:
    """Write arrays of `PACKET`, merged in order of time."""
    packets = np.concatenate(list(batches))
    packets = packets[np.argsort(packets["microseconds"], kind="stable")]
    records = np.empty(len(packets), object)
    for protocol in np.unique(packets["protocol"]):
        rows = packets["protocol"] == protocol
        records[rows] = _records(packets[rows], protocol)
    file.write_bytes(_PCAP_HEADER + b"".join(records))


def _records(p: np.ndarray, protocol: int) -> list[bytes]:
    transport_bytes = (20 if protocol == TCP else 8) + np.array([len(body) for body in p["body"]])
    frame_bytes = np.maximum(_ETHERNET_BYTES + _IP_BYTES + transport_bytes, _SHORTEST_FRAME_BYTES)
    record = _halves(*np.divmod(p["microseconds"], 1_000_000), frame_bytes, frame_bytes)
    ethernet = [0x0200, *_halves(p["destination"]), 0x0200, *_halves(p["source"]), 0x0800]  # MAC 02:00:<address>
    words = [*record, *ethernet, *_ip_header(p, transport_bytes), *_transport_header(p, protocol, transport_bytes)]
    headers = np.stack(np.broadcast_arrays(*words), axis=1).astype(">u2").view(f"V{2 * len(words)}").ravel()
    return [
        (header + body).ljust(_RECORD_HEADER_BYTES + _SHORTEST_FRAME_BYTES, b"\0")
        for header, body in zip(headers.tolist(), p["body"], strict=True)
    ]


def _ip_header(p: np.ndarray, transport_bytes: np.ndarray) -> Words:
    head = [0x4500, _IP_BYTES + transport_bytes, p["ip_id"], p["dont_fragment"] << 14, p["ttl"] << 8 | p["protocol"]]
    addresses = _halves(p["source"], p["destination"])
    return [*head, _checksum([*head, *addresses]), *addresses]


def _transport_header(p: np.ndarray, protocol: int, transport_bytes: np.ndarray) -> Words:
    # As 2**16 is 1 modulo 0xFFFF, bytes read as one integer have the remainder of the sum of their words.
    body_sum = np.array([(int.from_bytes(body) << len(body) % 2 * 8) % 0xFFFF for body in p["body"]])
    if protocol == ICMP:
        kind, echo = p["flags"] << 8, [p["source_port"], p["sequence"] & 0xFFFF]
        return [kind, _checksum([kind, *echo, body_sum]), *echo]
    ports = [p["source_port"], p["destination_port"]]
    covered = [*_halves(p["source"], p["destination"]), protocol, transport_bytes, *ports, body_sum]
    if protocol == UDP:
        checksum = _checksum([*covered, transport_bytes])
        return [*ports, transport_bytes, np.where(checksum, checksum, 0xFFFF)]  # 0 would mean "no checksum"
    offset_and_flags = (5 + p["option_bytes"] // 4) << 12 | p["flags"]
    rest = [*_halves(p["sequence"], p["acknowledgement"]), offset_and_flags, p["window"]]
    return [*ports, *rest, _checksum([*covered, *rest]), 0]


def _halves(*numbers: np.ndarray) -> Words:
    return [half & 0xFFFF for number in numbers for half in (number >> 16, number)]


def _checksum(words: Words) -> np.ndarray:
    return np.negative(sum(words)) % 0xFFFF
