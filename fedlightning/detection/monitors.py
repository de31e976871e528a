"""From scored windows to incidents and notices. Each window counts towards one attack at most."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedlightning.detection.cases import SPREAD
from fedlightning.detection.conversations import Conversations
from fedlightning.detection.detector import Detector
from fedlightning.detection.deviations import Deviations
from fedlightning.detection.evidence import Evidence
from fedlightning.detection.incidents import Alert, Incident, Incidents
from fedlightning.detection.notices import Notices
from fedlightning.detection.probes import arp_requests, as_probes
from fedlightning.detection.scans import Scans
from fedlightning.detection.storms import Storms
from fedlightning.detection.subnets import SubnetFloods
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture.groups import Groups

Finding = tuple[Alert, Incident | None]
_CROWD = 1000


class Monitors:
    """Those of one capture.

    Attributes:
        allowed_packets: those that the allow-list has kept from all monitors.
        judged: the last slots' other windows, in the order of the slots.
        flagged: those of them that the model alone accuses.
    """

    def __init__(self, detector: Detector, slot_ns: int, opened: int = 0, learning: bool = False) -> None:
        """While `learning`, a baseline only excuses: what goes beyond it is to be learnt."""
        self.incidents = Incidents(detector.manifest.threshold, slot_ns, opened)
        self.allowed_packets, self.judged, self.flagged = 0, NO_VERDICTS, NO_VERDICTS
        self._slot_ns, self._learning, self._notices = slot_ns, learning, Notices()
        self._storms, self._scans = Storms(slot_ns), Scans(slot_ns)
        self._subnets, self._deviations = SubnetFloods(slot_ns), Deviations(slot_ns)
        self.use(detector)

    def use(self, detector: Detector) -> None:
        self._detector, self.incidents.threshold = detector, detector.manifest.threshold

    def observe(self, verdicts: Verdicts, clock_ns: int) -> Iterator[Finding]:
        """Take whole slots. A slot's notices come before its incidents."""
        windows, baseline = self._without_allowed(verdicts.sorted_by("slot")), self._detector.baseline
        self.judged, self.flagged = windows, NO_VERDICTS
        if not len(windows):
            yield from self.incidents.add(NO_VERDICTS, NO_VERDICTS, clock_ns)
            return
        if baseline:
            conversations = Conversations(windows, self._slot_ns)
            places = baseline.places(conversations)
            windows = windows.replace(known=baseline.is_normal(conversations, places))
        accused, involved = self._accuse(windows)
        normal, notices = windows.compress(~involved & (windows["ip_version"] > 0)), []
        if baseline and not self._learning:
            notices = list(self._notices.observe(conversations, places, involved, baseline))
        for change in self.incidents.add(accused, normal, clock_ns):
            while notices and notices[0][0] * self._slot_ns < _decided_ns(*change):
                yield notices.pop(0)[1], None
            yield change
        yield from ((notice, None) for _, notice in notices)

    def _accuse(self, windows: Verdicts) -> tuple[Verdicts, np.ndarray]:
        """The windows that count towards an attack from now on, and which of the given ones are a part of one.

        Each monitor takes its own from what those before it have left, and the model has the last word.
        """
        baseline, is_ip = self._detector.baseline, windows["ip_version"] > 0
        has_baseline, involved = bool(baseline) and not self._learning, np.zeros(len(windows), bool)
        frames, packets = windows.compress(~is_ip), windows.compress(is_ip)
        storms, involved[~is_ip] = self._storms.sift(frames, has_baseline)

        probes = Verdicts.joined([packets, as_probes(frames.compress(~involved[~is_ip]), packets)])
        order = np.argsort(probes["slot"], kind="stable") if len(probes) > len(packets) else None
        scans, *masks = self._scans.sift(probes if order is None else probes.take(order), has_baseline)
        taken, flooding = (mask if order is None else mask[np.argsort(order)][: len(packets)] for mask in masks)
        if flooding.any():
            packets = packets.replace(score=np.where(flooding, 1, packets["score"]))
        flagged = (packets["score"] >= self.incidents.threshold) & ~packets["known"]

        left, is_spread = ~taken, np.zeros(len(packets), bool)
        spread, taken[left], is_spread[left] = self._subnets.sift(packets.compress(left), flagged[left], has_baseline)
        beyond = NO_VERDICTS
        if baseline and has_baseline:
            left = ~taken & ~_in_crowd(packets, flagged)
            beyond, taken[left] = self._deviations.sift(packets.compress(left), baseline)
        by_model = packets.compress(flagged & ~taken)
        case = np.where(is_spread[flagged & ~taken], SPREAD, 0)
        self.flagged = by_model = by_model.replace(cause=Cause.MODEL, due=by_model["slot"], case=case)
        involved[is_ip] = taken | flagged
        return Verdicts.joined([storms, scans, spread, beyond, by_model]), involved

    def _without_allowed(self, windows: Verdicts) -> Verdicts:
        if not self._detector.allowed or not len(windows):
            return windows
        allowed, (asks, is_ask) = np.zeros(len(windows), bool), arp_requests(windows)
        for entry in self._detector.allowed:
            allowed |= entry.covers(windows)
            if len(asks):
                allowed[is_ask] |= entry.covers(asks)
        self.allowed_packets += int(windows["packets"].sum(where=allowed))
        return windows.compress(~allowed)

    def state(self) -> dict[str, Any]:
        """What reading the last minutes again cannot restore, as values that JSON keeps."""
        incidents = {"open": self.incidents.open, "closed": self.incidents.closed}
        return {
            "opened": self.incidents.opened,
            **{name: [[key, each.state()] for key, each in found.items()] for name, found in incidents.items()},
            "proven": {name: list(evidence.active_ns.items()) for name, evidence in self._evidence().items()},
            "told": list(self._notices.told.items()),
            "spent": dict(self._notices.spent),
        }

    def restore(self, state: dict[str, Any], later_ns: int) -> None:
        """On a timeline that runs `later_ns` ahead of the stored one."""
        self.incidents.opened = state["opened"]
        self.incidents.open, self.incidents.closed = (
            {key: Incident.from_state(each, later_ns) for key, each in state[name]} for name in ("open", "closed")
        )
        for name, evidence in self._evidence().items():
            evidence.active_ns = {case: time_ns + later_ns for case, time_ns in state["proven"][name]}
        self._notices.told, self._notices.spent = dict(state["told"]), dict(state["spent"])

    def _evidence(self) -> dict[str, Evidence]:
        monitors = {"storms": self._storms, "scans": self._scans, "subnets": self._subnets, "slow": self._deviations}
        return {name: monitor.evidence for name, monitor in monitors.items()}  # type: ignore[attr-defined]


def _decided_ns(alert: Alert, incident: Incident) -> int:
    return incident.opened_ns if alert["event"] == "open" else incident.closes_ns


def _in_crowd(windows: Verdicts, flagged: np.ndarray) -> np.ndarray:
    """Flagged windows that are so many for their host and slot that the model needs no second opinion."""
    crowded = np.zeros(len(windows), bool)
    if flagged.sum() >= _CROWD:
        crowded[flagged] = Groups((windows["dst"] + windows["slot"].view(np.uint64))[flagged]).sizes >= _CROWD
    return crowded
