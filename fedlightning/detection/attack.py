"""The traffic of one incident, whatever its kind: its counts, and its keys of an alert."""

import base64
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from fedlightning.detection.answers import opens_connection
from fedlightning.detection.networks import Network
from fedlightning.detection.services import INDUSTRIAL_PORTS
from fedlightning.detection.verdicts import Cause, Verdicts
from fedlightning.traffic.capture.groups import Groups
from fedlightning.traffic.capture.packets import NO_PORT, SECOND_NS, TCP, UDP, protocol_name

Key = TypeVar("Key")
MAX_SOURCES = 1 << 20
SHOWN, NAMED_IN_FILTER = 5, 50
MINOR_SHARE, NEARLY_ALL = 0.05, 0.98
HIGH_RATE, MEDIUM_RATE = 1000, 50  # packets a second; on an industrial port, a tenth of either is as severe
_COUNTED = 500
_MOSTLY = 0.96  # a filter must take 95% of the packets


@dataclass
class Attack(ABC):
    """What floods, scans and storms have in common.

    Attributes:
        victim: an address, or the smallest subnet with the attacked ones.
        start_ns: on the capture's timeline, as `end_ns` is. Less `shift_ns`, both are by the clock that saw it begin.
        stamps_ns: its lowest and highest timestamp in the file, which may be of different clocks.
        sources: the sorted hashes of the senders' addresses.
        sent: the packets that the busiest of them sent, by address.
        protocols: packets, the victim's answers included. So are the other counters', of which only the top is kept.
        traits: the packets in windows that are `dataless`, a `bare_syn`, or a `fragment`; and the `replies`.
    """

    kind: ClassVar[str]
    victim: Network | None = None
    start_ns: int = np.iinfo(np.int64).max
    end_ns: int = np.iinfo(np.int64).min
    shift_ns: int = 0
    stamps_ns: tuple[int, int] = (start_ns, end_ns)
    windows: int = 0
    packets: int = 0
    bytes: int = 0
    score_sum: float = 0.0
    sources: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    sent: Counter[str] = field(default_factory=Counter)
    protocols: Counter[int] = field(default_factory=Counter)
    ports: Counter[int] = field(default_factory=Counter)
    source_ports: Counter[int] = field(default_factory=Counter)
    vlans: Counter[int] = field(default_factory=Counter)
    causes: Counter[int] = field(default_factory=Counter)
    traits: Counter[str] = field(default_factory=Counter)
    peers_flagged: Counter[str] = field(default_factory=Counter)

    @abstractmethod
    def add(self, accused: Verdicts, normal: Verdicts) -> None:
        """Take the attack's next windows, and the victim's recent normal ones."""

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def filter_terms(self, ended: bool) -> list[str]:
        """For Wireshark: what sets the attack's packets apart from the others of its time."""

    @property
    def seconds(self) -> float:
        return max((self.end_ns - self.start_ns) / SECOND_NS, 0.001)

    @property
    def family(self) -> str:
        return "ipv6" if self.victim and self.victim.version == 6 else "ip"

    def severity(self) -> str:
        rate = self.packets / max(self.seconds, 1)
        if INDUSTRIAL_PORTS.keys() & set(self.main(self.ports)):
            rate *= 10
        return "high" if rate >= HIGH_RATE else "medium" if rate >= MEDIUM_RATE else "low"

    def main(self, counts: Counter[int], share: float = MINOR_SHARE) -> list[int]:
        """The ports, or other keys, that have this share of the packets; the busiest first."""
        return [key for key, count in counts.most_common() if count >= share * self.packets and key != NO_PORT]

    def has_sources(self, hosts: np.ndarray) -> np.ndarray:
        if not len(self.sources):
            return np.zeros(len(hosts), bool)
        return self.sources[np.minimum(np.searchsorted(self.sources, hosts), len(self.sources) - 1)] == hosts

    def description(self, margin_ns: int, ended: bool) -> dict[str, Any]:
        """Its keys of an alert. The filter reaches `margin_ns` further, where too little was sent to be noticed."""
        top = dict(self.sent.most_common(SHOWN))
        protocols = {protocol_name(number): packets for number, packets in self.protocols.most_common()}
        terms = [*self.filter_terms(ended), f"frame.time_epoch >= {(self.stamps_ns[0] - margin_ns) // SECOND_NS}"]
        if ended:
            terms.append(f"frame.time_epoch < {(self.stamps_ns[1] + margin_ns) // SECOND_NS + 1}")
        return {
            "ports": self.main(self.ports),
            "source_ports": self.main(self.source_ports),
            "vlan": self.vlans.most_common(1)[0][0] or None,
            "sources": len(self.sources),
            "top_sources": list(top),
            "top_source_packets": top,
            "protocols": list(protocols),
            "protocol_packets": protocols,
            "peer_packets": dict(self.peers_flagged.most_common(SHOWN)),
            "windows": self.windows,
            "packets": self.packets,
            "packets_per_second": round(self.packets / self.seconds, 1),
            "bits_per_second": round(8 * self.bytes / self.seconds),
            "score": round(self.score_sum / self.windows, 6),
            "found_by": [Cause(cause).name.lower() for cause, _ in self.causes.most_common()],
            "filter": " && ".join(terms),
        }

    def state(self) -> dict[str, Any]:
        """As values that JSON keeps."""
        found = {each.name: getattr(self, each.name) for each in fields(self)}
        found |= {name: list(value.items()) for name, value in found.items() if isinstance(value, dict)}
        return found | {"sources": base64.b64encode(self.sources.astype("<u8").tobytes()).decode()}

    @classmethod
    def from_state(cls, state: dict[str, Any], later_ns: int) -> Self:
        """On a timeline that runs `later_ns` ahead of the stored one."""
        attack = cls()
        for name in state.keys() & {each.name for each in fields(cls)}:
            empty = getattr(attack, name)
            setattr(attack, name, type(empty)(dict(state[name])) if isinstance(empty, dict) else state[name])
        attack.victim = Network(*state["victim"])
        attack.sources = np.frombuffer(base64.b64decode(state["sources"]), "<u8")
        for name in ("start_ns", "end_ns", "shift_ns"):
            setattr(attack, name, state[name] + later_ns)
        return attack

    def count(self, accused: Verdicts) -> None:
        packets, weights = accused["packets"], accused["packets"].astype(np.float64)
        if not self.windows:
            self.shift_ns = int(np.partition(accused["shift_ns"], len(accused) // 2)[len(accused) // 2])
        lowest, highest = accused.stamps_ns("first_ns").min(), accused.stamps_ns("last_ns").max()
        self.stamps_ns = min(self.stamps_ns[0], int(lowest)), max(self.stamps_ns[1], int(highest))
        self.start_ns = min(self.start_ns, int(accused["first_ns"].min()))
        self.end_ns = max(self.end_ns, int(accused["last_ns"].max()))
        self.windows += len(accused)
        self.packets += int(packets.sum())
        self.bytes += int(accused["bytes"].sum())
        self.score_sum += float(accused["score"].sum())
        counters = {"protocol": self.protocols, "vlan": self.vlans, "cause": self.causes}
        for name, counter in (counters | {"dst_port": self.ports, "src_port": self.source_ports}).items():
            add_counts(counter, accused[name], weights)
        dataless = ~accused["sends"] & ~accused["gets"]
        bare_syn = dataless & opens_connection(accused) & (packets - accused["replies"] == 1)
        for trait, chosen in {"dataless": dataless, "bare_syn": bare_syn, "fragment": accused["fragment"]}.items():
            self.traits[trait] += int(packets.sum(where=chosen))
        self.traits["replies"] += int(accused["replies"].sum())
        self._count_sources(accused)

    def transport_terms(self, by_connection: bool) -> list[str]:
        """The filter's terms for the protocol, the port and the kind of segment.

        `by_connection` also names a few source ports, and so misses the connections that open later.
        """
        only = self.main(self.protocols, NEARLY_ALL)
        if only not in ([TCP], [UDP]) or self.traits["fragment"]:  # later fragments have no ports
            return [] if self.family == "ipv6" else [f"ip.proto in {as_set(self.protocols)}"]
        name = protocol_name(only[0])
        ports = self.main(self.ports, NEARLY_ALL) + self.main(self.source_ports, NEARLY_ALL)
        terms = [f"{name}.port == {port}" for port in dict.fromkeys(ports)]
        few = self.main(self.source_ports, 1 / NAMED_IN_FILTER)
        if by_connection and len(few) > 1 and sum(self.source_ports[port] for port in few) >= NEARLY_ALL * self.packets:
            terms.append(f"{name}.port in {as_set(few)}")
        if self.traits["bare_syn"] >= _MOSTLY * self.packets:
            terms.append("(tcp.flags.syn == 1 || tcp.flags.reset == 1)")
        elif self.traits["dataless"] >= NEARLY_ALL * self.packets:
            terms.append("tcp.len == 0")
        return terms or [name]

    def _count_sources(self, accused: Verdicts) -> None:
        senders = Groups(accused["src"])
        if len(self.sources) < MAX_SOURCES:
            both = np.concatenate([self.sources, np.sort(senders.keys)])
            both.sort(kind="stable")  # merges the two runs
            self.sources = both[np.append(True, both[1:] != both[:-1])][:MAX_SOURCES]
        sent = senders.sums(accused["packets"] - accused["replies"])
        top = highest(sent, NAMED_IN_FILTER)
        self.sent.update(dict(zip(accused.addresses("src", senders.first[top]), map(int, sent[top]), strict=True)))
        keep_top(self.sent)


def add_counts(counter: Counter[int], keys: np.ndarray, weights: np.ndarray) -> None:
    """Add up the weights by their keys, which are small integers from -1 on."""
    if keys.min() == keys.max():
        counter[int(keys[0])] += int(weights.sum())
        return
    sums = np.bincount(keys.astype(np.int64) + 1, weights)
    present = np.flatnonzero(sums)
    counter.update({int(key) - 1: int(sums[key]) for key in present[highest(sums[present], _COUNTED // 2)]})
    keep_top(counter)


def highest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest values; of equal ones, the first."""
    places = np.arange(len(values))
    if len(values) > count:
        least = np.sort(values)[-count]
        places = np.concatenate([np.flatnonzero(values > least), np.flatnonzero(values == least)[:count]])[:count]
    return places[np.argsort(-values[places], kind="stable")]


def keep_top(counter: Counter[Key]) -> None:
    for key, _ in counter.most_common()[_COUNTED:]:
        del counter[key]


def as_set(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"
