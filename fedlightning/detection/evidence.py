"""Suspect windows, held back until a monitor is sure of them. So an incident starts where the attack did."""

import numpy as np

from fedlightning.detection.verdicts import NO_VERDICTS, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, is_among
from fedlightning.traffic.capture.packets import SECOND_NS

QUIET_NS = 30 * SECOND_NS  # windows add up to an attack within this time, and an incident closes after it
SLOW_NS, SLOW_QUIET_NS = 120 * SECOND_NS, 180 * SECOND_NS  # the same for an attack that only the baseline shows
_MAX_HELD, _MAX_PROVEN = 10_000, 10_000


def slots_in(span_ns: int, slot_ns: int) -> int:
    return max(-(-span_ns // slot_ns), 1)


class Evidence:
    """One monitor's suspect windows, by their `case`. What it gives does not depend on how slots are cut into calls.

    Attributes:
        active_ns: for each proven case, the start of the last slot in which it went on.
    """

    def __init__(self, slot_ns: int, memory_ns: int = QUIET_NS, quiet_ns: int = QUIET_NS) -> None:
        self.active_ns: dict[int, int] = {}
        self._slot_ns, self._memory, self._quiet_ns = slot_ns, slots_in(memory_ns, slot_ns), quiet_ns
        self._held = NO_VERDICTS

    def add(self, suspects: Verdicts, proven: np.ndarray, goes_on: np.ndarray) -> tuple[Verdicts, np.ndarray]:
        """Take suspects in the order of their slots, with whether each proves its case or keeps a proven one going.

        Gives the windows that count from now on, with their `due`, and which of the suspects count in their own
        slot. One that a later slot proves is none of the latter, as live input could not have shown that yet.
        """
        if not len(suspects):
            return NO_VERDICTS, np.zeros(0, bool)
        every, earlier, newest = Verdicts.joined([self._held, suspects]), len(self._held), suspects["slot"][-1]
        counted, at_once, released = np.zeros(len(every), bool), np.zeros(len(every), bool), NO_VERDICTS
        if proven.any() or self.active_ns:
            cases = np.append(Groups(suspects["case"][proven]).keys, np.fromiter(self.active_ns, np.uint64))
            places = np.flatnonzero(is_among(every["case"], cases))
            flags = (np.append(np.zeros(earlier, bool), each)[places] for each in (proven, goes_on))
            due = self._due(every["case"][places], every["slot"][places], *flags)
            counted[places], at_once[places] = due >= 0, due == every["slot"][places]
            released = every.compress(counted).replace(due=due[due >= 0])
            recent = [item for item in self.active_ns.items() if newest * self._slot_ns - item[1] <= self._quiet_ns]
            self.active_ns = dict(recent[-_MAX_PROVEN:])
        self._held = every.compress(~counted & (every["slot"] > newest - self._memory)).newest(_MAX_HELD).kept()
        return released, at_once[earlier:]

    def _due(self, cases: np.ndarray, slots: np.ndarray, proven: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
        """For each window, the first slot from its own on in which its case was active; -1 if none came in time."""
        cells = Groups(mix(cases, slots))
        places = list(zip(cases[cells.first].tolist(), slots[cells.first].tolist(), strict=True))
        active, due, next_active = [], [], dict[int, int]()
        for (case, slot), sure, goes in zip(places, cells.sums(proven), cells.sums(goes_on), strict=True):
            start_ns = slot * self._slot_ns
            active.append(sure or (goes and start_ns - self.active_ns.get(case, -np.inf) <= self._quiet_ns))
            if active[-1]:
                self.active_ns[case] = start_ns
        for (case, slot), is_active in zip(reversed(places), reversed(active), strict=True):
            if is_active:
                next_active[case] = slot
            due.append(next_active[case] if next_active.get(case, np.inf) - slot < self._memory else -1)
        return np.array(due[::-1], np.int64)[cells.which]
