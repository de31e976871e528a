"""Which windows are tries at a target, such as a scanner makes."""

import numpy as np

from fedlightning.detection.answers import ACK, FIN, REQUEST, RST, opens_connection
from fedlightning.detection.services import is_private, serves
from fedlightning.detection.verdicts import NO_VERDICTS, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, is_among
from fedlightning.traffic.capture.links import ARP
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, NO_PORT, TCP, UDP

ARP_PROBE = 255  # in place of an IP protocol, of which this one is reserved
MOST_TRIES = 4  # for each target; more is a flood
_PROBE_PACKETS, _PROBE_BYTES, _EXCHANGE_PACKETS = 8, 200, 16
_TRACEROUTE_PORTS = 33434, 33534
_ACKS_FROM_ONE_PORT = 5  # a client's idle connections have a port each
_STRANGE_SERVERS = 40  # of one port in one slot


def is_probe(windows: Verdicts) -> np.ndarray:
    """A short try at a target, which the baseline does not know."""
    protocol, flags, packets = windows["protocol"], windows["tcp_flags"], windows["packets"]
    found = (protocol == TCP) & ~windows["sends"] & (flags & (ACK | RST) == 0)
    if not found.all():
        src_port, dst_port, unanswered = windows["src_port"], windows["dst_port"], windows["replies"] == 0
        from_server, bare_ack = serves(src_port, dst_port), (flags == ACK) & ~windows["sends"]
        found |= bare_ack & (windows["flags_seen"] == ACK | RST) & ~unanswered
        lone = np.flatnonzero(bare_ack & unanswered & ~from_server & (packets <= 2))
        sockets = mix(mix(windows["src"][lone], src_port[lone]), windows["slot"][lone])
        found[lone] = Groups(sockets).sizes >= _ACKS_FROM_ONE_PORT
        pings = np.flatnonzero(np.isin(protocol, (ICMP, ICMPV6, ARP_PROBE)) & (windows["role"] == REQUEST))
        senders = Groups(sweep_keys(windows.take(pings)))  # all pings of one host are one window
        found[pings] = senders.total((packets - windows["replies"])[pings]) <= MOST_TRIES * senders.sizes
        asks = (src_port >= 1024) | ~from_server  # a one-way capture shows a server's answers alone
        traces = (dst_port >= _TRACEROUTE_PORTS[0]) & (dst_port <= _TRACEROUTE_PORTS[1])
        found |= (protocol == UDP) & unanswered & (windows["bytes"] <= _PROBE_BYTES * packets) & asks & ~traces
    return found & (packets <= _PROBE_PACKETS) & ~windows["to_group"] & ~windows["known"] & ~windows["fragment"]


def brief_exchanges(windows: Verdicts) -> np.ndarray:
    """The places of what a probe becomes if its target answers: a question, an answer and an end, once in the slot."""
    places = np.flatnonzero(windows["replies"] > 0)
    answered = windows.take(places)
    closed = opens_connection(answered) & answered["sends"] & (answered["flags_seen"] & (FIN | RST) > 0)
    asked = (answered["protocol"] == UDP) & serves(answered["dst_port"], answered["src_port"])
    places = places[(closed | asked) & (answered["packets"] <= _EXCHANGE_PACKETS) & ~answered["known"]]
    brief = windows.take(places)
    return places[Groups(mix(sweep_keys(brief), brief["dst"])).sizes == 1]


def is_round_of_servers(exchanges: Verdicts) -> np.ndarray:
    """Whether each is one of so many at the site's hosts that, unless the baseline knows them, they are probes."""
    inside = is_private(exchanges, "dst")
    return inside & (Groups(sweep_keys(exchanges)).total(inside) >= _STRANGE_SERVERS)


def port_keys(windows: Verdicts) -> np.ndarray:
    """The protocol and the destination port."""
    return windows["protocol"].astype(np.int64) << 32 | windows["dst_port"] + 1


def sweep_keys(windows: Verdicts) -> np.ndarray:
    """Equal for one host's windows to one port in one slot."""
    return mix(mix(windows["src"], port_keys(windows)), windows["slot"])


def arp_requests(windows: Verdicts) -> tuple[Verdicts, np.ndarray]:
    """Them, as windows from the asker's IP address to the one that it asks for, and which of the given they are."""
    chosen = windows["ip_version"] == 0
    if chosen.any():
        chosen &= (windows["dst_port"] == ARP) & (windows["src_high"] > 0) & (windows["dst_high"] > 0)
    asks = windows.compress(chosen)
    ends: dict[str, np.ndarray | int] = {f"{end}_low": asks[f"{end}_high"] for end in ("src", "dst")}
    ends |= {end: mix(np.zeros(len(asks), np.uint64), asks[f"{end}_high"]) for end in ("src", "dst")}
    ends |= {"src_high": 0, "dst_high": 0, "src_port": NO_PORT, "dst_port": NO_PORT}
    return asks.replace(ip_version=4, protocol=ARP_PROBE, to_group=False, **ends), chosen


def as_probes(frames: Verdicts, packets: Verdicts) -> Verdicts:
    """The frames' `arp_requests`, but for a router's: it asks for every address that it has a packet for."""
    probes, _ = arp_requests(frames)
    if not len(probes):
        return NO_VERDICTS
    wanted, asked = mix(packets["dst"], packets["slot"]), mix(probes["dst"], probes["slot"])
    return probes.compress(~is_among(asked, wanted[is_among(wanted, asked)]))
