"""From accused windows to incidents: one for each flood on a host or a subnet, each scanner and each storm."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlightning.detection.answers import ANSWERING_NS, REQUEST, SOLICITED
from fedlightning.detection.attack import MAX_SOURCES, Attack
from fedlightning.detection.evidence import QUIET_NS, SLOW_QUIET_NS
from fedlightning.detection.floods import KEEPING_SHARE, OPENING_WINDOWS, Flood, NormalTraffic, is_flood, sure_packets
from fedlightning.detection.networks import Network
from fedlightning.detection.scans import Scan
from fedlightning.detection.services import subnets
from fedlightning.detection.storms import Storm
from fedlightning.detection.subnets import SUBNET_BITS
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, find, is_among
from fedlightning.traffic.capture.packets import SECOND_NS, iso_time

Alert = dict[str, Any]
MAX_OPEN, _MAX_SUSPECTS = 1000, 10_000
SUBNET_HOSTS = 5  # flooded alike in one /16, these are one incident
_PROVEN_WINDOWS, _PROVEN_PACKETS = 10, 50  # fewer are the stragglers of an incident that has closed
_WELL_KNOWN_PORTS = 1024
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
        accused = self._without_backscatter(accused, suspects)
        accused = _turned_towards_victims(accused, np.append(np.fromiter(self.open, np.uint64), suspects["dst"]))
        accused = accused.replace(case=np.where(accused["cause"] == Cause.MODEL, accused["dst"], accused["case"]))
        every = self._with_subnets(self._each_once(suspects, accused))

        cases = Groups(every["case"])
        is_open, proven = is_among(cases.keys, np.fromiter(self.open, np.uint64)), every["cause"] != Cause.MODEL
        packets, share = cases.sums(every["packets"]), np.where(is_open, KEEPING_SHARE, 1)
        enough = is_flood(cases.sums(), cases.sums(sure_packets(every)), share)
        if proven.any():
            windows = cases.sums(proven)
            enough |= (windows >= share * _PROVEN_WINDOWS) | (
                cases.sums(every["packets"] * proven) >= share * _PROVEN_PACKETS
            )
            for case in np.flatnonzero(is_open & ~enough & (windows > 0)):
                attack = self.open[int(cases.keys[case])].attack
                enough[case] = isinstance(attack, Flood) and attack.is_slow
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

    def _extend(self, incident: Incident, key: int, accused: Verdicts, slot: int) -> None:
        attack, normal = incident.attack, NO_VERDICTS
        if isinstance(attack, Flood):
            if not attack.victim or key != accused["dst"][0]:  # the case is a subnet
                attack.victim = Network.around(accused, attack.victim)
            normal = self._normal.of(attack.victim, slot)
            excused = (normal["slot"] == slot) & normal["known"] & (normal["score"] >= self.threshold)
            attack.set_apart(normal.compress(excused))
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

    def _with_subnets(self, accused: Verdicts) -> Verdicts:
        """Give the case of their subnet to the floods within a flooded one, and to several alike that begin at once."""
        cases = Groups(accused["case"])
        firsts = accused.take(cases.first)
        on_host = (firsts["case"] == firsts["dst"]) & ~is_among(cases.keys, np.fromiter(self.open, np.uint64))
        if not on_host.any():
            return accused
        subnet, packets = subnets(firsts, "dst", SUBNET_BITS), cases.sums(accused["packets"])
        neighbours = Groups(np.where(on_host, subnet, cases.keys ^ np.uint64(1)))
        alike = on_host & (packets >= KEEPING_SHARE * neighbours.highest(packets)[neighbours.which])
        starts = is_flood(cases.sums(), cases.sums(sure_packets(accused)), 1) | (firsts["cause"] != Cause.MODEL)
        joins = alike & (neighbours.total(alike) >= SUBNET_HOSTS) & (neighbours.total(alike & starts) > 0)
        flooded = is_among(subnet, np.append(np.fromiter(self.open, np.uint64), cases.keys))
        for key in Groups(subnet[on_host & flooded]).keys.tolist():
            victim = self.open[key].attack.victim if key in self.open else None
            victim = victim or Network.around(accused.compress(accused["case"] == key), None)
            joins |= on_host & victim.has(firsts, "dst")
        return accused.replace(case=np.where(joins, subnet, cases.keys)[cases.which]) if joins.any() else accused

    def _without_backscatter(self, accused: Verdicts, suspects: Verdicts) -> Verdicts:
        """Leave out the answers to a scanner or to a flood's sources, or turn them round where the source goes on.

        A reflection consists of answers too, but their senders have not been flooded by their receiver.
        """
        places = np.flatnonzero((accused["role"] != REQUEST) & (accused["cause"] < Cause.SCAN))
        if not len(places):
            return accused
        answers, every = accused.take(places), Verdicts.joined([suspects, accused])
        solicited, requests = answers["role"] == SOLICITED, every.compress(every["role"] == REQUEST)
        victims = Groups(requests["dst"])
        starts = is_flood(victims.sums(), victims.sums(sure_packets(requests)), 1)[victims.which]
        requests = requests.compress(starts | (requests["cause"] != Cause.MODEL))
        backscatter = solicited & is_among(answers["src"], requests["dst"])
        backscatter |= is_among(mix(answers["src"], answers["dst"]), mix(requests["dst"], requests["src"]))
        for incident in (*self.closed.values(), *self.open.values()):
            attack = incident.attack
            if attack.victim and (theirs := attack.victim.has(answers, "src")).any():
                backscatter |= theirs & (
                    solicited | attack.has_sources(answers["dst"]) | (len(attack.sources) >= MAX_SOURCES)
                )
        turn, leave = np.zeros(len(accused), bool), np.zeros(len(accused), bool)
        by_model = answers["cause"] == Cause.MODEL
        turn[places] = (backscatter | solicited) & by_model
        leave[places] = backscatter & ((answers["replies"] == 0) | ~by_model)
        return accused.turned(turn).compress(~leave)


def _turned_towards_victims(accused: Verdicts, earlier: np.ndarray) -> Verdicts:
    """With the flagged windows that a victim began turned round.

    The victim is the end that receives more flagged windows. Of a few answered flows, which may start with a reply in
    any slot, it is the `earlier` victim or else the end with a well-known port.
    """
    by_model = accused["cause"] == Cause.MODEL
    if not by_model.any():
        return accused
    receivers = Groups(accused["dst"])
    received = receivers.sizes
    by_sender = np.append(receivers.sums(), 0)[find(accused["src"], receivers.keys)]
    turn = by_sender > received
    if (few := (received < OPENING_WINDOWS) & (accused["replies"] > 0)).any():
        serves = (accused["src_port"] < _WELL_KNOWN_PORTS) & (accused["dst_port"] >= _WELL_KNOWN_PORTS)
        turn |= few & ~is_among(accused["dst"], earlier) & (serves | is_among(accused["src"], earlier))
    return accused.turned(turn & by_model)
