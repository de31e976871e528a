"""From flagged windows to incidents: one for each victim and flood."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlightning.detection.answers import ANSWERING_NS, REQUEST, SOLICITED
from fedlightning.detection.flood import (
    KEEPING_SHARE,
    OPENING_WINDOWS,
    Flood,
    NormalTraffic,
    address,
    is_flood,
    sure_packets,
    turn_round,
)
from fedlightning.detection.scoring import NO_VERDICTS, Scored
from fedlightning.traffic.capture.packets import SECOND_NS, iso_time

Alert = dict[str, Any]
QUIET_NS = 30 * SECOND_NS  # windows add up to a flood within this time, and an incident closes after it
MAX_OPEN, _MAX_SUSPECTS = 1000, 10_000
_WELL_KNOWN_PORTS = 1024


@dataclass
class Incident:
    """One flood on one victim.

    Attributes:
        active_ns: the end of the last slot in which it went on.
        labels: its flagged windows, by label code.
    """

    number: int
    flood: Flood
    opened_ns: int
    active_ns: int
    labels: Counter[int] = field(default_factory=Counter)

    def add(self, flagged: np.ndarray, normal: np.ndarray) -> None:
        self.flood.add(flagged, normal)
        self.labels.update({code: count for code, count in enumerate(np.bincount(flagged["label"]).tolist()) if count})

    def alert(self, event: str, time_ns: int, **more: object) -> Alert:
        flood = self.flood
        moments_ns = {"time": time_ns, "start": flood.start_ns, "end": flood.end_ns}
        times = {key: iso_time(moment_ns - flood.shift_ns) for key, moment_ns in moments_ns.items()}
        return {"event": event, "incident": self.number, "victim": flood.victim, **times, **flood.description(), **more}


class Incidents:
    """The incidents of one capture. They do not depend on how its slots are cut into calls.

    Attributes:
        opened: how many have opened, also in earlier captures.
    """

    def __init__(self, threshold: float, slot_ns: int, opened: int = 0) -> None:
        self.threshold, self.slot_ns, self.opened = threshold, slot_ns, opened
        self.open: dict[int, Incident] = {}
        self._suspects: deque[np.ndarray] = deque()  # by slot, the recent flagged windows of hosts without an incident
        self._closed: dict[int, Incident] = {}  # whose victims may still be answering
        self._normal, self._now_ns = NormalTraffic(), 0

    def add(self, scored: Scored) -> Iterator[tuple[Alert, Incident]]:
        is_flagged = scored.verdicts["score"] >= self.threshold
        self._normal.add(scored.verdicts.compress(~is_flagged))
        flagged = scored.verdicts.compress(is_flagged)
        flagged = flagged.take(np.argsort(flagged["slot"], kind="stable"))
        cuts = np.flatnonzero(np.diff(flagged["slot"])) + 1
        for slot in np.split(flagged, cuts) if len(flagged) else ():
            yield from self._add_slot(slot)
        # A slot's verdicts come a second after its end, so the newest whole slot has ended before that.
        yield from self.advance((scored.clock_ns - SECOND_NS) // self.slot_ns * self.slot_ns)

    def advance(self, judged_ns: int) -> Iterator[tuple[Alert, Incident]]:
        """All slots up to this time have been added."""
        for key, incident in sorted(self.open.items(), key=lambda item: item[1].active_ns):
            if judged_ns >= incident.active_ns + QUIET_NS:
                self._closed[key] = self.open.pop(key)
                yield incident.alert("close", incident.active_ns + QUIET_NS, reason="quiet"), incident

    def end(self, clock_ns: int, reason: str) -> Iterator[tuple[Alert, Incident]]:
        for incident in self.open.values():
            yield incident.alert("close", max(clock_ns, incident.active_ns), reason=reason), incident
        self.open.clear()

    def _add_slot(self, flagged: np.ndarray) -> Iterator[tuple[Alert, Incident]]:
        now_ns = (int(flagged["slot"][0]) + 1) * self.slot_ns
        self._now_ns = now_ns
        yield from self.advance(now_ns - self.slot_ns)

        slot, victims = int(flagged["slot"][0]), np.array(list(self.open), np.uint64)
        while self._suspects and (self._suspects[0]["slot"][0] + 1) * self.slot_ns <= now_ns - QUIET_NS:
            self._suspects.popleft()
        flagged = self._without_backscatter(flagged)
        _turn_towards_victims(flagged, np.concatenate([victims, *(earlier["dst"] for earlier in self._suspects)]))
        known = np.isin(flagged["dst"], victims)
        suspects = np.concatenate([*self._suspects, flagged.compress(~known)])
        going_on = _by_victim(flagged.compress(known), KEEPING_SHARE)
        starting = _by_victim(suspects, 1)[: MAX_OPEN - len(self.open)]
        normal = self._normal.around([key for key, _ in going_on + starting], slot)
        for key, windows in going_on:
            self.open[key].add(windows, normal.get(key, NO_VERDICTS))
            self.open[key].active_ns = now_ns
        for key, windows in starting:
            self.opened += 1
            self.open[key] = incident = Incident(self.opened, Flood(address(windows[0], "dst")), now_ns, now_ns)
            incident.add(windows, normal.get(key, NO_VERDICTS))
            yield incident.alert("open", now_ns), incident
        left = suspects.compress(~np.isin(suspects["dst"], np.array(list(self.open), np.uint64)))[-_MAX_SUSPECTS:]
        self._suspects = deque(np.split(left, np.flatnonzero(np.diff(left["slot"])) + 1) if len(left) else ())

    def _without_backscatter(self, flagged: np.ndarray) -> np.ndarray:
        """Leave out a victim's answers to a flood's sources, or turn them round where the source goes on.

        A reflection consists of answers too, but their senders have not been flooded by their receiver.
        """
        self._closed = {
            key: incident
            for key, incident in list(self._closed.items())[-MAX_OPEN:]
            if abs(self._now_ns - incident.active_ns) <= ANSWERING_NS
        }
        answer, solicited = flagged["role"] != REQUEST, flagged["role"] == SOLICITED
        if not answer.any():
            return flagged
        requests = np.concatenate([*self._suspects, flagged])
        starting = _by_victim(requests.compress(requests["role"] == REQUEST), 1)
        sources = [(key, windows["src"]) for key, windows in starting]
        sources += [(key, incident.flood.sources) for key, incident in (*self._closed.items(), *self.open.items())]
        victims = np.array([victim for victim, _ in sources], np.uint64)
        answers = np.flatnonzero(answer & np.isin(flagged["src"], victims))
        backscatter, senders = np.zeros(len(flagged), bool), flagged["src"][answers]
        for victim, hosts in sources:
            if len(chosen := answers[senders == victim]):
                backscatter[chosen] |= solicited[chosen] | np.isin(flagged["dst"][chosen], hosts)
        unanswered = backscatter & (flagged["replies"] == 0)
        turn_round(flagged, backscatter | solicited)
        return flagged.compress(~unanswered)


def _turn_towards_victims(flagged: np.ndarray, earlier: np.ndarray) -> None:
    """Turn round the windows that a victim began, in place.

    The victim is the end that receives more flagged windows. Of a few answered flows, which may start with a reply in
    any slot, it is the `earlier` victim or else the end with a well-known port.
    """
    hosts, which = np.unique(np.stack([flagged["src"], flagged["dst"]]), return_inverse=True)
    src, dst = which.reshape(2, -1)
    received = np.bincount(dst, minlength=len(hosts))
    few = (received[dst] < OPENING_WINDOWS) & (flagged["replies"] > 0) & ~np.isin(flagged["dst"], earlier)
    serves = (flagged["src_port"] < _WELL_KNOWN_PORTS) & (flagged["dst_port"] >= _WELL_KNOWN_PORTS)
    turn_round(flagged, (received[src] > received[dst]) | (few & (serves | np.isin(flagged["src"], earlier))))


def _by_victim(flagged: np.ndarray, share: float) -> list[tuple[int, np.ndarray]]:
    """The windows of the hosts that have this share of the opening numbers, those with the most first."""
    hosts, which, windows = np.unique(flagged["dst"], return_inverse=True, return_counts=True)
    packets = np.bincount(which, sure_packets(flagged), len(hosts))
    enough = np.flatnonzero(is_flood(windows, packets, share))
    order, ends = np.argsort(which, kind="stable"), np.cumsum(windows)
    return [
        (int(hosts[host]), flagged.take(order[ends[host] - windows[host] : ends[host]]))
        for host in enough[np.argsort(-packets[enough], kind="stable")][:MAX_OPEN]
    ]
