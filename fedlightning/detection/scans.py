"""Scans: one host that probes many ports or addresses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedlightning.detection.answers import ACK, REQUEST, RST
from fedlightning.detection.attack import NEARLY_ALL, Attack
from fedlightning.detection.evidence import QUIET_NS, Evidence, slots_in
from fedlightning.detection.networks import Network
from fedlightning.detection.services import INDUSTRIAL_PORTS, serves, subnets
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, RecentSums, is_among
from fedlightning.traffic.capture.links import ARP
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, NO_PORT, SECOND_NS, TCP, UDP

# Within `QUIET_NS`, this many targets in one /16 are a scan, and so are this many anywhere on one port.
NEAR_TARGETS, FAR_TARGETS = 80, 250
NEAR_STRANGE_TARGETS = 25  # fewer suffice where a baseline knows the usual ones
ARP_PROBE = 255  # in place of an IP protocol, of which this one is reserved
_SUSPECT_TARGETS, _KEEPING_PROBES = 10, 20
_MOST_TRIES = 4  # for each target; more is a flood
_MOST_SCANNERS = 10  # of one /16 at once; more are a flood too
# From ever new ports, this many probes at this rate are a flood on random ports. A scanner keeps to one port.
_FLOOD_PROBES, _FLOOD_RATE, _HASTY_RATE = 3000, 1000, 100
_PROBE_PACKETS, _PROBE_BYTES, _EMPTY_BYTES = 8, 200, 48
_TRACEROUTE_PORTS = 33434, 33534


class Sifted(NamedTuple):
    """The windows of proven scans; and which of the given ones are a scanner's, and which too many for one."""

    scans: Verdicts
    probing: np.ndarray
    flooding: np.ndarray


class Scans:
    """Finds the scans of one capture. A target is an address and a port."""

    def __init__(self, slot_ns: int) -> None:
        self.evidence, self._slot_ns = Evidence(slot_ns), slot_ns
        self._targets, self._near, self._far = (RecentSums(slots_in(QUIET_NS, slot_ns)) for _ in range(3))

    def sift(self, windows: Verdicts, has_baseline: bool) -> Sifted:
        """Take whole slots, in their order, with ARP requests as `as_probes` gives them."""
        probing, flooding = np.zeros(len(windows), bool), np.zeros(len(windows), bool)
        places = np.flatnonzero(_is_probe(windows))
        places = places[Groups(mix(windows["src"][places], windows["slot"][places])).sizes > 1]
        if not len(places):
            return Sifted(NO_VERDICTS, probing, flooding)
        probes = windows.take(places)
        src, slot, subnet = probes["src"], probes["slot"], subnets(probes, "dst", 16)
        port, ones = probes["protocol"].astype(np.int64) << 32 | probes["dst_port"] + 1, np.ones(len(probes))
        target, near_key = mix(mix(src, probes["dst"]), port), mix(src, subnet)
        tries, fresh = Groups(mix(target, slot)), np.zeros(len(probes), bool)
        fresh[tries.first] = (self._targets.add(target, slot, ones)[0] == tries.sizes)[tries.first]
        near_probes, near_targets = self._near.add(near_key, slot, ones, fresh)
        far_probes, far_targets = self._far.add(mix(src, port), slot, ones, fresh)

        bursts = Groups(mix(near_key, slot))
        rate = bursts.sizes / np.maximum(bursts.spread(probes["first_ns"]) / SECOND_NS, 0.01)
        carries_data = bursts.total(probes["bytes"] > _EMPTY_BYTES * probes["packets"]) > bursts.sizes / 2
        unlike_a_scanner = (bursts.distinct(probes["src_port"] + 1) > bursts.sizes / 2) | (
            carries_data & (probes["protocol"] == UDP)
        )
        too_many = unlike_a_scanner & (rate >= _FLOOD_RATE) & (near_probes >= _FLOOD_PROBES)
        busy = (bursts.sizes >= _KEEPING_PROBES) / bursts.sizes
        possible = ~too_many & (Groups(mix(subnet, slot)).total(busy) < _MOST_SCANNERS - 0.5)
        near, far = near_probes <= _MOST_TRIES * near_targets, far_probes <= _MOST_TRIES * far_targets
        suspect = possible & ((near & (near_targets >= _SUSPECT_TARGETS)) | (far & (far_targets >= _SUSPECT_TARGETS)))
        enough = NEAR_STRANGE_TARGETS if has_baseline else NEAR_TARGETS
        proven = possible & ((near & (near_targets >= enough)) | (far & (far_targets >= FAR_TARGETS)))
        # What has just begun at speed, and runs on into the next slot, may yet turn out to be a flood.
        runs_on = (slot + 1) * self._slot_ns - bursts.highest(probes["first_ns"])[bursts.which] < SECOND_NS // 10
        proven &= ~(unlike_a_scanner & (rate >= _HASTY_RATE) & runs_on & (near_probes == bursts.sizes))
        repeats = possible & (near_probes >= _KEEPING_PROBES) & (bursts.distinct(target) >= bursts.sizes / _MOST_TRIES)

        chosen = suspect | repeats
        suspects = probes.compress(chosen)
        suspects = suspects.replace(cause=Cause.SCAN, case=mix(suspects["src"], Cause.SCAN))
        scans, counted = self.evidence.add(suspects, proven[chosen], chosen[chosen])
        probing[places[suspect]] = probing[places[chosen][counted]] = flooding[places[too_many]] = True
        return Sifted(scans, probing, flooding)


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


def _is_probe(windows: Verdicts) -> np.ndarray:
    """A short try at a target, which the baseline does not know."""
    protocol, flags, packets = windows["protocol"], windows["tcp_flags"], windows["packets"]
    found = (protocol == TCP) & ~windows["sends"] & (flags & (ACK | RST) == 0)
    if not found.all():
        found |= (flags == ACK) & (windows["flags_seen"] == ACK | RST) & ~windows["sends"] & (windows["replies"] > 0)
        found |= np.isin(protocol, (ICMP, ICMPV6, ARP_PROBE)) & (windows["role"] == REQUEST)
        src_port, dst_port = windows["src_port"], windows["dst_port"]
        asks = (src_port >= 1024) | ~serves(src_port, dst_port)  # a one-way capture shows a server's answers alone
        traces = (dst_port >= _TRACEROUTE_PORTS[0]) & (dst_port <= _TRACEROUTE_PORTS[1])
        small = (windows["replies"] == 0) & (windows["bytes"] <= _PROBE_BYTES * packets)
        found |= (protocol == UDP) & small & asks & ~traces
    return found & (packets <= _PROBE_PACKETS) & ~windows["to_group"] & ~windows["known"] & ~windows["fragment"]


@dataclass
class Scan(Attack):
    """The probes of one scanner.

    Attributes:
        port_range: its lowest and highest port.
    """

    kind = "scan"
    port_range: tuple[int, int] = (1 << 16, NO_PORT)

    def add(self, accused: Verdicts, normal: Verdicts) -> None:
        self.victim = Network.around(accused, self.victim)
        self.count(accused)
        if len(ports := accused["dst_port"][accused["dst_port"] != NO_PORT]):
            self.port_range = min(self.port_range[0], int(ports.min())), max(self.port_range[1], int(ports.max()))

    def name(self) -> str:
        if self.victim and not self.victim.free_bits:
            return "port scan"
        return "address scan" if len(self.ports) <= _SUSPECT_TARGETS else "address and port scan"

    def severity(self) -> str:
        return "medium" if INDUSTRIAL_PORTS.keys() & set(self.main(self.ports)) else "low"

    def description(self, margin_ns: int, ended: bool) -> dict[str, object]:
        found = super().description(margin_ns, ended)
        protocols = {name.replace(str(ARP_PROBE), "arp"): count for name, count in found["protocol_packets"].items()}
        port_range = list(self.port_range) if self.port_range[1] != NO_PORT else None
        return found | {"protocols": list(protocols), "protocol_packets": protocols, "port_range": port_range}

    def filter_terms(self) -> list[str]:
        """A sweep may go on to other addresses, so only a port scan's names the victim."""
        (scanner,) = self.sent
        terms, by_arp = [f"{self.family}.addr == {scanner}"], f"arp.src.proto_ipv4 == {scanner}"
        if self.protocols[ARP_PROBE] >= NEARLY_ALL * self.packets:
            return [by_arp]
        if self.victim and not self.victim.free_bits:
            terms.append(f"{self.family}.addr == {self.victim}")
        terms += self.transport_terms()
        if self.protocols[TCP] and not any(term.startswith(("tcp.len", "(tcp.flags")) for term in terms):
            terms.append("!(tcp.len > 0)")
        return [f"({by_arp} || ({' && '.join(terms)}))"] if self.protocols[ARP_PROBE] else terms
