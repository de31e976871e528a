"""Monitors of the detector's own sight: damaged input, unreadable packets, a silent pipe and full slots."""

from collections.abc import Iterator
from time import monotonic, time_ns

import numpy as np

from fedlightning.detection.incidents import Alert
from fedlightning.traffic.capture.links import INDUSTRIAL
from fedlightning.traffic.capture.packets import SECOND_NS, UNREADABLE, Skip, iso_time, timestamps_ns
from fedlightning.traffic.capture.reader import CaptureReader

SILENT_SECONDS, HEARTBEAT_SECONDS = 15.0, 30.0
RECENT_PACKETS, BLIND_SHARE = 50, 0.9
_PATIENCE_SECONDS = 2.0  # for the first usable packet of a slow pipe
_IS_UNREADABLE = np.isin(np.arange(256), UNREADABLE)  # by `Skip` code


class Health:
    """Gives a `health` event whenever the state of one capture's input changes and, if it is live, every half minute.

    Attributes:
        failures: a sentence for each damaged place and, after `finish`, for a capture that had nothing readable.
        blind_spells: how often nearly all packets became unreadable.
    """

    def __init__(self, reader: CaptureReader, name: str, live: bool) -> None:
        self.failures: list[str] = []
        self.blind_spells = 0
        self._reader, self._name, self._live = reader, name, live
        self._recent = np.zeros(0, bool)  # whether each of the last packets was unreadable; ARP and the like are none
        self._blind = self._silent = False
        self._clock_ns, self._heard, self._beat = 0, monotonic(), monotonic()
        self._first_heard: float | None = None

    def observe(self, packets: np.ndarray | None) -> Iterator[Alert]:
        """Take a reader's batch, or None when none has come for a moment."""
        if packets is not None and len(packets):
            self._first_heard = self._first_heard or monotonic()
            yield from self._judge(packets)
        for sentence in self._reader.damage[len(self.failures) :]:
            self.failures.append(sentence)
            yield self._event("damaged", sentence)
        if self._live:
            yield from self._judge_live()

    def finish(self, stopped: bool) -> Iterator[Alert]:
        yield from self.observe(None)
        tally = self._reader.tally
        if not tally.packets and (stopped or self.failures):
            return
        frames = tally.outcomes[Skip.NOT_IP]  # these are judged too, but a few beside unreadable packets are no sight
        if tally.unreadable >= max(BLIND_SHARE * (tally.used + tally.unreadable), (1 - BLIND_SHARE) * frames):
            self.failures.append(f"{self._name} has next to nothing that the detector can read: {tally}.")
            if not self._blind:
                yield self._event("unreadable", self.failures[-1])

    def _judge_live(self) -> Iterator[Alert]:
        if not self._silent and monotonic() - self._heard >= SILENT_SECONDS:
            self._silent, self._clock_ns = True, 0
            yield self._event("silent", f"No IP packet or process frame has arrived for {SILENT_SECONDS:g} seconds.")
        tally = self._reader.tally
        waited = self._first_heard and monotonic() - self._first_heard >= _PATIENCE_SECONDS
        if waited and not self._blind and not tally.used and tally.unreadable:
            self._blind = True
            yield self._event("unreadable", "No packet so far could be read. `inspect` shows why.")
        if monotonic() - self._beat >= HEARTBEAT_SECONDS:
            self._beat, status = monotonic(), "silent" if self._silent else "unreadable" if self._blind else "ok"
            message = f"The sensor is running, and its input is {status}."
            yield health_event(status, message) | {"packets": tally.packets, "unreadable": tally.unreadable}

    def _judge(self, packets: np.ndarray) -> Iterator[Alert]:
        """Blindness starts when nearly all recent packets are unreadable, and ends when none is."""
        skip = np.ascontiguousarray(packets["skip"])
        if skip.any() or self._recent.any():
            places = np.flatnonzero(_IS_UNREADABLE[skip] | (skip == Skip.NONE))
        else:  # all is well, as in most batches
            places = np.arange(min(len(skip), RECENT_PACKETS))
        if len(places) or np.isin(packets["dst_port"][skip == Skip.NOT_IP], INDUSTRIAL).any():
            self._heard = monotonic()
            if self._silent:
                self._silent, self._clock_ns = False, 0
                yield self._event("resumed", "Packets arrive again.")
        earlier, flags = len(self._recent), np.concatenate([self._recent, _IS_UNREADABLE[skip[places]]])
        self._recent = flags[-RECENT_PACKETS:]
        if self._blind or flags.any():
            totals = np.concatenate([np.zeros(RECENT_PACKETS, int), np.cumsum(flags)])
            counts = (totals[RECENT_PACKETS:] - totals[:-RECENT_PACKETS])[earlier:]
            blind = counts >= BLIND_SHARE * RECENT_PACKETS
            clear = np.flatnonzero(blind | (counts == 0))
            for index in clear[np.diff(blind[clear], prepend=self._blind)]:
                self._blind, packet = not self._blind, packets[places[index]]
                if packet["skip"] != Skip.BAD_TIME:
                    self._clock_ns = int(timestamps_ns(packet))
                if self._blind:
                    self.blind_spells += 1
                    reason = Skip(packet["skip"]).name.lower()
                    yield self._event("unreadable", f"Nearly all packets are unreadable ({reason}), and not judged.")
                else:
                    yield self._event("readable", "Packets can be read again.")
        if skip[-1] != Skip.BAD_TIME:
            self._clock_ns = int(timestamps_ns(packets[-1]))

    def _event(self, status: str, message: str) -> Alert:
        """Its time is the newest packet's, if a packet tells it."""
        return health_event(status, message, self._clock_ns)


def health_event(status: str, message: str, clock_ns: int = 0) -> Alert:
    """At the given time, or else the wall clock's."""
    return {"event": "health", "status": status, "time": iso_time(clock_ns or time_ns()), "message": message}


class Overflow:
    """Alerts at once when packets find their slot full, and then at most every ten seconds."""

    def __init__(self) -> None:
        self._reported, self._reported_ns = 0, -np.inf

    def observe(self, overflow: int, clock_ns: int, last: bool = False) -> Iterator[Alert]:
        """`overflow` counts all such packets so far."""
        if overflow > self._reported and (last or abs(clock_ns - self._reported_ns) >= 10 * SECOND_NS):
            yield {"event": "overflow", "time": iso_time(clock_ns), "packets": overflow - self._reported}
            self._reported, self._reported_ns = overflow, clock_ns
