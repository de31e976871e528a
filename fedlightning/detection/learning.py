"""Learning a baseline from one capture, without the attacks that it may hold."""

import numpy as np

from fedlightning.detection.baseline import ENTRY, MAX_CONVERSATIONS, entries_of, merged, most_important
from fedlightning.detection.conversations import CONNECTIONS, Conversations
from fedlightning.detection.evidence import QUIET_NS, SLOW_NS, slots_in
from fedlightning.detection.incidents import Incident
from fedlightning.detection.probes import ARP_PROBE
from fedlightning.detection.storms import Storm
from fedlightning.detection.verdicts import Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, RecentSums


class Peaks:
    """The conversations of some windows.

    Attributes:
        overflowed: whether there were more than a baseline holds.
    """

    def __init__(self, slot_ns: int) -> None:
        self.overflowed, self._slot_ns, self._recent = False, slot_ns, RecentSums(slots_in(SLOW_NS, slot_ns))
        self._entries = np.empty(0, ENTRY)

    def add(self, windows: Verdicts) -> None:
        """Take whole slots, in their order."""
        if not len(windows):
            return
        found = Conversations(windows, self._slot_ns)
        rates = found.rate(windows["packets"]), found.rate(found.requests)
        peaks = np.stack([*rates, *self._recent.add(found.keys, windows["slot"], *found.counts)], axis=1)
        back = found.towards_server.turned(found.either_way).compress(found.either_way)
        entries = merged(
            self._entries,
            entries_of(found.towards_server, found.service, peaks),
            entries_of(back, found.service[found.either_way], peaks[found.either_way]),
        )
        self.overflowed |= len(entries) > MAX_CONVERSATIONS
        self._entries = most_important(entries)

    def entries(self, watched_ns: int) -> np.ndarray:
        """From a capture that is shorter than `SLOW_NS`, the counts are scaled up to it."""
        entries = self._entries.copy()
        entries["peaks"][:, CONNECTIONS:] *= max(SLOW_NS / max(watched_ns, self._slot_ns), 1)
        return entries


class Lesson:
    """The peaks of a capture's quiet traffic and, apart, of the traffic in each incident.

    Windows wait until an incident could no longer reach back to them.

    Attributes:
        apart: each incident, with the peaks of its windows.
    """

    def __init__(self, slot_ns: int) -> None:
        self.quiet, self._slot_ns = Peaks(slot_ns), slot_ns
        self.apart: list[tuple[Incident, Peaks]] = []
        self._waiting: list[Verdicts] = []
        self._first_ns, self._last_ns = np.iinfo(np.int64).max, 0

    @property
    def watched_ns(self) -> int:
        return max(self._last_ns - self._first_ns, 0)

    def add(self, windows: Verdicts, opened: tuple[Incident, ...]) -> None:
        """Take whole slots, in their order."""
        self.apart += [(incident, Peaks(self._slot_ns)) for incident in opened]
        if len(windows):
            self._first_ns = min(self._first_ns, int(windows["first_ns"].min()))
            self._last_ns = max(self._last_ns, int(windows["last_ns"].max()))
            every = Verdicts.joined([*self._waiting, windows])
            ripe = every["slot"] < windows["slot"][-1] - slots_in(QUIET_NS, self._slot_ns) - 1
            self._waiting = [every.compress(~ripe).kept()]
            self._learn(every.compress(ripe))

    def finish(self) -> None:
        self._learn(Verdicts.joined(self._waiting))

    def _learn(self, windows: Verdicts) -> None:
        for incident, peaks in self.apart:
            first, last = incident.attack.start_ns // self._slot_ns - 1, incident.attack.end_ns // self._slot_ns + 1
            if len(windows) and first <= windows["slot"][-1] and windows["slot"][0] <= last:
                chosen = (windows["slot"] >= first) & (windows["slot"] <= last) & _involves(incident, windows)
                peaks.add(windows.compress(chosen))
                windows = windows.compress(~chosen)
        self.quiet.add(windows)


def _involves(incident: Incident, windows: Verdicts) -> np.ndarray:
    """A storm's frames of its kind; else the windows of its sources, and those of its victim that lead to nothing."""
    attack, is_frame = incident.attack, windows["ip_version"] == 0
    assert attack.victim
    if isinstance(attack, Storm):
        return is_frame & (windows["dst_port"] == attack.ether_type) & attack.has_sources(windows["src"])
    inward, outward = attack.victim.has(windows, "dst"), attack.victim.has(windows, "src")
    of_sources = (inward & attack.has_sources(windows["src"])) | (outward & attack.has_sources(windows["dst"]))
    pairs = Groups(windows["src"] ^ windows["dst"])
    stray = (inward | outward) & (pairs.total(windows["sends"] & windows["gets"]) == 0)
    found = of_sources | (stray & (len(attack.sources) > 1) & (pairs.total(windows["packets"]) < 5))
    if attack.protocols[ARP_PROBE]:
        found |= is_frame & attack.has_sources(mix(np.zeros(len(windows), np.uint64), windows["src_high"]))
    return found
