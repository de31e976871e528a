"""Storms: too many frames without IP, such as ARP, GOOSE, sampled values or PROFINET."""

from dataclasses import dataclass

import numpy as np

from fedlightning.detection.attack import NAMED_IN_FILTER, NEARLY_ALL, Attack, as_set
from fedlightning.detection.conversations import rates
from fedlightning.detection.evidence import QUIET_NS, Evidence, slots_in
from fedlightning.detection.networks import Network
from fedlightning.detection.probes import arp_requests
from fedlightning.detection.services import frame_name
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture import links
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, RecentSums
from fedlightning.traffic.capture.packets import SECOND_NS

STORM_RATE, STORM_FRAMES = 200, 1000  # frames a second of one EtherType in one VLAN, and frames within `QUIET_NS`
# Without a baseline, a steady stream is normal up to this rate: sampled values are published at up to 5,760 a second.
_STREAM_RATES = {
    links.ARP: 0,
    links.GOOSE: 250,
    links.SAMPLED_VALUES: 7000,
    links.PROFINET: 7000,
    links.ETHERCAT: 40_000,
    links.POWERLINK: 40_000,
}
_OTHER_STREAM_RATE, _ALL_GOOSE_RATE, _BUSY_GOOSE_RATE, _STEADY_FRAMES = 1000, 1000, 20, 10
_BYSTANDERS_SHARE = 0.04
_SWEEP_TARGETS, _SWEEP_TRIES, _SWEEP_RATE = 20, 2.5, 1500  # arp-scan and nmap ask twice for an address
_FIRST_ACYCLIC_ID = 0xFC00  # PROFINET's alarms and discovery


class Storms:
    """Finds the storms of one capture."""

    def __init__(self, slot_ns: int) -> None:
        self.evidence, self._slot_ns = Evidence(slot_ns), slot_ns
        self._recent = RecentSums(slots_in(QUIET_NS, slot_ns))

    def sift(self, frames: Verdicts, has_baseline: bool) -> tuple[Verdicts, np.ndarray]:
        """Take the frames of whole slots, in their order. Gives a storm's, and which of the given are among them."""
        stormy = np.zeros(len(frames), bool)
        if not len(frames):
            return NO_VERDICTS, stormy
        unusual = ~frames["known"] if has_baseline else ~self._is_usual_stream(frames)
        unusual[unusual] = ~_is_bystander(frames.compress(unusual))
        suspects = frames.compress(unusual)
        case, slot = _cases(suspects), suspects["slot"]
        cells, (hasty, sweeping) = Groups(mix(case, slot)), _askers(suspects)
        goes_on = (rates(suspects, cells, suspects["packets"], self._slot_ns) >= STORM_RATE / 2) | hasty
        counts = suspects["packets"] * (goes_on & ~sweeping)  # a sweep can keep a storm going, but proves none
        (recent,) = self._recent.add(case, slot, counts)
        proven = (rates(suspects, cells, counts, self._slot_ns) >= STORM_RATE) & (recent >= STORM_FRAMES)
        busy = suspects.replace(cause=Cause.STORM, case=case).compress(goes_on)
        storms, counted = self.evidence.add(busy, proven[goes_on], goes_on[goes_on])
        stormy[np.flatnonzero(unusual)[goes_on][counted]] = True
        return storms, stormy

    def _is_usual_stream(self, frames: Verdicts) -> np.ndarray:
        ether_type = frames["dst_port"]
        limit = np.select(
            [ether_type == each for each in _STREAM_RATES], list(_STREAM_RATES.values()), _OTHER_STREAM_RATE
        )
        acyclic = (ether_type == links.PROFINET) & (frames["src_port"] >= _FIRST_ACYCLIC_ID)
        rate = rates(frames, Groups(np.arange(len(frames))), frames["packets"], self._slot_ns)
        together = Groups(mix(ether_type, frames["slot"])).total(rate)
        too_many = (ether_type == links.GOOSE) & (together > _ALL_GOOSE_RATE) & (rate >= _BUSY_GOOSE_RATE)
        return (frames["packets"] >= _STEADY_FRAMES) & (rate <= limit) & ~acyclic & ~too_many


def _cases(frames: Verdicts) -> np.ndarray:
    return mix(frames["dst_port"], frames["vlan"])


def _is_bystander(frames: Verdicts) -> np.ndarray:
    """Whether each is of a sender that has next to none of its kind's frames, where all such together have few."""
    cell = mix(_cases(frames), frames["slot"])
    cells, sent = Groups(cell), Groups(mix(cell, frames["src_low"])).total(frames["packets"])
    minor = sent < _BYSTANDERS_SHARE * cells.highest(sent)[cells.which]
    return minor & (cells.total(frames["packets"] * minor) <= _BYSTANDERS_SHARE * cells.total(frames["packets"]))


def _askers(frames: Verdicts) -> tuple[np.ndarray, np.ndarray]:
    """Whether each is an ARP request of a host that asks at a storm's pace; and of one that sweeps a subnet."""
    hasty, sweeping = np.zeros(len(frames), bool), np.zeros(len(frames), bool)
    asks, is_ask = arp_requests(frames)
    if len(asks):
        askers = Groups(mix(asks["src"], asks["slot"]))
        asked, targets = askers.total(asks["packets"]), askers.distinct(asks["dst"])
        span_ns = (askers.highest(asks["last_ns"]) - askers.lowest(asks["first_ns"]))[askers.which]
        rate = asked * SECOND_NS / np.maximum(span_ns, 1)
        hasty[is_ask] = (asked >= _SWEEP_TARGETS) & (rate >= STORM_RATE / 2)
        leads = asked >= Groups(asks["slot"]).total(asks["packets"]) / 4
        sweeping[is_ask] = (
            leads & (targets >= _SWEEP_TARGETS) & (asked <= _SWEEP_TRIES * targets) & (rate < _SWEEP_RATE)
        )
    return hasty, sweeping


@dataclass
class Storm(Attack):
    """Its `victim` is the MAC address that most frames went to when it began, and its one port the EtherType.

    Attributes:
        to_victim: the frames that went there.
    """

    kind = "storm"
    to_victim: int = 0

    def add(self, accused: Verdicts, normal: Verdicts) -> None:
        receivers = Groups(accused["dst_low"])
        self.victim = self.victim or Network(0, int(receivers.keys[receivers.sums(accused["packets"]).argmax()]))
        self.to_victim += int(accused["packets"].sum(where=self.victim.has(accused, "dst")))
        self.count(accused)

    @property
    def ether_type(self) -> int:
        return next(iter(self.ports))

    def name(self) -> str:
        return f"{frame_name(self.ether_type)} storm"

    def description(self, margin_ns: int, ended: bool) -> dict[str, object]:
        name = frame_name(self.ether_type).lower()
        own = {"protocols": [name], "protocol_packets": {name: self.packets}, "ether_type": f"0x{self.ether_type:04x}"}
        return super().description(margin_ns, ended) | {"ports": [], "source_ports": [], "score": None} | own

    def filter_terms(self, ended: bool) -> list[str]:
        number, (vlan,) = f"0x{self.ether_type:04x}", self.vlans
        special = {links.ARP: "arp", links.LLC: "llc"}
        terms = [special.get(self.ether_type, f"(eth.type == {number} || vlan.etype == {number})")]
        if vlan:
            terms.append(f"vlan.id == {vlan}")
        if self.victim and self.victim.number:  # a Linux cooked capture has no Ethernet header
            if len(self.sources) <= NAMED_IN_FILTER:
                terms.append(f"eth.src in {as_set(self.sent)}")
            if self.to_victim >= NEARLY_ALL * self.packets:
                terms.append(f"eth.dst == {self.victim}")
        return terms
