"""The one way from a capture to findings: read, score, and feed the monitors.

`detect`, `calibrate` and a drill differ only in what they do with the findings.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from threading import Event
from time import monotonic
from typing import NamedTuple

import numpy as np

from fedlightning.detection.detector import Detector
from fedlightning.detection.health import Health, Overflow
from fedlightning.detection.incidents import Alert, Incident, Incidents
from fedlightning.detection.inputs import PIPE, batches_of, in_background
from fedlightning.detection.scoring import NO_VERDICTS, Scored, WindowScorer, window_settings
from fedlightning.errors import require
from fedlightning.traffic.capture.packets import SECOND_NS, Skip
from fedlightning.traffic.capture.reader import CaptureReader
from fedlightning.traffic.windows.extract import Capture
from fedlightning.traffic.windows.rules import first_match

log = logging.getLogger(__name__)

Read = Callable[[Capture, CaptureReader], Iterator[np.ndarray]]
GRACE_NS = 2 * SECOND_NS  # tcpdump holds packets back for up to a second
_DRAIN_SECONDS = 1.0
_FAILURES_SHOWN = 5


class Findings(NamedTuple):
    """What a stretch of a capture gave: the `VERDICT`s of whole slots, alerts, and the incidents that opened."""

    verdicts: np.ndarray
    alerts: list[Alert]
    opened: list[Incident]


class Pipeline:
    """Runs a detector over captures, one after another. Once `stop` is set, a capture ends with what has been read.

    Attributes:
        failures: a sentence for each input so far that was damaged, or had nothing readable.
    """

    def __init__(self, detector: Detector, stop: Event | None = None, read: Read = batches_of) -> None:
        self.threshold, self.slot_ns = detector.manifest.threshold, window_settings(detector.manifest).slot_ns
        self.failures: list[str] = []
        self._detector, self._stop, self._read, self._incidents_so_far = detector, stop or Event(), read, 0

    def run(self, capture: Capture) -> Iterator[Findings]:
        live = capture.name == PIPE or not all(map(Path.is_file, capture.files))
        scorer = WindowScorer(self._detector)
        reader = CaptureReader(scorer.window.modbus_ports)
        health, overflow = Health(reader, capture.name, live), Overflow()
        incidents, windows, flagged = Incidents(self.threshold, self.slot_ns, self._incidents_so_far), 0, 0

        def findings(
            alerts: Iterable[Alert], changes: Iterable[tuple[Alert, Incident]] = (), verdicts: np.ndarray = NO_VERDICTS
        ) -> Findings:
            changes = list(changes)
            named = [alert | {"capture": capture.name} for alert in (*alerts, *(alert for alert, _ in changes))]
            return Findings(verdicts, named, [incident for alert, incident in changes if alert["event"] == "open"])

        for packets, scored in self._scored(capture, reader, scorer, live):
            if scored:
                windows += len(scored.verdicts)
                flagged += int((scored.verdicts["score"] >= self.threshold).sum())
                last = scored
                full = overflow.observe(scored.overflow, scored.clock_ns - scorer.table.shift_ns)
                yield findings(full, incidents.add(scored), scored.verdicts)
            if events := list(health.observe(packets)):
                yield findings(events)
        stopped = self._stop.is_set()
        stamp_ns = last.clock_ns - scorer.table.shift_ns
        events = [*overflow.observe(last.overflow, stamp_ns, last=True), *health.finish(stopped)]
        yield findings(events, incidents.end(last.clock_ns, "stopped" if stopped else "end of capture"))

        reader.tally.move_to_skipped(Skip.TOO_MANY_FLOWS, last.overflow)
        for warning in reader.warnings(capture.name):
            log.warning("%s", warning)
        if health.blind_spells and not health.failures:
            log.warning(f"{capture.name}: in {health.blind_spells:,} stretch(es), nearly all packets were unreadable.")
        found = f"{flagged:,} of {windows:,} windows flagged; {incidents.opened - self._incidents_so_far:,} incident(s)"
        log.info("%s: %s; %s", capture.name, reader.tally, found)
        self._incidents_so_far, self.failures = incidents.opened, self.failures + health.failures

    def require_sight(self, consequence: str) -> None:
        """Raise if an input was damaged, or had nothing readable."""
        lines = self.failures[:_FAILURES_SHOWN]
        if len(self.failures) > len(lines):
            lines.append(f"And {len(self.failures) - len(lines):,} more.")
        require(not lines, "\n  ".join([f"Not all of the input could be read, so {consequence}", *lines]))

    def _scored(
        self, capture: Capture, reader: CaptureReader, scorer: WindowScorer, live: bool
    ) -> Iterator[tuple[np.ndarray | None, Scored | None]]:
        """Each batch, or None in a pause, with its verdicts. In a silent pipe, the wall clock moves the capture's."""
        heard, deadline, slot_ns, codes = monotonic(), None, self.slot_ns, capture.codes
        for packets in in_background(self._read(capture, reader)):
            scored = None
            if packets is not None and (packets["skip"] == Skip.NONE).any():
                if capture.rules:
                    scored = scorer.add(packets, codes[first_match(capture.rules, packets)])
                else:
                    scored = scorer.add(packets, np.full(len(packets), codes[0]))
                heard = monotonic()
            elif live and (clock_ns := scorer.table.clock_ns):
                now_ns = clock_ns + int((monotonic() - heard) * SECOND_NS)
                if now_ns >= (clock_ns // slot_ns + 1) * slot_ns + GRACE_NS:
                    scored = scorer.flush()._replace(clock_ns=now_ns - GRACE_NS + SECOND_NS)
            yield packets, scored
            if self._stop.is_set():  # what is in the pipe already still counts
                deadline = deadline or monotonic() + (_DRAIN_SECONDS if live else 0)
                if packets is None or monotonic() >= deadline:
                    break
        yield None, scorer.flush()
