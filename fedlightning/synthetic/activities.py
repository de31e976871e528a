"""Simulated traffic towards one host in one slot, as `PACKET` records. Nothing is ever sent.

Stack fingerprints are drawn alike for floods and for harmless traffic, so that they give neither away.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from fedlightning.traffic.capture.packets import ICMP, NO_PORT, PACKET, SECOND_NS, TCP, TCP_FLAGS, UDP

FIN, SYN, RST, PSH, ACK, URG = TCP_FLAGS.values()
OTHER = 253  # an IP protocol for experiments
_OPENING, _CLOSING = [(0, SYN), (1, SYN | ACK), (0, ACK)], [(0, FIN | ACK), (1, FIN | ACK), (0, ACK)]
UNEQUAL_FLOWS = 40  # more flows of datagrams send unequal amounts, as reflectors do: a third of `requests` on average
_REQUESTS_MADE = 40
_HEADER_BYTES = {TCP: 20, UDP: 8, ICMP: 8, OTHER: 0}


@dataclass(frozen=True)
class Activity:
    """Flows from some sources to one host. Each sends `requests`; the share `answered` of them get replies.

    Attributes:
        seconds: the flows start within this time.
        flow_seconds: how long each lasts.
        flags: of crafted TCP packets; None for a connection.
        opens: whether a connection opens and closes within the slot.
        failing: the share of the flows that are seen only in part.
        fragmented: the chance that datagrams of over 500 bytes come in fragments.
        sent: the share of the requests that is sent, and of the replies, as one ACK may answer many segments. None in
            simulator 1, whose TCP numbers and flags are also cruder.
        repeats: how many packets each stands for. A window holds a flow's first packets, so the rest need only count.
    """

    protocol: int
    flows: int
    sources: int
    requests: int
    answered: float
    seconds: float
    flow_seconds: float
    request_bytes: int
    reply_bytes: int
    flags: int | None = None
    opens: bool = False
    failing: float = 0.0
    fragmented: float = 0.25
    sent: tuple[float, float] | None = None
    repeats: float = 1.0

    def abridged(self) -> "Activity":
        """The same traffic, with no more packets in a flow than a window needs."""
        if self.requests <= _REQUESTS_MADE:
            return self
        return replace(self, requests=_REQUESTS_MADE, repeats=self.requests / _REQUESTS_MADE)


def packets_of(activity: Activity, host: np.ndarray, first_source: int, slot_ns: int, rng: Generator) -> np.ndarray:
    """The activity's packets in the slot that starts at time 0. `host` is a packet to its destination."""
    a, connection = activity, activity.protocol == TCP and activity.flags is None
    request = PSH | ACK if a.flags is None else a.flags
    reply = PSH | ACK if connection else rng.choice([SYN | ACK, RST | ACK]) if request == SYN else RST
    before, after = (_OPENING, _CLOSING[: rng.integers(4)]) if connection and a.opens else ([], [])
    exchanges = np.tile([(0, request), (1, reply)], (max(1, a.requests), 1))
    sides, flags = np.concatenate([np.reshape(before, (-1, 2)), exchanges, np.reshape(after, (-1, 2))]).astype(int).T
    steps, failing = np.arange(len(sides)), rng.random((2, a.flows, 1)) < [[[a.failing / 3]], [[a.failing]]]
    first, last = np.sort(rng.integers(len(steps), size=(2, a.flows, 1)), axis=0)
    seen = (sides == 0) | (rng.random((a.flows, 1)) < a.answered)
    seen &= (steps >= first * failing[0]) & ((steps <= last) | ~failing[1])
    if not connection and a.flows > UNEQUAL_FLOWS:
        seen &= steps // 2 <= a.requests * rng.random((a.flows, 1)) ** 2
    if a.sent:
        seen &= (rng.random(seen.shape) < np.take(a.sent, sides)) | (flags != np.where(sides, reply, request))
    flow, step = np.nonzero(seen)
    replies, p = sides[step] == 1, np.zeros(len(flow), PACKET)

    progress = np.where(step < _REQUESTS_MADE, step / a.repeats, step)
    seconds = rng.uniform(0, a.seconds, a.flows)[flow] + progress / len(steps) * a.flow_seconds
    p["time_ns"] = (seconds * min(SECOND_NS, (slot_ns - 1) / max(seconds.max(initial=0), 1e-9))).astype(np.int64)
    p["ip_version"], p["protocol"], p["scope"] = host["ip_version"], a.protocol, host["scope"]
    source = (first_source + flow % max(1, a.sources)).astype(np.uint64)
    ports = (rng.integers(60_000) + flow) % 60_000 + 1024 if a.protocol in (TCP, UDP) else NO_PORT
    service = rng.integers(1, 1024) if a.protocol in (TCP, UDP) else NO_PORT
    for end, is_host in (("src", replies), ("dst", ~replies)):
        p[f"{end}_high"], p[f"{end}_low"] = host["dst_high"], np.where(is_host, host["dst_low"], source)
        p[f"{end}_port"] = np.where(is_host, service, ports)
    p["broadcast"] = np.where(replies, source & 0xFF == 0xFF, host["broadcast"])  # the sources' subnets are /24

    payload = np.where(replies, a.reply_bytes, a.request_bytes)
    if rng.random() < 0.4:
        payload = (payload * rng.uniform(0.3, 1, len(p))).round().astype(int)
    header = np.full(len(p), _HEADER_BYTES[a.protocol])
    if a.protocol == TCP:
        payload *= (flags[step] == PSH | ACK) | (not connection)
        header += np.where(flags[step] & SYN, rng.choice([0, 0, 4, 8, 12, 20, 24]), rng.choice([0, 0, 12]))
        _fill_tcp(p, flags[step], payload, header, replies, step, rng)
        if a.sent and connection:
            _number_connection(p, a, replies, step - len(before), rng)
        elif a.sent:
            _number_crafted(p, replies, rng)
    elif a.protocol == UDP:
        p["udp_length"] = header + payload
    elif a.protocol == ICMP:
        p["icmp_type"] = np.where(replies, 0, rng.choice([8, 8, 8, 0, 3, 11]))
    p["ip_length"], p["ip_flags"] = 20 + header + payload, 2 * rng.integers(2, size=2)[sides[step]]
    if a.protocol != TCP and a.request_bytes > 500 and rng.random() < a.fragmented:
        later = (step // 2 + flow) % 3 > 0
        p["ip_flags"], p["fragment_offset"], p["udp_length"] = ~later, 1480 * later, p["udp_length"] * ~later
    return p


def _fill_tcp(
    p: np.ndarray,
    flags: np.ndarray,
    payload: np.ndarray,
    header: np.ndarray,
    replies: np.ndarray,
    step: np.ndarray,
    rng: Generator,
) -> None:
    p["tcp_flags"], p["tcp_payload_length"], p["tcp_header_length"] = flags, payload, header
    usual = rng.choice([0, 229, 512, 1024, 5840, 8192, 14600, 29200, 64240, 65535, *rng.integers(1 << 16, size=4)], 2)
    p["tcp_window"] = rng.integers(1 << 16, size=len(p)) if rng.random() < 0.1 else usual[replies.astype(int)]
    p["tcp_sequence"], p["tcp_acknowledgement"] = step // 2 * payload, (step + 1) // 2 * payload
    if rng.random() < 0.25:
        modbus = (payload >= 8) & (payload <= 260)
        p["modbus_length"], p["modbus_transaction"] = (
            (payload - 6) * modbus,
            (rng.integers(1 << 15) + step // 2) * modbus,
        )
        p["modbus_unit"], p["modbus_function"] = rng.choice([0, 1, 255]) * modbus, rng.integers(1, 17) * modbus


def _number_connection(p: np.ndarray, a: Activity, replies: np.ndarray, step: np.ndarray, rng: Generator) -> None:
    """Each end counts the bytes that it has sent and received. Only some data are pushed, and no bare ACK is."""
    shares = a.sent or (1, 1)
    requested, replied = np.clip([(step + 1) // 2, step // 2], 0, a.requests)
    again = rng.poisson(rng.choice([0, 0, 0, 0.7]), (2, len(p)))  # on a lossy path, segments are sent again
    client = (np.ceil(requested * shares[0]).astype(int) - again[0]) * a.request_bytes + (step >= -1)
    server = (np.ceil(replied * shares[1]).astype(int) - again[1]) * a.reply_bytes + (step >= 0)
    p["tcp_sequence"], p["tcp_acknowledgement"] = np.where(replies, [server, client], [client, server]) % (1 << 32)
    pushed = (p["tcp_payload_length"] > 0) & (rng.random(len(p)) < rng.choice([1, 1, 0.2]))
    p["tcp_flags"][(p["tcp_flags"] == PSH | ACK) & ~pushed] = ACK


def _number_crafted(p: np.ndarray, replies: np.ndarray, rng: Generator) -> None:
    """A tool repeats its numbers, or draws them anew for each packet."""
    for field in ("tcp_sequence", "tcp_acknowledgement"):
        p[field] = rng.integers(1 << 32, size=len(p)) * (rng.random() < 0.5) * (~replies | (rng.random() < 0.5))
