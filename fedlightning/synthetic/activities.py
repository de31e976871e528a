"""Simulated traffic towards one host in one slot, as `PACKET` records. Nothing is ever sent.

Sizes, flags and stack fingerprints are drawn alike for floods and for harmless traffic, so that a model can tell them
apart by volume, pace and shape alone. `harmless` and `flood` thereby define what a flood is.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from fedlightning.traffic.capture.packets import ICMP, NO_PORT, PACKET, SECOND_NS, TCP, TCP_FLAGS, UDP

FIN, SYN, RST, PSH, ACK, URG = TCP_FLAGS.values()
_OTHER = 253  # an IP protocol for experiments
_CRAFTED_FLAGS = (
    SYN,
    SYN,
    SYN,
    SYN,
    SYN | ACK,
    SYN | ACK,
    ACK,
    PSH | ACK,
    RST,
    RST | ACK,
    FIN | ACK,
    FIN | PSH | URG,
    0,
)
_OPENING, _CLOSING = [(0, SYN), (1, SYN | ACK), (0, ACK)], [(0, FIN | ACK), (1, FIN | ACK), (0, ACK)]
_HEADER_BYTES = {TCP: 20, UDP: 8, ICMP: 8, _OTHER: 0}


@dataclass(frozen=True)
class Activity:
    """Flows from some sources to one host. Each sends `requests`; the share `answered` of them get replies.

    Attributes:
        seconds: the flows start within this time.
        flow_seconds: how long each lasts.
        flags: of crafted TCP packets; None for a connection.
        opens: whether a connection opens and closes within the slot.
        failing: the share of the flows that are seen only in part.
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


class Draws:
    """Draws activities for slots of so many seconds. Counts are for ten seconds, and do not shrink with the slot."""

    def __init__(self, rng: Generator, slot_seconds: float) -> None:
        self.rng, self.slot_seconds, self.scale = rng, slot_seconds, max(1, slot_seconds / 10)

    def harmless(self, to_group: bool) -> Activity:
        spread, chance, either = self.spread, self.chance, self.either
        if to_group:  # announcements
            flows = either(spread(1, 600), spread(100, 600))
            sources, requests = spread(1, flows), either(1, spread(1, 1500 / flows))
            return self._datagrams(UDP, flows, sources, requests, 0, self._lasting(flows, 90))
        kind = self.rng.integers(9)
        if kind <= 1:  # a few stray packets, retries or messages
            flows = spread(1, 25)
            requests, answered = either(1, spread(1, 8), spread(1, 200 / flows)), either(0, 0, 1, self.rng.random())
            stray = self._datagrams(self._protocol(), flows, spread(1, flows), requests, answered, self._any_time())
            if (stray.flags or 0) & (SYN | RST):  # a host or two that retry
                return replace(stray, requests=min(requests, 4), sources=min(stray.sources, 2))
            return stray
        if kind == 2:  # a browser, or a few clients
            flows = spread(1, 40)
            return self.talks(flows, spread(1, flows), spread(1, 20), self._any_time())
        if kind == 3:  # a poller that connects anew for each poll
            flows = spread(10, 170 * self.scale)
            return self.talks(flows, spread(1, 4), spread(1, 4), self._lasting(flows, 20))
        if kind == 4:  # a server with many clients
            flows = spread(10, 300 * self.scale)
            server = self.talks(flows, spread(flows / 4, flows), spread(1, 8), self._lasting(flows, 40))
            if server.protocol == TCP and chance(0.4):  # that stay connected
                return replace(server, opens=False, seconds=self._any_time(), flows=2 * flows, sources=2 * flows)
            return server if server.protocol == TCP else replace(server, answered=1)
        if kind == 5:  # readings, each from a new port
            flows = spread(either(20, 100), 550 * self.scale)
            return self._datagrams(UDP, flows, spread(1, 4), 1, 0, self._lasting(flows, 80))
        flows = either(1, spread(1, 8))
        if kind == 6:  # a steady stream, or a monitor's pings
            protocol, most = either((UDP, 1500), (UDP, 1500), (_OTHER, 1500), (ICMP, 100))
            requests = spread(10, most * self.scale)
            stream = self._datagrams(protocol, flows, spread(1, flows), requests // flows, either(0, 1), 0.1)
            return replace(stream, flow_seconds=self._lasting(requests, most / 7))
        if kind == 7:  # fast polling
            requests = spread(10, 2800 * self.scale)
            polls = self.talks(flows, spread(1, flows), requests // flows, 0.1)
            polls = replace(polls, flow_seconds=self._lasting(requests, either(300, 3000)))
            return polls if polls.protocol == TCP else replace(polls, answered=1)
        requests = spread(30, 15_000)  # a transfer, either way
        sizes = self.rng.permutation([self.spread(900, 1460) * either(1, 1, 1, spread(1, 10)), either(0, 0, 30)])
        transfer = replace(self.talks(flows, 1, requests // flows, 0.1), request_bytes=sizes[0], reply_bytes=sizes[1])
        return replace(transfer, answered=1, flow_seconds=self._any_time())

    def flood(self, to_group: bool) -> list[Activity]:
        spread, either, protocol = self.spread, self.either, self._protocol()
        if to_group:
            flows = spread(1500, 8000)
            return [self._datagrams(either(UDP, ICMP), flows, spread(1, flows), 1, 0, self._within(flows, 150))]
        kind = self.rng.integers(8)
        if kind <= 2:  # forged sources or reflectors, with up to three vectors
            flows = either(spread(45 * self.scale, 400 * self.scale), spread(45 * self.scale, 12_000 * self.scale))
            seconds, vectors = self._within(flows, 4), []
            for share in self.rng.dirichlet([1] * either(1, 1, 2, 3)):
                count, protocol = max(1, round(share * flows)), self._protocol()
                answered = either(0, 0, self.rng.uniform(0, 0.5 if protocol == UDP and flows < 600 else 1))
                requests, sources = (
                    either(1, 1, spread(1, max(1, 4000 / flows))),
                    either(count, spread(count / 3, count)),
                )
                vectors.append(self._datagrams(protocol, count, sources, requests, answered, seconds))
            return vectors
        if kind == 3:  # a few sources, with a new port for each packet
            protocol, least = either((TCP, 70), (TCP, 70), (UDP, 120))
            flows = spread(least * self.scale, 12_000)
            seconds, answered = self._within(flows, 8 if protocol == TCP else 130), either(0, self.rng.random())
            return [self._datagrams(protocol, flows, either(1, spread(1, 20)), either(1, 1, 2), answered, seconds)]
        if kind == 4:  # whole connections from a few sources
            flows = either(spread(70, 400), spread(70, 3000))
            talks = self.talks(flows, either(1, spread(1, 4)), spread(1, 4), self._within(flows, 35), TCP)
            return [replace(talks, opens=True, answered=1, failing=either(0, self.rng.uniform(0, 0.8)))]
        if kind == 5:  # and from many
            flows = spread(600 * self.scale, 3000 * self.scale)
            talks = self.talks(flows, spread(5, flows), spread(1, 3), self._within(flows, 60))
            return [replace(talks, opens=True, failing=either(0, self.rng.uniform(0, 0.8)))]
        flows = either(1, 1, spread(1, 40))  # one flow, or a few
        if kind == 6 and self.chance(0.5):
            requests = spread(4500 * self.scale, 20_000 * self.scale)
            storm = replace(self.talks(flows, spread(1, flows), requests // flows, 0.1), answered=1)
            small = {"request_bytes": spread(6, 200), "reply_bytes": spread(6, 260)}
            return [replace(storm, flow_seconds=self._within(requests, 450), **small)]  # type: ignore[arg-type]
        storm = self._datagrams(protocol, flows, spread(1, flows), 1, either(0, 0, protocol in (ICMP, TCP)), 0.1)
        least, rate = (200, 20) if protocol == ICMP else (500, 300)
        if protocol == TCP:
            least, rate = (6000, 600) if storm.flags in (ACK, PSH | ACK) else (150, 15)
        requests = spread(least * self.scale, 30_000 * self.scale)
        return [replace(storm, requests=requests // flows, flow_seconds=self._within(requests, rate))]

    def ordinary(self) -> Activity:
        """A few polls, which a host under load may leave without data."""
        flows = self.spread(1, 8)
        polls = self.talks(flows, self.spread(1, flows), self.spread(2, 200), self._any_time())
        sizes = self.either(*[(polls.request_bytes, polls.reply_bytes)] * 2, (polls.request_bytes, 0), (0, 0))
        return replace(polls, answered=1, failing=0, request_bytes=sizes[0], reply_bytes=sizes[1])

    def talks(self, flows: int, sources: int, requests: int, seconds: float, protocol: int | None = None) -> Activity:
        """Requests and replies. A tap may see one direction alone."""
        protocol, answered = protocol or self.either(TCP, TCP, TCP, UDP), self.either(1, 1, 1, 1, 1, 0)
        sizes = self.spread(2, self.either(100, 1400)), self.spread(2, self.either(300, 1400))
        opens, failing = self.chance(0.6), self.either(0, 0, self.rng.uniform(0, 0.4))
        return Activity(
            protocol,
            flows,
            sources,
            requests,
            answered,
            seconds,
            self._any_time(),
            sizes[0],
            sizes[1],
            None,
            opens,
            failing,
        )

    def spread(self, low: float, high: float) -> int:
        """A count, evenly spread over the orders of magnitude."""
        return max(1, int(low * ((high + 1) / low) ** self.rng.random()))

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def either(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def _datagrams(
        self, protocol: int, flows: int, sources: int, requests: int, answered: float, seconds: float
    ) -> Activity:
        size = self.either(0, self.spread(1, 1472), int(self.rng.integers(1473)))
        flags, reply = None, size if protocol == ICMP else self.spread(1, 1472)
        if protocol == TCP:
            flags, size, reply = self.either(*_CRAFTED_FLAGS), self.either(0, 0, size), 0
        return Activity(protocol, flows, sources, requests, answered, seconds, self._any_time(), size, reply, flags)

    def _protocol(self) -> int:
        return int(self.rng.choice([TCP, UDP, ICMP, _OTHER], p=[0.42, 0.38, 0.15, 0.05]))

    def _any_time(self) -> float:
        return self.slot_seconds * self.either(self.rng.random(), 10 ** self.rng.uniform(-4, 0))

    def _lasting(self, count: int, most_a_second: float) -> float:
        return self.rng.uniform(min(count / most_a_second, self.slot_seconds), self.slot_seconds)

    def _within(self, count: int, least_a_second: float) -> float:
        longest = min(count / least_a_second, self.slot_seconds)
        return self.either(longest, longest * 10 ** self.rng.uniform(-3, 0))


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
    if not connection and a.flows > 40:  # reflectors send unequal amounts
        seen &= steps // 2 <= a.requests * rng.random((a.flows, 1)) ** 2
    flow, step = np.nonzero(seen)
    replies, p = sides[step] == 1, np.zeros(len(flow), PACKET)

    seconds = rng.uniform(0, a.seconds, a.flows)[flow] + step / len(steps) * a.flow_seconds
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
    elif a.protocol == UDP:
        p["udp_length"] = header + payload
    elif a.protocol == ICMP:
        p["icmp_type"] = np.where(replies, 0, rng.choice([8, 8, 8, 0, 3, 11]))
    p["ip_length"], p["ip_flags"] = 20 + header + payload, 2 * rng.integers(2, size=2)[sides[step]]
    if a.protocol != TCP and a.request_bytes > 500 and rng.random() < 0.25:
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
