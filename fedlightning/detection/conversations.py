"""Windows as conversations, each of a client, a server and a service, with the measures that a baseline keeps."""

from functools import cached_property

import numpy as np

from fedlightning.detection.answers import FIN, RST, SOLICITED, SYN, opens_connection, talks
from fedlightning.detection.services import find_services
from fedlightning.detection.verdicts import Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, SECOND_NS, TCP

# The first two are the highest rates a second in any slot, and the others the highest counts in any `SLOW_NS`.
MEASURES = ("packets_per_second", "requests_per_second", "connections", "unanswered", "held_open")
PACKETS, REQUESTS, CONNECTIONS, UNANSWERED, HELD = range(len(MEASURES))
_DENSE_PACKETS, _STREAM_PACKETS, _REQUEST_BYTES = 200, 5, 250


def rates(windows: Verdicts, cells: Groups, counts: np.ndarray, slot_ns: int) -> np.ndarray:
    """For each window, its cell's count a second. Dense traffic is timed by itself, as it may fill a part of a slot."""
    seconds = np.full(len(cells), slot_ns / SECOND_NS)
    if (dense := cells.sums(windows["packets"]) >= _DENSE_PACKETS).any():
        span_ns = cells.highest(windows["last_ns"]) - cells.lowest(windows["first_ns"])
        seconds[dense] = np.clip(span_ns[dense], min(SECOND_NS, slot_ns), slot_ns) / SECOND_NS
    return (cells.sums(counts) / seconds)[cells.which]


def conversation_keys(client: np.ndarray, server: np.ndarray, service: np.ndarray) -> np.ndarray:
    return mix(mix(server, service), client)


class Conversations:
    """Each attribute has a value for every window.

    Attributes:
        windows: as they were given. `towards_server` has them turned so that `src` is the client.
        either_way: whether the ports leave open which end is the server.
    """

    def __init__(self, windows: Verdicts, slot_ns: int) -> None:
        self.windows, self.slot_ns = windows, slot_ns
        self.service, self.from_server, self.either_way = find_services(windows)
        self.towards_server = turned = windows.turned(self.from_server)
        self.keys = conversation_keys(turned["src"], turned["dst"], self.service)

    def rate(self, counts: np.ndarray) -> np.ndarray:
        """For each window, its conversation's count a second in its slot."""
        return rates(self.windows, self._cells, counts, self.slot_ns)

    @cached_property
    def _cells(self) -> Groups:
        return Groups(mix(self.keys, self.windows["slot"]))

    @cached_property
    def requests(self) -> np.ndarray:
        """The client's short packets with data. In a download over UDP, those only acknowledge."""
        windows = self.towards_server
        brief = (windows["protocol"] == TCP) | (windows["bytes"] <= _REQUEST_BYTES * windows["packets"])
        return windows["messages"] * (brief & (windows["ip_version"] > 0))

    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A window's `connections` that carry data both ways, `unanswered` packets, and connections `held_open`.

        Packets are unanswered if no data come back, they are no part of a stream, and no connection comes of them.
        """
        windows = self.windows
        protocol, replies, opens = windows["protocol"], windows["replies"], opens_connection(windows)
        sent, ends = windows["packets"] - replies, windows["flags_seen"] & (FIN | RST) > 0
        held = opens & (sent > 1) & (replies > 0) & ~windows["gets"] & ~ends & (windows["messages"] < _STREAM_PACKETS)
        pings = (protocol == ICMP) | (protocol == ICMPV6)
        in_tcp = ~windows["gets"] & ((replies == 0) | (windows["tcp_flags"] & SYN > 0)) & ~held
        in_tcp &= (~windows["sends"] | (sent < _STREAM_PACKETS)) & (windows["role"] != SOLICITED)
        unanswered = np.where(protocol == TCP, in_tcp, ((replies == 0) | pings) & (sent < _STREAM_PACKETS))
        unanswered &= ~windows["to_group"] & (windows["ip_version"] > 0)
        return opens & talks(windows), sent * unanswered, held
