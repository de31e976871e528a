"""What a flood consists of. A victim's normal peers get flagged beside it, and must not be blamed for it."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlightning.detection.answers import talks
from fedlightning.detection.attack import MINOR_SHARE, NAMED_IN_FILTER, Attack, as_set, keep_top
from fedlightning.detection.flood_names import FRAGMENTS, HELD_OPEN, flood_names
from fedlightning.detection.networks import Network
from fedlightning.detection.verdicts import Cause, Verdicts
from fedlightning.traffic.capture.groups import Groups, is_among
from fedlightning.traffic.capture.packets import TCP, TCP_FLAGS

OPENING_WINDOWS, OPENING_PACKETS = 20, 500  # flagged for one host, these make a flood
SURE_SCORE = 0.9  # a window's packets count only from this score, or one doubtful busy flow would open an incident
KEEPING_SHARE = 0.25  # of either number, in one slot, keeps a flood going
SPARE_PACKETS = KEEPING_SHARE * OPENING_PACKETS  # in a slot, beyond twice its usual: a peer retries when shut out
_SLOW_RATE = 20  # packets a second, below which a flood may pause for minutes
_MAX_PEERS, _PEERS_IN_FILTER = 1000, 200
_HISTORY_SLOTS, _HISTORY_WINDOWS = 30, 100_000


def is_flood(windows: Any, sure_packets: Any, share: Any) -> Any:
    """Whether these counts, or each of two arrays', have this share of either opening number."""
    return (windows >= share * OPENING_WINDOWS) | (sure_packets >= share * OPENING_PACKETS)


def sure_packets(verdicts: Verdicts) -> np.ndarray:
    return np.where(verdicts["score"] >= SURE_SCORE, verdicts["packets"], 0)


class NormalTraffic:
    """The recent windows of one capture that were not accused."""

    def __init__(self) -> None:
        self._parts: deque[Verdicts] = deque()

    def add(self, verdicts: Verdicts) -> None:
        """Take windows in the order of their slots."""
        if len(verdicts):
            room, oldest, earlier = _HISTORY_WINDOWS, verdicts["slot"][0] - _HISTORY_SLOTS, self._parts
            self._parts = deque([verdicts])
            while earlier and room > 0 and len(part := earlier.pop()) and part["slot"][-1] > oldest:
                self._parts.appendleft(part.compress(part["slot"] > oldest).newest(room).kept())
                room -= len(self._parts[0])

    def of(self, victim: Network, slot: int) -> Verdicts:
        """A victim's windows up to this slot, turned so that it is their destination.

        A window between two hosts of a subnet comes both ways round, as each is the other's peer.
        """
        received, sent = [], []  # apart, so that the order does not depend on how slots were cut into parts
        for part in self._parts:
            bounds = np.searchsorted(part["slot"], [slot - _HISTORY_SLOTS, slot], "right")
            recent = part if bounds[1] - bounds[0] == len(part) else part.take(np.arange(*bounds))
            inward, outward = victim.has(recent, "dst"), victim.has(recent, "src")
            received.append(recent.compress(inward))
            sent.append(recent.turned(outward).compress(outward))
        return Verdicts.joined([*received, *sent])


@dataclass
class Flood(Attack):
    """A flood on a host or a subnet, without the traffic of the victim's peers.

    Attributes:
        peers: by hash, each normal peer's address and its usual packets in a slot.
        names: what its windows are called, weighted by packets.
        has_work: whether a source has ordinary traffic with the victim too.
    """

    kind = "flood"
    peers: dict[int, tuple[str, float]] = field(default_factory=dict)
    names: Counter[str] = field(default_factory=Counter)
    has_work: bool = False

    def add(self, accused: Verdicts, normal: Verdicts) -> None:
        by_model = accused["cause"] == Cause.MODEL
        proven, flagged = accused.compress(~by_model), accused.compress(by_model)
        if len(proven):
            self.count(proven)
            for host in np.array(list(self.peers), np.uint64)[self.has_sources(np.array(list(self.peers), np.uint64))]:
                del self.peers[int(host)]
        self._learn_peers(normal.compress((normal["slot"] < accused["slot"].min()) & ~_is_handshake(normal)))
        if len(flagged):
            flagged = _without_strays(_without_polling(flagged.compress(~self._from_peers(flagged, normal))))
        if len(flagged):
            self.count(flagged)
        plausible = normal.compress(talks(normal) | normal["known"])
        blamed = self.has_sources(plausible["src"])
        self.has_work |= bool(blamed.any())
        self._note_peers(plausible.compress(~blamed))

    def count(self, accused: Verdicts) -> None:
        super().count(accused)
        self.names += flood_names(accused)

    def name(self) -> str:
        """That of most packets. Fragments without ports belong to what the others show."""
        (first, _), *rest = self.names.most_common(2)
        hidden = first == FRAGMENTS and rest and rest[0][1] >= MINOR_SHARE * self.names.total()
        return rest[0][0] if hidden else first

    @property
    def is_slow(self) -> bool:
        """Whether it is one that only the baseline shows, and that may pause."""
        by_baseline = self.causes.keys() - {Cause.MODEL, Cause.SUBNET, Cause.SCAN}
        return bool(by_baseline) and (self.packets < _SLOW_RATE * self.seconds or self.name() == HELD_OPEN)

    def filter_terms(self, ended: bool) -> list[str]:
        """The few sources by name, or else everyone but the peers."""
        assert self.victim
        family, victim = self.family, str(self.victim)
        peers = [name for name, _ in self.peers.values() if name != victim][:_PEERS_IN_FILTER]
        terms = [f"{family}.addr == {victim}"]
        if len(self.sources) <= min(NAMED_IN_FILTER, max(self.packets // 20, 1)):  # or each packet brings a new one
            terms.append(f"{family}.addr in {as_set(self.sent)}")
        elif peers and self.victim.free_bits:  # the subnet's hosts are each other's peers, and answer the flood too
            inward = f"{family}.dst == {victim} && !({family}.src in {as_set(peers)})"
            outward = f"{family}.src == {victim} && !({family}.dst in {as_set(peers)})"
            terms = [f"(({inward}) || ({outward}))" if self.traits["replies"] else inward]
        elif peers:
            terms.append(f"!({family}.addr in {as_set(peers)})")
        return terms + self.transport_terms(by_connection=ended or self.has_work)

    def set_apart(self, windows: Verdicts) -> None:
        """Count flagged windows as those of peers."""
        hosts = Groups(windows["src"])
        names = windows.addresses("src", hosts.first[:_MAX_PEERS])
        self.peers_flagged.update(dict(zip(names, map(int, hosts.sums(windows["packets"])), strict=False)))
        keep_top(self.peers_flagged)
        self._note_peers(windows)

    def _learn_peers(self, earlier: Verdicts) -> None:
        """A peer was there in two slots or more. One slot may hold the start of the flood."""
        groups = Groups(earlier["src"])
        hosts, slots, packets = (
            groups.keys,
            groups.distinct(earlier["slot"])[groups.first],
            groups.sums(earlier["packets"]),
        )
        regular = np.flatnonzero(slots > 1)
        regular = regular[np.argsort(-packets[regular], kind="stable")][: _MAX_PEERS - len(self.peers)]
        names = dict(zip(regular.tolist(), earlier.addresses("src", groups.first[regular]), strict=True))
        # In a capture that starts within a flood, a peer may have been counted before it was known.
        blamed = regular[self.has_sources(hosts[regular])]
        few = 0 < len(blamed) <= MINOR_SHARE * len(self.sources)
        if few and sum(self.sent[names[index]] for index in blamed) <= MINOR_SHARE * self.packets:
            self.sources = np.delete(self.sources, np.searchsorted(self.sources, hosts[blamed]))
            self.peers_flagged.update({names[index]: self.sent.pop(names[index], 0) for index in blamed})
        for index in regular[~self.has_sources(hosts[regular])]:
            self.peers.setdefault(int(hosts[index]), (names[index], float(packets[index] / slots[index])))

    def _note_peers(self, windows: Verdicts) -> None:
        """Add the sources of these windows, whose usual rate is unknown."""
        hosts = Groups(windows["src"])
        new = np.flatnonzero(~np.isin(hosts.keys, np.fromiter(self.peers, np.uint64)))[: _MAX_PEERS - len(self.peers)]
        for host, name in zip(hosts.keys[new].tolist(), windows.addresses("src", hosts.first[new]), strict=True):
            self.peers[host] = name, 0.0

    def _from_peers(self, flagged: Verdicts, normal: Verdicts) -> np.ndarray:
        """Which windows are of hosts that keep to a normal rate, and have normal windows or a TCP conversation."""
        known = np.fromiter(self.peers, np.uint64)
        plausible = Groups(np.concatenate([flagged["src"][talks(flagged)], normal["src"]])).keys
        candidate = is_among(flagged["src"], np.concatenate([known, plausible[~self.has_sources(plausible)]]))
        if not candidate.any():
            return candidate
        groups = Groups(flagged["src"])
        hosts, which = groups.keys, groups.which
        packets, slots = groups.sums(flagged["packets"]), len(Groups(flagged["slot"]))
        was_there, usual = is_among(hosts, known), np.zeros(len(hosts))
        usual[was_there] = [self.peers[host][1] for host in hosts[was_there].tolist()]
        peer = candidate[groups.first] & (packets / slots <= 2 * usual + SPARE_PACKETS)

        if min(peer[which].mean(), packets[peer].sum() / packets.sum()) >= KEEPING_SHARE:
            peer &= was_there  # too much to be bystanders: an HTTP flood holds conversations too
            rest = ~peer[which]
            if not self.windows and not is_flood(rest.sum(), sure_packets(flagged)[rest].sum(), 1):
                peer &= packets < KEEPING_SHARE * packets.max()  # peers are all there is, so the busiest are the flood
        for host in hosts[was_there & ~peer].tolist():
            del self.peers[host]
        self.set_apart(flagged.compress(peer[which]))
        return peer[which]


def _is_handshake(windows: Verdicts) -> np.ndarray:
    """A SYN or SYN-ACK that nothing comes of, as an earlier flood leaves them."""
    return (
        (windows["tcp_flags"] & TCP_FLAGS["syn"] > 0)
        & (windows["flags_seen"] & TCP_FLAGS["psh"] == 0)
        & ~talks(windows)
    )


def _without_polling(flagged: Verdicts) -> Verdicts:
    """Beside a flood that carries no data, leave out the few windows that do: its source may be a peer that polls."""
    has_data, packets = (flagged["sends"] | flagged["gets"]) & (flagged["protocol"] == TCP), flagged["packets"]
    answered = has_data & (flagged["replies"] > 0)
    few = 0 < packets.sum(where=answered) < KEEPING_SHARE * packets.sum(where=~has_data)
    return flagged.compress(~answered) if few else flagged


def _without_strays(flagged: Verdicts) -> Verdicts:
    """Leave out the protocols that have next to none of the packets, and are no flood by themselves."""
    protocol = flagged["protocol"]
    if not len(flagged) or protocol.min() == protocol.max():
        return flagged
    windows, packets = np.bincount(protocol), np.bincount(protocol, flagged["packets"])
    stray = (packets < MINOR_SHARE * packets.sum()) & ~is_flood(windows, packets, KEEPING_SHARE)
    few = 0 < packets[stray].sum() < KEEPING_SHARE * packets.sum()  # a flood may go through all protocols
    return flagged.compress(~stray[protocol]) if few else flagged
