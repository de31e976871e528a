"""From flagged windows to incidents: one for each victim and flood."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlightning.detection.scoring import Scored
from fedlightning.traffic.capture.packets import SECOND_NS, address_text, iso_time, protocol_name

Alert = dict[str, Any]
OPENING_WINDOWS, OPENING_PACKETS = 20, 500  # flagged for one host within `QUIET_NS`
SURE_SCORE = 0.9  # a window's packets count only from this score, or one doubtful busy flow would open an incident
KEEPING_SHARE = 0.25  # of either number, in one slot
_WELL_KNOWN_PORTS = 1024
QUIET_NS = 30 * SECOND_NS
MAX_OPEN, MAX_SOURCES, _SOURCES_SHOWN, _MAX_SUSPECTS = 1000, 1 << 20, 5, 10_000


@dataclass
class Incident:
    """The flagged windows of one victim so far. `labels` counts them by label code."""

    number: int
    victim: str
    start_ns: int
    end_ns: int
    opened_ns: int
    active_ns: int
    windows: int = 0
    packets: int = 0
    bytes: int = 0
    score_sum: float = 0.0
    sources: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    busiest: Counter[str] = field(default_factory=Counter)
    protocols: Counter[int] = field(default_factory=Counter)
    labels: Counter[int] = field(default_factory=Counter)

    def add(self, flagged: np.ndarray) -> None:
        self.start_ns = min(self.start_ns, int(flagged["first_ns"].min()))
        self.end_ns = max(self.end_ns, int(flagged["last_ns"].max()))
        self.windows += len(flagged)
        self.packets += int(flagged["packets"].sum())
        self.bytes += int(flagged["bytes"].sum())
        self.score_sum += float(flagged["score"].sum())
        for counter, name in ((self.protocols, "protocol"), (self.labels, "label")):
            counter.update({value: count for value, count in enumerate(np.bincount(flagged[name]).tolist()) if count})
        sources, first, which = np.unique(flagged["src"], return_index=True, return_inverse=True)
        if len(self.sources) < MAX_SOURCES:
            self.sources = _union(self.sources, sources)[:MAX_SOURCES]
        packets = np.bincount(which, flagged["packets"])
        for index in np.argsort(-packets, kind="stable")[: 10 * _SOURCES_SHOWN]:
            self.busiest[_address(flagged[first[index]], "src")] += int(packets[index])
        self.busiest = Counter(dict(self.busiest.most_common(100 * _SOURCES_SHOWN)))

    def alert(self, event: str, time_ns: int, **more: object) -> Alert:
        seconds = max((self.end_ns - self.start_ns) / SECOND_NS, 0.001)
        six, protocols = ":" in self.victim, [number for number, _ in self.protocols.most_common()]
        terms = [f"{'ipv6' if six else 'ip'}.addr == {self.victim}"]
        if not six:  # IPv6 names a protocol at the end of a chain of headers
            terms.append(f"ip.proto in {{{', '.join(map(str, protocols))}}}")
        terms += [
            f"frame.time_epoch >= {self.start_ns // SECOND_NS}",
            f"frame.time_epoch < {self.end_ns // SECOND_NS + 1}",
        ]
        return {
            "event": event,
            "incident": self.number,
            "victim": self.victim,
            "time": iso_time(time_ns),
            "start": iso_time(self.start_ns),
            "end": iso_time(self.end_ns),
            "sources": len(self.sources),
            "top_sources": [address for address, _ in self.busiest.most_common(_SOURCES_SHOWN)],
            "protocols": list(map(protocol_name, protocols)),
            "windows": self.windows,
            "packets": self.packets,
            "packets_per_second": round(self.packets / seconds, 1),
            "bits_per_second": round(8 * self.bytes / seconds),
            "score": round(self.score_sum / self.windows, 6),
            "filter": " && ".join(terms),
            **more,
        }


class Incidents:
    """The incidents of one capture. They do not depend on how its slots are cut into calls.

    Attributes:
        opened: how many have opened, also in earlier captures.
    """

    def __init__(self, threshold: float, slot_ns: int, opened: int = 0) -> None:
        self.threshold, self.slot_ns, self.opened = threshold, slot_ns, opened
        self.open: dict[int, Incident] = {}
        self._suspects: deque[np.ndarray] = deque()  # by slot, the recent flagged windows of hosts without an incident
        self._now_ns = 0

    def add(self, scored: Scored) -> Iterator[tuple[Alert, Incident]]:
        flagged = scored.verdicts.compress(scored.verdicts["score"] >= self.threshold)
        flagged = flagged.take(np.lexsort((flagged["slot"], flagged["era"])))
        cuts = np.flatnonzero(np.diff(flagged["slot"]) | np.diff(flagged["era"])) + 1
        for slot in np.split(flagged, cuts) if len(flagged) else ():
            yield from self._add_slot(slot)
        # A slot's verdicts come a second after its end, so the newest whole slot has ended before that.
        yield from self.advance((scored.clock_ns - SECOND_NS) // self.slot_ns * self.slot_ns)

    def advance(self, judged_ns: int) -> Iterator[tuple[Alert, Incident]]:
        """All slots up to this time have been added."""
        for key, incident in sorted(self.open.items(), key=lambda item: item[1].active_ns):
            if judged_ns >= incident.active_ns + QUIET_NS:
                yield self.open.pop(key).alert("close", incident.active_ns + QUIET_NS, reason="quiet"), incident

    def end(self, clock_ns: int, reason: str) -> Iterator[tuple[Alert, Incident]]:
        for incident in self.open.values():
            yield incident.alert("close", max(clock_ns, incident.active_ns), reason=reason), incident
        self.open.clear()

    def _add_slot(self, flagged: np.ndarray) -> Iterator[tuple[Alert, Incident]]:
        now_ns = (int(flagged["slot"][0]) + 1) * self.slot_ns
        if now_ns < self._now_ns:  # the clock has stepped back, and a flood goes on
            self._suspects.clear()
            for incident in self.open.values():
                incident.active_ns = min(incident.active_ns, now_ns)
        self._now_ns = now_ns
        yield from self.advance(now_ns - self.slot_ns)

        victims = np.array(list(self.open), np.uint64)
        _turn_towards_victims(flagged, np.concatenate([victims, *(slot["dst"] for slot in self._suspects)]))
        known = np.isin(flagged["dst"], victims)
        for key, own in _by_victim(flagged.compress(known), KEEPING_SHARE):
            self.open[key].add(own)
            self.open[key].active_ns = now_ns
        while self._suspects and (self._suspects[0]["slot"][0] + 1) * self.slot_ns <= now_ns - QUIET_NS:
            self._suspects.popleft()
        suspects = np.concatenate([*self._suspects, flagged.compress(~known)])
        for key, own in _by_victim(suspects, 1)[: MAX_OPEN - len(self.open)]:
            self.opened += 1
            start_ns = int(own["first_ns"].min())
            incident = Incident(self.opened, _address(own[0], "dst"), start_ns, start_ns, now_ns, now_ns)
            self.open[key] = incident
            incident.add(own)
            yield incident.alert("open", now_ns), incident
        left = suspects.compress(~np.isin(suspects["dst"], np.array(list(self.open), np.uint64)))[-_MAX_SUSPECTS:]
        self._suspects = deque(np.split(left, np.flatnonzero(np.diff(left["slot"])) + 1) if len(left) else ())


def _turn_towards_victims(flagged: np.ndarray, earlier: np.ndarray) -> None:
    """Turn round the windows that a victim began, such as repeated SYN-ACKs, in place.

    The victim is the end that receives more flagged windows. Of a few answered flows, which may start with a reply in
    any slot, it is the `earlier` victim or else the end with a well-known port.
    """
    hosts, which = np.unique(np.stack([flagged["src"], flagged["dst"]]), return_inverse=True)
    src, dst = which.reshape(2, -1)
    received = np.bincount(dst, minlength=len(hosts))
    few = (received[dst] < OPENING_WINDOWS) & (flagged["replies"] > 0) & ~np.isin(flagged["dst"], earlier)
    serves = (flagged["src_port"] < _WELL_KNOWN_PORTS) & (flagged["dst_port"] >= _WELL_KNOWN_PORTS)
    turned = (received[src] > received[dst]) | (few & (serves | np.isin(flagged["src"], earlier)))
    for part in ("", "_high", "_low", "_port") if turned.any() else ():
        one, other = flagged[f"src{part}"], flagged[f"dst{part}"]
        one[turned], other[turned] = other[turned], one[turned]


def _by_victim(flagged: np.ndarray, share: float) -> list[tuple[int, np.ndarray]]:
    """The windows of the hosts that have this share of the opening numbers, those with the most first."""
    hosts, which, windows = np.unique(flagged["dst"], return_inverse=True, return_counts=True)
    packets = np.bincount(which, flagged["packets"] * (flagged["score"] >= SURE_SCORE), len(hosts))
    enough = np.flatnonzero((windows >= share * OPENING_WINDOWS) | (packets >= share * OPENING_PACKETS))
    order, ends = np.argsort(which, kind="stable"), np.cumsum(windows)
    return [
        (int(hosts[host]), flagged.take(order[ends[host] - windows[host] : ends[host]]))
        for host in enough[np.argsort(-packets[enough], kind="stable")][:MAX_OPEN]
    ]


def _union(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    both = np.sort(np.concatenate([one, other]))
    return both[np.append(True, both[1:] != both[:-1])]


def _address(verdict: Any, end: str) -> str:
    return address_text(int(verdict["ip_version"]), int(verdict[f"{end}_high"]), int(verdict[f"{end}_low"]))
