"""Scans: one host that probes many ports or addresses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedlightning.detection.attack import NEARLY_ALL, Attack, as_set
from fedlightning.detection.evidence import QUIET_NS, Evidence, slots_in
from fedlightning.detection.networks import Network
from fedlightning.detection.probes import (
    ARP_PROBE,
    MOST_TRIES,
    brief_exchanges,
    is_probe,
    is_round_of_servers,
    port_keys,
    sweep_keys,
)
from fedlightning.detection.services import INDUSTRIAL_PORTS, subnets
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, RecentSums, is_among
from fedlightning.traffic.capture.packets import NO_PORT, SECOND_NS, TCP, UDP

# Within `QUIET_NS`, this many targets in one /16 are a scan, and so are this many anywhere on one port.
NEAR_TARGETS, FAR_TARGETS = 80, 250
NEAR_STRANGE_TARGETS = 25  # fewer suffice where a baseline knows the usual ones
_SUSPECT_TARGETS, _KEEPING_PROBES = 10, 20
_MOST_SCANNERS = 10  # of one /16 at once; more are a flood too
# From ever new ports, this many probes at this rate are a flood on random ports. A scanner keeps to one port.
_FLOOD_PROBES, _FLOOD_RATE, _HASTY_RATE = 3000, 1000, 100
_EPHEMERAL_PORT, _BARE_SYN_BYTES = 32768, 44
_RUNNING_GAPS = 8  # probes that reach the slot's end within so many of their usual gaps run on
_BLIND_PROBES, _EMPTY_BYTES = 500, 48  # so many datagrams with data at random ports are a flood from `_HASTY_RATE`
_PROCESS_PACKETS, _PROCESS_SLOTS = 30, 3  # a scanner's exchange of this length is its ordinary work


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
        probing, flooding, suspect, proven = (np.zeros(len(windows), bool) for _ in range(4))
        tried, exchanges = is_probe(windows), brief_exchanges(windows)
        if has_baseline:
            tried[exchanges] |= is_round_of_servers(windows.take(exchanges))
        places = np.flatnonzero(tried)
        places = places[Groups(mix(windows["src"][places], windows["slot"][places])).sizes > 1]
        if not len(places):
            return Sifted(NO_VERDICTS, probing, flooding)
        enough = NEAR_STRANGE_TARGETS if has_baseline else NEAR_TARGETS
        probing[places], suspect[places], proven[places], flooding[places] = self._judge(windows.take(places), enough)
        if len(exchanges) and suspect.any():  # the hosts that answer a sweep are a part of it
            suspect[exchanges] |= is_among(sweep_keys(windows.take(exchanges)), sweep_keys(windows.compress(suspect)))

        suspects = windows.compress(suspect)
        suspects = suspects.replace(cause=Cause.SCAN, case=mix(suspects["src"], Cause.SCAN))
        scans, counted = self.evidence.add(suspects, proven[suspect], suspect[suspect])
        probing[np.flatnonzero(suspect)[counted]] = True
        return Sifted(scans, probing, flooding)

    def _judge(self, probes: Verdicts, enough_targets: int) -> tuple[np.ndarray, ...]:
        """Whether each probe looks like a scan's, may belong to one, proves one, or is a flood's."""
        src, slot, subnet, port = probes["src"], probes["slot"], subnets(probes, "dst", 16), port_keys(probes)
        target, near_key, ones = mix(mix(src, probes["dst"]), port), mix(src, subnet), np.ones(len(probes))
        tries, fresh = Groups(mix(target, slot)), np.zeros(len(probes), bool)
        fresh[tries.first] = (self._targets.add(target, slot, ones)[0] == tries.sizes)[tries.first]
        near_probes, near_targets = self._near.add(near_key, slot, ones, fresh)
        far_probes, far_targets = self._far.add(mix(src, port), slot, ones, fresh)

        bursts = Groups(mix(near_key, slot))  # one host's probes of one /16 in one slot
        sent = np.where(probes["dst_port"] == NO_PORT, probes["packets"] - probes["replies"], 1)  # pings share a window
        rate = bursts.total(sent) / np.maximum(bursts.spread(probes["first_ns"]) / SECOND_NS, 0.01)
        flooding, blind = _is_flood(probes, bursts, rate, near_probes, near_targets)
        scanners = Groups(mix(subnet, slot)).total((bursts.sizes >= _KEEPING_PROBES) / bursts.sizes)
        possible = ~flooding & ~blind & (scanners < _MOST_SCANNERS - 0.5)
        near = near_targets * (possible & (near_probes <= MOST_TRIES * near_targets))
        far = far_targets * (possible & (far_probes <= MOST_TRIES * far_targets))

        # What has just begun at speed, and runs on into the next slot, may yet turn out to be a flood or a storm.
        pause_ns = (slot + 1) * self._slot_ns - bursts.highest(probes["last_ns"])[bursts.which]
        undecided = (
            (rate >= _HASTY_RATE) & (pause_ns * rate < _RUNNING_GAPS * SECOND_NS) & (near_probes == bursts.sizes)
        )
        proven = ((near >= enough_targets) | (far >= FAR_TARGETS)) & ~undecided
        scanlike = np.maximum(near, far) >= _SUSPECT_TARGETS
        repeats = possible & (near_probes >= _KEEPING_PROBES) & (bursts.distinct(target) >= bursts.sizes / MOST_TRIES)
        return scanlike, scanlike | repeats, proven, flooding


def _is_flood(
    probes: Verdicts, bursts: Groups, rate: np.ndarray, recent_probes: np.ndarray, recent_targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each is one of too many for a scanner; and whether it sends data blindly, which no scanner does."""
    half = bursts.sizes / 2
    carries_data = (probes["protocol"] == UDP) & (
        bursts.total(probes["bytes"] > _EMPTY_BYTES * probes["packets"]) > half
    )
    blind = carries_data & (rate >= _HASTY_RATE)
    if blind.any():
        blind &= bursts.distinct(probes["dst_port"] + 1) > half
    too_many = (rate >= _FLOOD_RATE) & (recent_probes >= _FLOOD_PROBES)
    if too_many.any():
        too_many &= carries_data | (bursts.distinct(probes["src_port"] + 1) > half)
        # A connect scan has the system's own SYNs, with options and ephemeral ports, and repeats no target.
        by_system = (probes["src_port"] >= _EPHEMERAL_PORT) & (probes["bytes"] > _BARE_SYN_BYTES * probes["packets"])
        connects = bursts.total(by_system & (probes["protocol"] == TCP)) >= NEARLY_ALL * bursts.sizes
        too_many &= ~(connects & (recent_targets >= NEARLY_ALL * recent_probes) & (bursts.distinct(probes["dst"]) == 1))
    return too_many | (blind & (recent_probes >= _BLIND_PROBES)), blind


@dataclass
class Scan(Attack):
    """The probes of one scanner, or of several that act together.

    Attributes:
        port_range: its lowest and highest port.
        has_work: whether a scanner has ordinary traffic too, which the filter must leave out.
    """

    kind = "scan"
    port_range: tuple[int, int] = (1 << 16, NO_PORT)
    has_work: bool = False

    def add(self, accused: Verdicts, normal: Verdicts) -> None:
        """`normal` is the scanners' other traffic."""
        self.victim = Network.around(accused, self.victim)
        self.count(accused)
        if not self.has_work and len(normal):
            lasting = Groups(normal["src"]).distinct(normal["slot"]) >= _PROCESS_SLOTS
            busy = (lasting | (normal["packets"] >= _PROCESS_PACKETS)) & (normal["sends"] | normal["gets"])
            self.has_work = bool((busy | normal["known"] | (normal["last_ns"] < self.start_ns - QUIET_NS // 2)).any())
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

    def filter_terms(self, ended: bool) -> list[str]:
        """All that a scanner sends and gets, unless it has other work. Then a port scan's names the victim."""
        scanners = as_set(self.sent)
        terms = [f"{self.family}.addr in {scanners}"]
        by_arp = f"arp.src.proto_ipv4 in {scanners} || arp.dst.proto_ipv4 in {scanners}"
        if self.has_work:
            if self.protocols[ARP_PROBE] >= NEARLY_ALL * self.packets:
                return [f"({by_arp})"]
            if self.victim and not self.victim.free_bits:
                terms.append(f"{self.family}.addr == {self.victim}")
            terms += self.transport_terms(by_connection=ended)
            if self.protocols[TCP] and self.traits["dataless"] < NEARLY_ALL * self.packets:
                terms.append("!(tcp.len > 0)")
        return [f"({by_arp} || ({' && '.join(terms)}))"] if self.protocols[ARP_PROBE] else terms
