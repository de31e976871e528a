"""A few hosts' everyday flows in one slot: too quiet for any flood, but each with a stack and a course of its own.

A model that learns a slow attack from one capture needs them, or it takes any short flow of another network for one.
"""

from typing import Any

import numpy as np
from numpy.random import Generator

from fedlightning.synthetic.activities import ACK, FIN, PSH, RST, SYN
from fedlightning.traffic.capture.packets import ICMP, NO_PORT, PACKET, SECOND_NS, TCP, UDP

FLOWS, _HOSTS, _FIRST_HOST = 24, 12, 0xC6336401
_ASKS_FOR_ECN = 0xC0
# A connection's packets: whether the server sends it, its flags, and how often it is there. Datagrams are its data.
_FROM_SERVER, _FLAGS, _CHANCE = map(
    np.array,
    zip(
        *[(0, SYN, 1), (0, SYN, 0.1), (1, SYN | ACK, 1), (0, ACK, 1)],
        *[(0, PSH | ACK, 0.9), (1, ACK, 0.6), (1, PSH | ACK, 0.85), (0, ACK, 0.7)],
        *[(0, PSH | ACK, 0.4), (1, PSH | ACK, 0.4), (0, ACK, 0.4)] * 2,
        *[(0, FIN | ACK, 0.9), (1, ACK, 0.3), (1, FIN | ACK, 0.9), (0, ACK, 0.9), (0, RST, 0.1), (1, RST | ACK, 0.1)],
        strict=True,
    ),
)
_DATA, _CLOSING, _STEPS = 4, 14, len(_FLAGS)


def chatter(rng: Generator, slot_ns: int) -> np.ndarray:
    """`PACKET` records, in the slot that starts at time 0. Many flows are cut short, or seen from one side."""
    shape, steps = (FLOWS, _STEPS), np.arange(_STEPS)

    def each_flow(*choices: Any) -> np.ndarray:
        """[flows, 1]"""
        return np.choose(rng.integers(len(choices), size=(FLOWS, 1)), choices)

    def spread(low: float | np.ndarray, high: float | np.ndarray, size: tuple[int, int] = (FLOWS, 1)) -> np.ndarray:
        return low * (high / low) ** rng.random(size)

    protocol, anywhere = each_flow(*[TCP] * 7, *[UDP] * 3, ICMP), rng.integers(_STEPS, size=(FLOWS, 1))
    tcp, has_data = protocol == TCP, _FLAGS == PSH | ACK
    first = each_flow(0, 0, 0, _DATA, _DATA, _DATA + 1, _CLOSING, anywhere)
    last = np.maximum(first, each_flow(_STEPS, _STEPS, _STEPS, _CLOSING - 1, _CLOSING - 1, first + 1, anywhere))
    seen = np.where(tcp, (steps >= first) & (steps <= last), has_data & (steps <= each_flow(_DATA, _DATA + 2, _STEPS)))
    seen &= (rng.random(shape) < _CHANCE) & (each_flow(0, 1, *[-1] * 10) != _FROM_SERVER)

    def each_end(values: np.ndarray) -> np.ndarray:
        """[flows, 2] → [flows, steps]"""
        return values[:, _FROM_SERVER]

    payload = (spread(each_flow(1, 20, 200), 1460, shape) * has_data).astype(int)
    sent = (payload + (_FLAGS & FIN > 0) + ((_FLAGS & SYN > 0) & (steps != 1))) * (seen | ~has_data)
    client, server = (np.cumsum(own, 1) - own for own in (sent * (1 - _FROM_SERVER), sent * _FROM_SERVER))
    options = np.where(_FLAGS & SYN, each_end(rng.choice([4, 8, 12, 12, 20, 20, 24], (FLOWS, 2))), each_flow(0, 12))
    options += (_FLAGS == ACK) * rng.choice([0, 12, 20, 28], shape) * each_flow(1, *[0] * 9)  # selective ACKs
    header = np.where(tcp, 20 + options, 8)
    unscaled = rng.choice([5840, 8192, 14600, 16384, 28960, 29200, 64240, 65160, 65535], (FLOWS, 2))
    scaled = np.where(
        rng.random((FLOWS, 2)) < 0.2, unscaled, spread(each_flow(20, 200), each_flow(4096, 65535), (FLOWS, 2))
    )
    scaled = np.where(rng.random((FLOWS, 2)) < 0.3, unscaled / 128 * rng.uniform(1, 1.15, (FLOWS, 2)), scaled)  # Linux
    pauses = spread(1e-5, each_flow(1e-3, 0.1, 3)) * each_end(spread(0.01, 1, (FLOWS, 2))) * rng.exponential(size=shape)
    idle = (steps == each_flow(_DATA + 4, _CLOSING, anywhere, _STEPS)) * (steps > first) * rng.uniform(0, 6, (FLOWS, 1))
    seconds = np.cumsum(pauses * seen + idle, 1)
    seconds += np.maximum(slot_ns / SECOND_NS - seconds[:, -1:], 0) * rng.random((FLOWS, 1))
    clients = rng.integers(3, size=(FLOWS, 1))
    hosts = _FIRST_HOST + np.hstack([clients, (clients + rng.integers(1, _HOSTS, size=(FLOWS, 1))) % _HOSTS])
    ports = np.where(protocol == ICMP, NO_PORT, rng.integers(1, 1 << 16, size=(FLOWS, 2)))
    ipv6, icmp_type = rng.random((FLOWS, 1)) < 0.1, each_flow(8, 8, 3, 3, 11)
    fields = {
        "time_ns": np.minimum(seconds * SECOND_NS, slot_ns - 1),
        "ip_version": np.where(ipv6, 6, 4),
        "protocol": protocol,
        "src_low": each_end(hosts),
        "dst_low": each_end(hosts[:, ::-1]),
        "src_port": each_end(ports),
        "dst_port": each_end(ports[:, ::-1]),
        "ip_length": np.where(ipv6, 40, 20) + header + payload,
        "ip_flags": each_end(rng.choice([0, 2, 2], (FLOWS, 2))) * ~ipv6,
        "udp_length": (protocol == UDP) * (header + payload),
        "icmp_type": (protocol == ICMP) * (1 - _FROM_SERVER) * icmp_type,
        "icmp_code": (protocol == ICMP) * (icmp_type == 3) * each_flow(0, 1, 3, 3, 13),
        "tcp_flags": tcp * (_FLAGS | (_FLAGS == SYN) * each_flow(_ASKS_FOR_ECN, *[0] * 7)),
        "tcp_header_length": tcp * header,
        "tcp_payload_length": tcp * payload,
        "tcp_window": tcp * np.where(_FLAGS & SYN, each_end(unscaled), each_end(scaled) * (_FLAGS & RST == 0)),
        "tcp_sequence": tcp * np.where(_FROM_SERVER, server, client),
        "tcp_acknowledgement": tcp * np.where(_FROM_SERVER, client, server),
    }
    packets = np.zeros(seen.sum(), PACKET)
    for name, values in fields.items():
        packets[name] = np.broadcast_to(values, shape)[seen]
    return packets
