"""What a flood consists of. A victim's normal peers get flagged beside it, and must not be blamed for it."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlightning.traffic.capture.packets import NO_PORT, SECOND_NS, TCP, address_text, protocol_name, timestamps_ns

OPENING_WINDOWS, OPENING_PACKETS = 20, 500  # flagged for one host, these make a flood
SURE_SCORE = 0.9  # a window's packets count only from this score, or one doubtful busy flow would open an incident
KEEPING_SHARE = 0.25  # of either number, in one slot, keeps a flood going
MAX_SOURCES = 1 << 20
_SOURCES_SHOWN, _SOURCES_COUNTED, _MAX_PEERS, _PEERS_IN_FILTER = 5, 500, 1000, 200
_HISTORY_SLOTS, _HISTORY_WINDOWS = 30, 100_000
_SPARE_PACKETS = KEEPING_SHARE * OPENING_PACKETS  # in a slot, beyond twice its usual: a peer retries when shut out
_MINOR_SHARE = 0.05


def is_flood(windows: Any, sure_packets: Any, share: float) -> Any:
    """Whether these counts, or each of two arrays', have this share of either opening number."""
    return (windows >= share * OPENING_WINDOWS) | (sure_packets >= share * OPENING_PACKETS)


def sure_packets(verdicts: np.ndarray) -> np.ndarray:
    return np.where(verdicts["score"] >= SURE_SCORE, verdicts["packets"], 0)


def address(verdict: Any, end: str) -> str:
    return address_text(int(verdict["ip_version"]), int(verdict[f"{end}_high"]), int(verdict[f"{end}_low"]))


def turn_round(verdicts: np.ndarray, chosen: np.ndarray) -> None:
    """Swap the ends of the chosen windows, in place."""
    if chosen.any():
        for part in ("", "_high", "_low", "_port"):
            one, other = verdicts[f"src{part}"], verdicts[f"dst{part}"]
            one[chosen], other[chosen] = other[chosen], one[chosen]
        verdicts["replies"][chosen] = (verdicts["packets"] - verdicts["replies"])[chosen]


class NormalTraffic:
    """The recent windows of one capture that were not flagged."""

    def __init__(self) -> None:
        self._parts: deque[np.ndarray] = deque()
        self._windows = 0

    def add(self, verdicts: np.ndarray) -> None:
        if len(verdicts):
            while self._parts and (
                self._windows > _HISTORY_WINDOWS
                or abs(verdicts["slot"][0] - self._parts[0]["slot"][-1]) > 2 * _HISTORY_SLOTS
            ):
                self._windows -= len(self._parts.popleft())
            self._parts.append(verdicts)
            self._windows += len(verdicts)

    def around(self, victims: list[int], slot: int) -> dict[int, np.ndarray]:
        """Each victim's windows up to this slot, turned so that it is their destination."""
        if not victims or not self._parts:
            return {}
        hosts, every = np.array(victims, np.uint64), np.concatenate(self._parts)
        recent = every.compress((every["slot"] <= slot) & (every["slot"] > slot - _HISTORY_SLOTS))
        inward, outward = (recent.compress(np.isin(recent[end], hosts)) for end in ("dst", "src"))
        turn_round(outward, np.ones(len(outward), bool))
        both = np.concatenate([inward, outward])
        both = both.take(np.argsort(both["dst"], kind="stable"))
        keys, starts = np.unique(both["dst"], return_index=True)
        return dict(zip(keys.tolist(), np.split(both, starts)[1:], strict=True))


@dataclass
class Flood:
    """The traffic of one incident, without that of the victim's peers.

    Attributes:
        start_ns: on the capture's timeline, as `end_ns` is. Less `shift_ns`, both are by the clock that saw it begin.
        stamps_ns: its lowest and highest timestamp in the file, which may be of different clocks.
        sources: the sorted hashes of the senders' addresses.
        sent: the packets that the busiest of them sent, by address.
        protocols: packets, the victim's answers included, by protocol number.
        tcp_ports: the victim's ports, or two of them if there are more.
        peers: by hash, each normal peer's address and its usual packets in a slot.
        peers_flagged: the packets in the peers' flagged windows, by address.
    """

    victim: str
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
    tcp_ports: set[int] = field(default_factory=set)
    peers: dict[int, tuple[str, float]] = field(default_factory=dict)
    peers_flagged: Counter[str] = field(default_factory=Counter)

    def add(self, flagged: np.ndarray, normal: np.ndarray) -> None:
        """Take the victim's next flagged windows, and its recent normal ones."""
        self._learn_peers(normal.compress(normal["slot"] < flagged["slot"].min()))
        from_peers = self._from_peers(flagged, normal)
        flagged = _without_strays(flagged.compress(~from_peers) if from_peers.any() else flagged)
        if len(flagged):
            self._count(flagged)
        talks = normal.compress(normal["talks"])
        self._note_peers(talks.compress(~self.has_sources(talks["src"])))

    def has_sources(self, hosts: np.ndarray) -> np.ndarray:
        if not len(self.sources):
            return np.zeros(len(hosts), bool)
        return self.sources[np.minimum(np.searchsorted(self.sources, hosts), len(self.sources) - 1)] == hosts

    def description(self) -> dict[str, Any]:
        """Its keys of an alert."""
        seconds = max((self.end_ns - self.start_ns) / SECOND_NS, 0.001)
        top = dict(self.sent.most_common(_SOURCES_SHOWN))
        protocols = {protocol_name(number): packets for number, packets in self.protocols.most_common()}
        return {
            "sources": len(self.sources),
            "top_sources": list(top),
            "top_source_packets": top,
            "protocols": list(protocols),
            "protocol_packets": protocols,
            "peer_packets": dict(self.peers_flagged.most_common(_SOURCES_SHOWN)),
            "windows": self.windows,
            "packets": self.packets,
            "packets_per_second": round(self.packets / seconds, 1),
            "bits_per_second": round(8 * self.bytes / seconds),
            "score": round(self.score_sum / self.windows, 6),
            "filter": self._filter(),
        }

    def _learn_peers(self, earlier: np.ndarray) -> None:
        """A peer was there in two slots or more. One slot may hold the start of the flood."""
        hosts, first, which = np.unique(earlier["src"], return_index=True, return_inverse=True)
        slots = np.bincount(np.unique(np.stack([which, earlier["slot"]]), axis=1)[0], minlength=len(hosts))
        packets = np.bincount(which, earlier["packets"], len(hosts))
        regular = np.flatnonzero(slots > 1)
        regular = regular[np.argsort(-packets[regular], kind="stable")][: _MAX_PEERS - len(self.peers)]
        names = {index: address(earlier[first[index]], "src") for index in regular.tolist()}
        # In a capture that starts within a flood, a peer may have been counted before it was known.
        blamed = regular[self.has_sources(hosts[regular])]
        few = len(blamed) <= _MINOR_SHARE * len(self.sources)
        if few and sum(self.sent[names[index]] for index in blamed) <= _MINOR_SHARE * self.packets:
            self.sources = np.delete(self.sources, np.searchsorted(self.sources, hosts[blamed]))
            self.peers_flagged.update({names[index]: self.sent.pop(names[index], 0) for index in blamed})
        for index in regular[~self.has_sources(hosts[regular])]:
            self.peers.setdefault(int(hosts[index]), (names[index], packets[index] / slots[index]))

    def _note_peers(self, windows: np.ndarray) -> None:
        """Add the sources of these windows, whose usual rate is unknown."""
        hosts, first = np.unique(windows["src"], return_index=True)
        for host, index in zip(hosts[:_MAX_PEERS].tolist(), first, strict=False):
            if host not in self.peers and len(self.peers) < _MAX_PEERS:
                self.peers[host] = address(windows[index], "src"), 0.0

    def _from_peers(self, flagged: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """Which windows are of hosts that keep to a normal rate, and have normal windows or a TCP conversation."""
        known = np.fromiter(self.peers, np.uint64)
        plausible = np.concatenate([flagged["src"][flagged["talks"]], normal["src"]])
        candidate = np.isin(flagged["src"], np.unique(np.concatenate([known, plausible[~self.has_sources(plausible)]])))
        if not candidate.any():
            return candidate
        hosts, first, which = np.unique(flagged["src"], return_index=True, return_inverse=True)
        packets, slots = np.bincount(which, flagged["packets"]), len(np.unique(flagged["slot"]))
        was_there, usual = np.isin(hosts, known), np.zeros(len(hosts))
        usual[was_there] = [self.peers[host][1] for host in hosts[was_there].tolist()]
        peer = candidate[first] & (packets / slots <= 2 * usual + _SPARE_PACKETS)

        if min(peer[which].mean(), packets[peer].sum() / packets.sum()) >= KEEPING_SHARE:
            peer &= was_there  # too much to be bystanders: an HTTP flood holds conversations too
            rest = ~peer[which]
            if not self.windows and not is_flood(rest.sum(), sure_packets(flagged)[rest].sum(), 1):
                peer &= packets < KEEPING_SHARE * packets.max()  # peers are all there is, so the busiest are the flood
        for host in hosts[was_there & ~peer].tolist():
            del self.peers[host]
        for index in np.flatnonzero(peer)[:_MAX_PEERS]:
            self.peers_flagged[address(flagged[first[index]], "src")] += int(packets[index])
        self.peers_flagged = Counter(dict(self.peers_flagged.most_common(_MAX_PEERS)))
        self._note_peers(flagged.take(first[peer]))
        return peer[which]

    def _count(self, flagged: np.ndarray) -> None:
        if not self.windows:
            self.shift_ns = int(np.sort(flagged["shift_ns"])[len(flagged) // 2])
        lowest, highest = timestamps_ns(flagged, "first_ns").min(), timestamps_ns(flagged, "last_ns").max()
        self.stamps_ns = min(self.stamps_ns[0], int(lowest)), max(self.stamps_ns[1], int(highest))
        self.start_ns = min(self.start_ns, int(flagged["first_ns"].min()))
        self.end_ns = max(self.end_ns, int(flagged["last_ns"].max()))
        self.windows += len(flagged)
        self.packets += int(flagged["packets"].sum())
        self.bytes += int(flagged["bytes"].sum())
        self.score_sum += float(flagged["score"].sum())
        by_protocol = np.bincount(flagged["protocol"], flagged["packets"]).astype(int).tolist()
        self.protocols.update({number: packets for number, packets in enumerate(by_protocol) if packets})
        if len(self.tcp_ports) < 2 and len(ports := flagged["dst_port"][flagged["protocol"] == TCP]):
            self.tcp_ports |= {int(ports.min()), int(ports.max())}
        sources, first, which = np.unique(flagged["src"], return_index=True, return_inverse=True)
        if len(self.sources) < MAX_SOURCES:
            both = np.sort(np.concatenate([self.sources, sources]))
            self.sources = both[np.append(True, both[1:] != both[:-1])][:MAX_SOURCES]
        sent = np.bincount(which, flagged["packets"] - flagged["replies"])
        for index in np.argsort(-sent, kind="stable")[: 10 * _SOURCES_SHOWN]:
            self.sent[address(flagged[first[index]], "src")] += int(sent[index])
        self.sent = Counter(dict(self.sent.most_common(_SOURCES_COUNTED)))

    def _filter(self) -> str:
        """For Wireshark: the few sources by name, or else everyone but the peers."""
        family = "ipv6" if ":" in self.victim else "ip"
        terms = [f"{family}.addr == {self.victim}"]
        peers = [name for name, _ in self.peers.values() if name != self.victim][:_PEERS_IN_FILTER]
        if len(self.sources) <= _SOURCES_SHOWN:
            terms.append(f"{family}.addr in {_as_set(self.sent)}")
        elif peers:
            terms.append(f"!({family}.addr in {_as_set(peers)})")
        if self.protocols.keys() == {TCP} and len(self.tcp_ports) == 1 and NO_PORT not in self.tcp_ports:
            terms.append(f"tcp.port == {min(self.tcp_ports)}")
        elif family == "ip":  # IPv6 names a protocol at the end of a chain of headers
            terms.append(f"ip.proto in {_as_set(number for number, _ in self.protocols.most_common())}")
        terms.append(f"frame.time_epoch >= {self.stamps_ns[0] // SECOND_NS}")
        return " && ".join([*terms, f"frame.time_epoch < {self.stamps_ns[1] // SECOND_NS + 1}"])


def _without_strays(flagged: np.ndarray) -> np.ndarray:
    """Leave out the protocols that have next to none of the packets, and are no flood by themselves."""
    protocol = flagged["protocol"]
    windows, packets = np.bincount(protocol), np.bincount(protocol, flagged["packets"])
    stray = (packets < _MINOR_SHARE * packets.sum()) & ~is_flood(windows, packets, KEEPING_SHARE)
    few = 0 < packets[stray].sum() < KEEPING_SHARE * packets.sum()  # a flood may go through all protocols
    return flagged.compress(~stray[protocol]) if few else flagged


def _as_set(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"
