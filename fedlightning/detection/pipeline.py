"""The one way from a capture to findings: read, score, and feed the monitors.

`detect`, `calibrate` and a drill differ only in what they do with the findings.
"""

import hashlib
import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event
from time import monotonic
from typing import NamedTuple

import numpy as np

from fedlightning.detection.detector import Detector
from fedlightning.detection.health import Health, Overflow, health_event
from fedlightning.detection.incidents import MAX_OPEN, Alert, Incident
from fedlightning.detection.inputs import PIPE, batches_of, in_background
from fedlightning.detection.monitors import Finding, Monitors
from fedlightning.detection.scoring import WindowScorer, window_settings
from fedlightning.detection.verdicts import NO_VERDICTS, Verdicts
from fedlightning.errors import UserError, require
from fedlightning.traffic.capture.packets import SECOND_NS, Skip
from fedlightning.traffic.capture.reader import CaptureReader
from fedlightning.traffic.windows.extract import Capture
from fedlightning.traffic.windows.flows import Windows
from fedlightning.traffic.windows.rules import first_match

log = logging.getLogger(__name__)

Read = Callable[[Capture, CaptureReader], Iterator[np.ndarray]]
GRACE_NS = 2 * SECOND_NS  # tcpdump holds packets back for up to a second
_DRAIN_SECONDS = 1.0
_FAILURES_SHOWN = 5
# From a file, slots are judged together until they have so many packets or windows, as each judging has a fixed cost.
_PACKETS_AT_ONCE, _WINDOWS_AT_ONCE = 1 << 19, 1 << 15


class Findings(NamedTuple):
    """What a stretch of a capture gave.

    Attributes:
        packets: the reader's batch, if one came.
        windows: the IP windows of the slots that have ended, in the order of their first packets.
        opened: the incidents that opened.
        judged: the windows that the monitors saw, and `flagged` those that the model alone accuses.
    """

    alerts: list[Alert]
    packets: np.ndarray | None = None
    windows: Verdicts = NO_VERDICTS
    opened: tuple[Incident, ...] = ()
    judged: Verdicts = NO_VERDICTS
    flagged: Verdicts = NO_VERDICTS


class Slots(NamedTuple):
    """The windows of whole slots, with the table's clock, that clock as a timestamp, and its overflow at the time."""

    windows: Windows
    clock_ns: int
    stamp_ns: int
    overflow: int


class Pipeline:
    """Runs a detector over captures, one after another. Once `stop` is set, a capture ends with what has been read.

    Attributes:
        exact: whether every window gets a score of its own, also in a crowd. Alerts are the same either way.
        learning: whether the traffic is normal, and is not to be held against the baseline.
        failures: a sentence for each input so far that was damaged, or had nothing readable.
    """

    def __init__(
        self,
        detector: Detector,
        stop: Event | None = None,
        read: Read = batches_of,
        *,
        exact: bool = False,
        learning: bool = False,
        sensor: str | None = None,
    ) -> None:
        self.detector, self.stop, self.exact, self.learning = detector, stop or Event(), exact, learning
        self.slot_ns, self.sensor = window_settings(detector.manifest).slot_ns, sensor or socket.gethostname()
        self.incidents_so_far, self._read = 0, read
        self.failures: list[str] = []
        self.watch: Watch

    @property
    def threshold(self) -> float:
        return self.detector.manifest.threshold

    def run(self, capture: Capture) -> Iterator[Findings]:
        live = capture.name == PIPE or not all(map(Path.is_file, capture.files))
        self.watch = watch = Watch(self, capture.name, live)
        deadline, codes = None, capture.codes
        judging: Future[Findings] | None = None  # a file's slots are judged while the next are read
        with ThreadPoolExecutor(1) as judge:
            for packets in in_background(self._read(capture, watch.reader)):
                if packets is None:
                    yield watch.wait(moves_clock=True)
                else:
                    labels = codes[first_match(capture.rules, packets)] if capture.rules else codes[0]
                    yield watch.observe(packets, labels)
                if not live and (slots := watch.enough_slots()):
                    if judging:
                        yield judging.result()
                    judging = judge.submit(watch.judge, slots)
                if self.stop.is_set():  # what is in the pipe already still counts
                    deadline = deadline or monotonic() + (_DRAIN_SECONDS if live else 0)
                    if packets is None or monotonic() >= deadline:
                        break
            if judging:
                yield judging.result()
        yield from watch.finish(self.stop.is_set())
        self.incidents_so_far, self.failures = watch.monitors.incidents.opened, self.failures + watch.health.failures

    def require_sight(self, consequence: str) -> None:
        """Raise if an input was damaged, or had nothing readable."""
        lines = self.failures[:_FAILURES_SHOWN]
        if len(self.failures) > len(lines):
            lines.append(f"And {len(self.failures) - len(lines):,} more.")
        require(not lines, "\n  ".join([f"Not all of the input could be read, so {consequence}", *lines]))


class Watch:
    """One capture on its way through the pipeline.

    Attributes:
        flushed: whether the newest slot was judged before its end, as nothing more came.
    """

    def __init__(self, pipeline: Pipeline, name: str, live: bool) -> None:
        self._pipeline, self._name, self._live, self.flushed = pipeline, name, live, False
        self._scorer = WindowScorer(pipeline.detector, pipeline.exact)
        self.table, self.reader = self._scorer.table, CaptureReader(self._scorer.window.modbus_ports)
        self.health, self._overflow = Health(self.reader, name, live), Overflow()
        self.monitors = Monitors(pipeline.detector, pipeline.slot_ns, pipeline.incidents_so_far, pipeline.learning)
        self._heard, self._unjudged, self._windows, self._flagged = monotonic(), 0, 0, 0

    def observe(self, packets: np.ndarray, labels: np.ndarray | int) -> Findings:
        """Take a reader's batch, with a label code for all its packets or for each."""
        clock_ns, findings = self.table.clock_ns, Findings([])
        self.table.take(packets, np.full(len(packets), labels, np.int32))
        if self.table.clock_ns != clock_ns:
            self._heard, self.flushed = monotonic(), False
        self._unjudged += len(packets)
        if self._live:
            findings = self.judge(self._slots(self.table.finished(), self.table.clock_ns))
        return findings._replace(packets=packets, alerts=findings.alerts + self.signed(self.health.observe(packets)))

    def enough_slots(self) -> Slots | None:
        """From a file: the slots that have ended, once they are worth judging."""
        if self._unjudged < _PACKETS_AT_ONCE and self.table.open_windows < _WINDOWS_AT_ONCE:
            return None
        windows, self._unjudged = self.table.finished(), 0
        return self._slots(windows, self.table.clock_ns) if len(windows.rows) else None

    def wait(self, moves_clock: bool) -> Findings:
        """No batch has come for a moment. If the input is live, the wall clock says when the newest slot has ended."""
        findings, clock_ns, slot_ns = Findings([]), self.table.clock_ns, self._pipeline.slot_ns
        now_ns = clock_ns + int((monotonic() - self._heard) * SECOND_NS)
        if self._live and clock_ns and now_ns >= (clock_ns // slot_ns + 1) * slot_ns + GRACE_NS:
            findings = self.flush(now_ns - GRACE_NS + SECOND_NS if moves_clock else clock_ns)
        return findings._replace(alerts=findings.alerts + self.signed(self.health.observe(None)))

    def flush(self, clock_ns: int) -> Findings:
        self.flushed = True
        return self.judge(self._slots(self.table.flush(), clock_ns))

    def reload(self, folder: str | Path) -> Findings:
        """Go on with the detector that is in the folder now or, if it is unusable, with the running one."""
        try:
            detector = Detector.open(folder)
            self._scorer.use(detector)
        except (UserError, OSError) as error:
            return Findings(self.signed([health_event("reload_failed", f"The running detector stays. {error}")]))
        self._pipeline.detector = detector
        self.monitors.use(detector)
        return Findings(
            self.signed([health_event("reloaded", "The detector, its baseline and allow-list are reloaded.")])
        )

    def finish(self, stopped: bool) -> Iterator[Findings]:
        table, reader, incidents, name = self.table, self.reader, self.monitors.incidents, self._name
        yield self.flush(table.clock_ns)
        events = [
            *self._overflow.observe(table.overflow, table.clock_ns - table.shift_ns, last=True),
            *self.health.finish(stopped),
        ]
        closing = incidents.end(table.clock_ns, "stopped" if stopped else "end of capture")
        yield Findings(self.signed([*events, *(alert for alert, _ in closing)]))

        reader.tally.move_to_skipped(Skip.TOO_MANY_FLOWS, table.overflow)
        for warning in reader.warnings(name):
            log.warning("%s", warning)
        if self.health.blind_spells and not self.health.failures:
            log.warning(f"{name}: in {self.health.blind_spells:,} stretch(es), nearly all packets were unreadable.")
        if not reader.tally.used and reader.tally.outcomes[Skip.NOT_IP]:
            log.warning(f"{name} has no IP packet, so only storms and ARP scans could show.")
        found = [f"{self._flagged:,} of {self._windows:,} windows flagged"]
        if self.monitors.allowed_packets:
            found.append(f"{self.monitors.allowed_packets:,} packets on the allow-list")
        found += [f"{incidents.opened - self._pipeline.incidents_so_far:,} incident(s)"]
        log.info("%s: %s; %s", name, reader.tally, "; ".join(found))

    def signed(self, alerts: Iterable[Alert]) -> list[Alert]:
        """With the sensor, model and capture. An incident's or notice's id follows from the sensor and its content."""
        sensor, signed = self._pipeline.sensor, []
        for alert in alerts:
            if alert["event"] in ("open", "close", "notice"):
                content = repr((sensor, alert.get("id", alert))).encode()
                alert = {"event": alert["event"], **alert, "id": hashlib.sha256(content).hexdigest()[:20]}
            signed.append(alert | {"sensor": sensor, "model": self._pipeline.detector.name, "capture": self._name})
        return signed

    def _slots(self, windows: Windows, clock_ns: int) -> Slots:
        return Slots(windows, clock_ns, clock_ns - self.table.shift_ns, self.table.overflow)

    def judge(self, slots: Slots) -> Findings:
        incidents = self.monitors.incidents
        (verdicts, own_scores), crowded_out = self._scorer.score(slots.windows), incidents.crowded_out
        found: list[Finding] = list(self.monitors.observe(verdicts, slots.clock_ns))
        alerts = [*self._overflow.observe(slots.overflow, slots.stamp_ns), *(alert for alert, _ in found)]
        if incidents.crowded_out > crowded_out:
            message = f"{MAX_OPEN:,} incidents are open, so further ones are not reported."
            alerts.append(health_event("too_many_incidents", message, slots.stamp_ns))
        of_ip = verdicts.replace(score=own_scores).compress(verdicts["ip_version"] > 0)
        self._windows += len(of_ip)
        self._flagged += int((of_ip["score"] >= self._pipeline.threshold).sum())
        opened = tuple(incident for alert, incident in found if incident and alert["event"] == "open")
        return Findings(self.signed(alerts), None, of_ip, opened, self.monitors.judged, self.monitors.flagged)
