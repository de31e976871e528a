"""Many simulated conversations of one kind, advanced in step: each call adds a packet to each of them."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedlightning.synthetic.plant_frames import ACK, FIN, ICMP, PACKET, PSH, SYN, TCP

CLIENT, SERVER = 0, 1
_START_MICROSECONDS = 1_704_096_000 * 1_000_000  # 2024-01-01 08:00 UTC

# A stack's TCP options, from poorest to richest; a connection uses the poorer of its two ends'.
NO_OPTIONS, SEGMENT_SIZE, SCALING, TIMESTAMPS = range(4)
_SYN_OPTIONS = [bytes.fromhex(o) for o in ("", "020405b4", "020405b40103030701010402", "020405b4010303070402080a")]
_LATER_OPTIONS = [b"", b"", b"", bytes.fromhex("0101080a")]

Where = np.ndarray | bool  # the flows that take part in a step


class Stack(NamedTuple):
    """The fingerprint of an operating system or a packet-crafting tool."""

    ttl: int
    dont_fragment: bool
    options: int
    syn_window: int
    scaled_window: int = 0  # the window once scaling is agreed


class Hosts(NamedTuple):
    """Consecutive IPv4 addresses, which take the stacks in turn."""

    first: int
    size: int
    stacks: tuple[Stack, ...]


class Flows:
    """A flow per start time, each from one of `clients` to `port` of one of `servers`.

    Attributes:
        seconds: each flow's clock, which stamps its next packet.
        delay_seconds: how long each flow's other end typically takes to answer.
    """

    def __init__(
        self, rng: np.random.Generator, protocol: int, clients: Hosts, servers: Hosts, port: int, seconds: np.ndarray
    ) -> None:
        count = len(seconds)
        self.rng, self.protocol, self.seconds = rng, protocol, seconds.astype(float)
        self.delay_seconds = self.spread(0.0002, 0.02)
        self._address = np.stack([hosts.first + rng.integers(hosts.size, size=count) for hosts in (clients, servers)])
        self._stack = [
            np.array(hosts.stacks)[address % len(hosts.stacks)]
            for hosts, address in zip((clients, servers), self._address, strict=True)
        ]
        self._port = np.stack([49152 + rng.choice(16384, count, replace=False), np.full(count, port)])
        self._sequence = rng.integers(2**32, size=(2, count))
        self._ip_id = rng.integers(2**16, size=(2, count))
        self._sent: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self.seconds)

    def packets(self) -> np.ndarray:
        return np.concatenate(self._sent)

    def chance(self, probability: float | np.ndarray) -> np.ndarray:
        return self.rng.random(len(self)) < probability

    def spread(self, low: float, high: float) -> np.ndarray:
        """A number per flow, evenly spread over the orders of magnitude."""
        return low * (high / low) ** self.rng.random(len(self))

    def wait(self, seconds: float | np.ndarray, where: Where = True) -> None:
        """Let about this much time pass."""
        self.seconds += where * seconds * self.rng.uniform(0.95, 1.05, len(self))

    def send(self, side: int, payloads: Sequence[bytes] = (), flags: int = 0, where: Where = True) -> None:
        """Add a packet from `side`, with a payload per flow or none. `flags` are TCP's, or the ICMP type."""
        rows = np.flatnonzero(np.broadcast_to(where, len(self)))
        p = np.zeros(len(rows), PACKET)
        p["microseconds"] = _START_MICROSECONDS + np.round(self.seconds[rows] * 1e6).astype(np.int64)
        p["protocol"], p["flags"] = self.protocol, flags
        p["source"], p["destination"] = self._address[side, rows], self._address[1 - side, rows]
        p["source_port"], p["destination_port"] = self._port[side, rows], self._port[1 - side, rows]
        p["ttl"], p["dont_fragment"] = self._stack[side][rows, :2].T
        p["body"] = [payloads[row] for row in rows.tolist()] if payloads else b""
        self._ip_id[side, rows] += 1
        p["ip_id"] = self._ip_id[side, rows] & 0xFFFF
        if self.protocol == TCP:
            self._fill_tcp(p, side, flags, rows)
        elif self.protocol == ICMP:
            self._sequence[CLIENT, rows] += side == CLIENT
            p["source_port"], p["sequence"] = self._port[CLIENT, rows], self._sequence[CLIENT, rows]
        self._sent.append(p)

    def answer(self, side: int, payloads: Sequence[bytes] = (), flags: int = 0, where: Where = True) -> None:
        """`send`, after the flow's delay."""
        self.wait(self.delay_seconds, where)
        self.send(side, payloads, flags, where)

    def connect(self) -> None:
        self.send(CLIENT, flags=SYN)
        self.answer(SERVER, flags=SYN | ACK)
        self.answer(CLIENT, flags=ACK)

    def exchange(self, requests: Sequence[bytes], responses: Sequence[bytes], where: Where = True) -> None:
        self.send(CLIENT, requests, PSH | ACK, where)
        self.answer(SERVER, responses, PSH | ACK, where)

    def close(self, where: Where = True) -> None:
        self.answer(CLIENT, flags=FIN | ACK, where=where)
        self.answer(SERVER, flags=FIN | ACK, where=where)
        self.answer(CLIENT, flags=ACK, where=where)

    def repeat_syn(self, side: int, after_seconds: float, where: Where = True) -> None:
        """Retransmit the SYN or SYN-ACK that `side` sent last."""
        self._sequence[side] -= where
        self.wait(after_seconds, where)
        self.send(side, flags=SYN | ACK if side == SERVER else SYN, where=where)

    def _fill_tcp(self, p: np.ndarray, side: int, flags: int, rows: np.ndarray) -> None:
        offered, syn_window, scaled_window = self._stack[side][rows, 2:].T
        agreed = np.minimum(offered, self._stack[1 - side][rows, 2])
        p["sequence"] = self._sequence[side, rows]
        p["acknowledgement"] = self._sequence[1 - side, rows] if flags & ACK else 0
        self._sequence[side, rows] += np.array([len(body) for body in p["body"]], int) + bool(flags & (SYN | FIN))
        if flags & SYN:
            table, levels = _SYN_OPTIONS, offered if side == CLIENT else np.maximum(agreed, SEGMENT_SIZE)
            p["window"] = syn_window
        else:
            table, levels = _LATER_OPTIONS, agreed
            p["window"] = np.where(agreed >= SCALING, scaled_window, syn_window)
        milliseconds = (p["microseconds"] // 1000 % 2**32).tolist()
        options = [
            table[level] + struct.pack(">II", now, now if flags & ACK else 0) if level == TIMESTAMPS else table[level]
            for level, now in zip(levels.tolist(), milliseconds, strict=True)
        ]
        p["option_bytes"] = [len(option) for option in options]
        p["body"] = [option + body for option, body in zip(options, p["body"], strict=True)]
