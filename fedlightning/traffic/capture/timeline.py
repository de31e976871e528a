"""Puts a capture's packets on one timeline, whatever its clocks do.

Timestamps may come from several probes, step back, or be plain wrong, yet windows and incidents need time to pass
steadily. So each clock has a shift, which is added to its timestamps. One clock leads, and the others are fitted to it.
Where timestamps are in order to within `LATE_NS`, every shift is 0.
"""

from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel
from fedlightning.traffic.capture.packets import PACKET, SECOND_NS, Skip

LATE_NS = SECOND_NS  # no packet is further than this behind the newest
LOOK_AHEAD_PACKETS = 16  # these tell a jump of the leading clock from a packet of another
LEADER_PAUSE_NS = 30 * SECOND_NS
MAX_SHIFTED_GAP_NS = 86_400 * SECOND_NS  # or jumps back and forth would add up to more than 64 bits hold
# A new clock is on trial in one of the table's first places until it is seen again, so strays push out no real clock.
CLOCKS, TRIALS, NO_CLOCK = 16, 4, -1

STATE = np.dtype(
    [
        ("started", np.int64),
        ("leader_shift_ns", np.int64),
        ("leader_ns", np.int64),  # the newest time of the leading clock
        ("newest_ns", np.int64),  # the newest time of any clock
        ("clocks_tried", np.int64),
        ("clocks_kept", np.int64),
        ("newest_stamp_ns", np.int64),
        ("steps_back", np.int64),
    ]
)


class Timeline:
    """The clocks of one capture. Its results do not depend on how the packets are cut into batches."""

    def __init__(self) -> None:
        self._state = np.zeros(1, STATE)
        self._shifts_ns = np.zeros(CLOCKS, np.int64)
        self._known = np.zeros(CLOCKS, bool)
        self._waiting = np.empty(0, PACKET)

    def place(self, packets: np.ndarray, flush: bool) -> np.ndarray:
        """The next packets, with `time_ns` and `shift_ns` set.

        Unless `flush` is set, the last few wait for the next call if their timestamps jump.
        """
        if len(self._waiting):
            packets = np.concatenate([self._waiting, packets])
        placed = _place(packets, flush, self._state, self._shifts_ns, self._known)
        self._waiting = packets[placed:].copy()
        return packets[:placed]

    @property
    def is_waiting(self) -> bool:
        return len(self._waiting) > 0

    @property
    def steps_back(self) -> int:
        """How often a timestamp was more than `LATE_NS` older than the newest."""
        return int(self._state["steps_back"][0])


@kernel
def _place(packets: np.ndarray, flush: bool, states: np.ndarray, shifts_ns: np.ndarray, known: np.ndarray) -> int:
    """Returns how many packets are placed."""
    state = states[0]
    for index in range(len(packets)):
        packet = packets[index]
        if not _has_time(packet):
            packet["time_ns"], packet["shift_ns"] = state["newest_ns"], state["newest_ns"] - packet["time_ns"]
            continue
        stamp_ns = packet["time_ns"]
        if not state["started"]:
            state["started"], state["leader_ns"] = True, stamp_ns
        shift_ns = state["leader_shift_ns"]
        if abs(_ahead_ns(stamp_ns, shift_ns, state)) > LATE_NS:
            clock, ahead_ns = _nearest_clock(stamp_ns, shifts_ns, known, state)
            if clock != NO_CLOCK and ahead_ns <= LATE_NS:
                shift_ns = shifts_ns[_keep(clock, shifts_ns, known, state)]
            elif index + LOOK_AHEAD_PACKETS >= len(packets) and not flush:
                return index
            elif _leader_goes_on(packets[index + 1 : index + 1 + LOOK_AHEAD_PACKETS], ahead_ns, state):
                shift_ns = state["newest_ns"] - stamp_ns
                _put_on_trial(shift_ns, shifts_ns, known, state)
            else:
                shift_ns = _take_lead(stamp_ns, clock, ahead_ns, shifts_ns, known, state)
        if shift_ns == state["leader_shift_ns"]:
            state["leader_ns"] = max(state["leader_ns"], stamp_ns + shift_ns)
        time_ns = max(stamp_ns + shift_ns, state["newest_ns"] - LATE_NS)
        state["newest_ns"] = max(state["newest_ns"], time_ns)
        packet["time_ns"], packet["shift_ns"] = time_ns, time_ns - stamp_ns
        _count_step(stamp_ns, state)
    return len(packets)


@inner
def _has_time(packet: Any) -> bool:
    return bool(packet["skip"] != Skip.BAD_TIME and packet["skip"] != Skip.NO_PACKET)


@inner
def _ahead_ns(stamp_ns: int, shift_ns: int, state: Any) -> int:
    """How far a timestamp of the clock with this shift lies ahead of the leader."""
    return int(stamp_ns - (state["leader_ns"] - shift_ns))


@inner
def _nearest_clock(stamp_ns: int, shifts_ns: np.ndarray, known: np.ndarray, state: Any) -> tuple[int, int]:
    """The other clock that puts a timestamp least far ahead, and how far; `NO_CLOCK` if the leader does best.

    A clock by which it would be late does not count. If it is late by all, the distance is the leader's, and negative.
    """
    nearest, least_ns = NO_CLOCK, _ahead_ns(stamp_ns, state["leader_shift_ns"], state)
    for clock in range(len(shifts_ns)):
        ahead_ns = _ahead_ns(stamp_ns, shifts_ns[clock], state)
        if known[clock] and ahead_ns >= -LATE_NS and (ahead_ns < least_ns or least_ns < -LATE_NS):
            nearest, least_ns = clock, ahead_ns
    return nearest, least_ns


@inner
def _leader_goes_on(following: np.ndarray, jump_ns: int, state: Any) -> bool:
    """Whether one of the following packets carries on where the leader was before this jump."""
    reach_ns = min(jump_ns - LATE_NS - 1, LEADER_PAUSE_NS) if jump_ns > 0 else LATE_NS
    for index in range(len(following)):
        packet = following[index]
        if _has_time(packet) and -LATE_NS <= _ahead_ns(packet["time_ns"], state["leader_shift_ns"], state) <= reach_ns:
            return True
    return False


@inner
def _take_lead(stamp_ns: int, clock: int, ahead_ns: int, shifts_ns: np.ndarray, known: np.ndarray, state: Any) -> int:
    """Let this timestamp's clock lead, after a gap in the traffic or a step back. Returns its shift."""
    former_ns = state["leader_shift_ns"]
    if ahead_ns < 0:  # a step back takes no time
        shift_ns = state["newest_ns"] - stamp_ns
        for trial in range(TRIALS):  # or the clocks from before repeated steps would explain away a real gap
            known[trial] = False
        _put_on_trial(former_ns, shifts_ns, known, state)
    elif clock == NO_CLOCK:
        shift_ns = former_ns
    else:
        shift_ns, shifts_ns[clock] = shifts_ns[clock], former_ns  # the two change places
    if shift_ns and ahead_ns > MAX_SHIFTED_GAP_NS:
        shift_ns -= ahead_ns - MAX_SHIFTED_GAP_NS
    state["leader_shift_ns"] = shift_ns
    return int(shift_ns)


@inner
def _put_on_trial(shift_ns: int, shifts_ns: np.ndarray, known: np.ndarray, state: Any) -> None:
    place = state["clocks_tried"] % TRIALS
    state["clocks_tried"] += 1
    shifts_ns[place], known[place] = shift_ns, True


@inner
def _keep(clock: int, shifts_ns: np.ndarray, known: np.ndarray, state: Any) -> int:
    """Give a clock on trial a place of its own, that of the oldest if all are taken. Returns the clock's place."""
    if clock >= TRIALS:
        return clock
    place = TRIALS + int(state["clocks_kept"]) % (CLOCKS - TRIALS)
    state["clocks_kept"] += 1
    shifts_ns[place], known[place], known[clock] = shifts_ns[clock], True, False
    return place


@inner
def _count_step(stamp_ns: int, state: Any) -> None:
    stepped = stamp_ns < state["newest_stamp_ns"] - LATE_NS
    state["steps_back"] += stepped
    if stepped or stamp_ns > state["newest_stamp_ns"]:
        state["newest_stamp_ns"] = stamp_ns
