"""From accused windows to incidents: one for each flood on a host or a subnet, each scanner and each storm."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlightning.detection.answers import ANSWERING_NS
from fedlightning.detection.attack import NAMED_IN_FILTER, Attack
from fedlightning.detection.cases import SPREAD, with_joint_scans, with_subnets
from fedlightning.detection.directions import turned_towards_victims, without_backscatter
from fedlightning.detection.evidence import QUIET_NS, SLOW_QUIET_NS
from fedlightning.detection.floods import KEEPING_SHARE, Flood, NormalTraffic, is_flood, sure_packets
from fedlightning.detection.networks import Network
from fedlightning.detection.scans import Scan
from fedlightning.detection.storms import Storm
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, is_among
from fedlightning.traffic.capture.packets import SECOND_NS, iso_time

Alert = dict[str, Any]
MAX_OPEN, _MAX_SUSPECTS = 1000, 10_000
_PROVEN_WINDOWS, _PROVEN_PACKETS = 10, 50  # fewer are the stragglers of an incident that has closed
_KINDS: dict[str, type[Attack]] = {kind.kind: kind for kind in (Flood, Scan, Storm)}


@dataclass
class Incident:
    """One attack.

    Attributes:
        active_ns: the end of the last slot in which it went on.
        labels: its windows, by label code.
        fingerprint: of what it was when it opened, so that no other incident has the same.
    """

    number: int
    attack: Attack
    opened_ns: int
    active_ns: int
    labels: Counter[int] = field(default_factory=Counter)
    fingerprint: str = ""

    @property
    def closes_ns(self) -> int:
        return self.active_ns + (SLOW_QUIET_NS if isinstance(self.attack, Flood) and self.attack.is_slow else QUIET_NS)

    def alert(self, event: str, time_ns: int, slot_ns: int, **more: object) -> Alert:
        attack = self.attack
        self.fingerprint = self.fingerprint or repr(
            (self.number, attack.victim, attack.stamps_ns, attack.packets, attack.bytes, int(attack.sources.sum()))
        )
        moments_ns = {"time": time_ns, "start": attack.start_ns, "end": attack.end_ns}
        return {
            "event": event,
            "id": self.fingerprint,
            "incident": self.number,
            "kind": attack.kind,
            "attack": attack.name(),
            "severity": attack.severity(),
            "victim": str(attack.victim),
            **{key: iso_time(moment_ns - attack.shift_ns) for key, moment_ns in moments_ns.items()},
            **attack.description(slot_ns, ended=event == "close"),
            **more,
        }

    def state(self) -> dict[str, Any]:
        numbers = [self.number, self.opened_ns, self.active_ns]
        return {"kind": self.attack.kind, "numbers": numbers, "id": self.fingerprint, "attack": self.attack.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], later_ns: int) -> "Incident":
        number, opened_ns, active_ns = state["numbers"]
        attack = _KINDS[state["kind"]].from_state(state["attack"], later_ns)
        return cls(number, attack, opened_ns + later_ns, active_ns + later_ns, fingerprint=state["id"])


Change = tuple[Alert, Incident]


class Incidents:
    """The incidents of one capture. They do not depend on how its slots are cut into calls.

    Attributes:
        opened: how many have opened, also in earlier captures.
        open: by their windows' `case`.
        closed: the recent ones, whose victims may still be answering.
        crowded_out: how often one could not open, as `MAX_OPEN` were.
    """

    def __init__(self, threshold: float, slot_ns: int, opened: int = 0) -> None:
        self.threshold, self.slot_ns, self.opened, self.crowded_out = threshold, slot_ns, opened, 0
        self.open: dict[int, Incident] = {}
        self.closed: dict[int, Incident] = {}
        self._suspects, self._normal = NO_VERDICTS, NormalTraffic()  # the first: accused, but too few for an incident

    def add(self, accused: Verdicts, normal: Verdicts, clock_ns: int) -> Iterator[Change]:
        """Take the windows of whole slots: the accused with their `cause` and `due`, and the others by slot."""
        self._normal.add(normal)
        accused = accused.sorted_by("due")
        cuts = np.flatnonzero(np.diff(accused["due"])) + 1
        for rows in np.split(np.arange(len(accused)), cuts) if len(accused) else ():
            yield from self._add_slot(accused.take(rows) if len(cuts) else accused)
        # A slot's verdicts come a second after its end, so the newest whole slot has ended before that.
        yield from self.advance((clock_ns - SECOND_NS) // self.slot_ns * self.slot_ns)

    def advance(self, judged_ns: int) -> Iterator[Change]:
        """All slots up to this time have been added."""
        for key, incident in sorted(self.open.items(), key=lambda item: item[1].closes_ns):
            if judged_ns >= incident.closes_ns:
                self.closed[key] = self.open.pop(key)
                yield incident.alert("close", incident.closes_ns, self.slot_ns, reason="quiet"), incident
        recent = [item for item in self.closed.items() if judged_ns - item[1].active_ns < ANSWERING_NS]
        self.closed = dict(recent[-MAX_OPEN:])

    def end(self, clock_ns: int, reason: str) -> Iterator[Change]:
        for incident in self.open.values():
            yield incident.alert("close", max(clock_ns, incident.active_ns), self.slot_ns, reason=reason), incident
        self.open.clear()

    def _add_slot(self, accused: Verdicts) -> Iterator[Change]:
        slot = int(accused["due"][0])
        now_ns = (slot + 1) * self.slot_ns
        yield from self.advance(now_ns - self.slot_ns)
        suspects = self._suspects.compress((self._suspects["due"] + 1) * self.slot_ns > now_ns - QUIET_NS)
        ongoing = {key: incident.attack for key, incident in self.open.items()}
        recent = [*(incident.attack for incident in self.closed.values()), *ongoing.values()]
        accused = without_backscatter(accused, suspects, recent)
        accused = turned_towards_victims(accused, np.append(np.fromiter(self.open, np.uint64), suspects["dst"]))
        spread = accused["dst"][accused["case"] == SPREAD]
        accused = accused.replace(case=np.where(accused["cause"] == Cause.MODEL, accused["dst"], accused["case"]))
        every = with_joint_scans(with_subnets(self._each_once(suspects, accused), ongoing, spread), ongoing)

        cases = Groups(every["case"])
        is_open, packets = is_among(cases.keys, np.fromiter(self.open, np.uint64)), cases.sums(every["packets"])
        enough = self._have_enough(every, cases, is_open)
        starting = np.flatnonzero(enough & ~is_open)
        starting, room = starting[np.argsort(-packets[starting], kind="stable")], MAX_OPEN - len(self.open)
        self.crowded_out += len(starting[room:])
        chosen = np.append(np.flatnonzero(enough & is_open), starting[:room])
        is_open[chosen] = True
        for key, rows in zip(cases.keys[chosen].tolist(), cases.rows_of(chosen), strict=True):
            windows_of_case = every if len(rows) == len(every) else every.take(rows)
            if key in self.open:
                self._extend(self.open[key], key, windows_of_case, slot)
                continue
            self.opened += 1
            cause = windows_of_case["cause"][0]
            attack = Scan() if cause == Cause.SCAN else Storm() if cause == Cause.STORM else Flood()
            self.open[key] = incident = Incident(self.opened, attack, now_ns, now_ns)
            self._extend(incident, key, windows_of_case, slot)
            yield incident.alert("open", now_ns, self.slot_ns), incident
        self._suspects = every.compress(~is_open[cases.which]).newest(_MAX_SUSPECTS).kept()

    def _have_enough(self, accused: Verdicts, cases: Groups, is_open: np.ndarray) -> np.ndarray:
        """Whether each case has the windows to open an incident, or to keep its incident going."""
        share, proven = np.where(is_open, KEEPING_SHARE, 1), accused["cause"] != Cause.MODEL
        enough: np.ndarray = is_flood(cases.sums(), cases.sums(sure_packets(accused)), share)
        if proven.any():
            windows, packets = cases.sums(proven), cases.sums(accused["packets"] * proven)
            enough |= (windows >= share * _PROVEN_WINDOWS) | (packets >= share * _PROVEN_PACKETS)
            for case in np.flatnonzero(is_open & ~enough & (windows > 0)):
                attack = self.open[int(cases.keys[case])].attack
                enough[case] = isinstance(attack, Flood) and attack.is_slow
        return enough

    def _extend(self, incident: Incident, key: int, accused: Verdicts, slot: int) -> None:
        attack, normal = incident.attack, NO_VERDICTS
        if isinstance(attack, Flood):
            if not attack.victim or key != accused["dst"][0]:  # the case is a subnet
                attack.victim = Network.around(accused, attack.victim)
            normal = self._normal.of(attack.victim, slot)
            excused = (normal["slot"] == slot) & normal["known"] & (normal["score"] >= self.threshold)
            attack.set_apart(normal.compress(excused))
        elif isinstance(attack, Scan) and not attack.has_work:
            scanners = accused.addresses("src", Groups(accused["src"]).first[:NAMED_IN_FILTER])
            normal = Verdicts.joined(self._normal.of(Network.parse(each), slot) for each in scanners)
        attack.add(accused, normal)
        incident.active_ns = (slot + 1) * self.slot_ns
        incident.labels.update({code: n for code, n in enumerate(np.bincount(accused["label"]).tolist()) if n})

    def _each_once(self, suspects: Verdicts, accused: Verdicts) -> Verdicts:
        """Both together. A window that a monitor has held back may have been accused by the model in its own slot."""
        late = (accused["due"] > accused["slot"]) & (accused["score"] >= self.threshold)
        if late.any():
            keys, held_back = (
                mix(each["src"] ^ each["dst"], each["first_ns"]) for each in (suspects, accused.compress(late))
            )
            suspects = suspects.compress(~is_among(keys, held_back))
            accused = accused.compress(~(late & is_among(accused["case"], np.fromiter(self.open, np.uint64))))
        return Verdicts.joined([suspects, accused])
