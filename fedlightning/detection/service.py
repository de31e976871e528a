"""`detect --follow`: a sensor that goes on where it was, however it ended.

Its state holds its place in the files, its incidents, and the alerts that it is about to give. It is stored before
those are given, and each is ticked off once it has been. On a start, the last minutes are read again in silence,
which restores all that is short-lived.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from time import monotonic
from typing import Any

from filelock import FileLock, Timeout

from fedlightning.detection.evidence import QUIET_NS, SLOW_NS
from fedlightning.detection.following import Follower, Piece, Progress, Step, without_gone
from fedlightning.detection.health import health_event
from fedlightning.detection.incidents import Alert
from fedlightning.detection.inputs import in_background
from fedlightning.detection.pipeline import Findings, Pipeline, Watch
from fedlightning.errors import UserError
from fedlightning.runs.folder import write_whole
from fedlightning.runs.formats import SENSOR_STATE_FORMAT, read_stored
from fedlightning.traffic.windows.flows import BENIGN_CODE

STATE, GIVEN = "state.json", "given"
_SAVE_SECONDS = 5.0
_AGAIN_NS = SLOW_NS + QUIET_NS


def follow(pipeline: Pipeline, folder: Path, state_folder: Path, detector: Path, reload: Event) -> Iterator[Findings]:
    """Findings until the pipeline is stopped. Incidents stay open for the next start."""
    with _claimed(state_folder):
        yield from _Service(pipeline, folder, state_folder).run(detector, reload)


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=2, thread_local=False).acquire()
    except Timeout:
        raise UserError(f"Another sensor keeps its place in {folder}. Give each a --state of its own.") from None
    except OSError as error:
        raise UserError(
            f"Cannot keep the sensor's place in {folder}: {error.strerror}. Give another --state."
        ) from None
    with lock:
        yield


class _Service:
    def __init__(self, pipeline: Pipeline, folder: Path, state_folder: Path) -> None:
        self._pipeline, self._folder, self._state_folder = pipeline, folder, state_folder
        self._watch = Watch(pipeline, str(folder), live=True)
        self._progress: dict[str, Progress] = {}
        self._recent: list[tuple[Piece, int]] = []  # the last minutes' pieces, each with the clock at its end
        self._version, self._saved, self._unsaved = 0, monotonic(), False

    def run(self, detector: Path, reload: Event) -> Iterator[Findings]:
        watch, stop, path = self._watch, self._pipeline.stop, self._state_folder / STATE
        stored = read_stored(path, SENSOR_STATE_FORMAT) if path.exists() else None
        ended = Event()  # also when the caller leaves, so that the reading thread ends
        try:
            if stored:
                self._version = stored["version"]
                self._progress = {file: Progress(frames, end and tuple(end)) for file, frames, end in stored["files"]}
                self._recent = [(Piece(*piece), clock_ns) for piece, clock_ns in stored["recent"]]
                yield from self._give(stored["alerts"], self._given())
            self._follower = Follower(self._folder, watch.reader, self._progress, ended)
            if stored:
                self._restore(stored)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged. Delete it to read the whole folder anew.") from error
        whence = "goes on where it was" if stored else "starts with the earliest file"
        yield Findings(watch.signed([health_event("started", f"The sensor {whence}.")]))
        try:
            for step in in_background(self._follower.steps()):
                if reload.is_set():
                    reload.clear()
                    yield watch.reload(detector)
                findings = self._take(step) if step else watch.wait(moves_clock=False)
                yield findings._replace(alerts=[])
                lasting = any(alert["event"] != "health" for alert in findings.alerts)
                if lasting or (self._unsaved and monotonic() - self._saved >= _SAVE_SECONDS):
                    self._save(findings.alerts)
                    yield from self._give(findings.alerts, 0)
                elif findings.alerts:
                    yield Findings(findings.alerts)
                if stop.is_set():
                    break
        finally:
            ended.set()
        self._save([])
        yield Findings(watch.signed([health_event("stopped", "The sensor stops. Open incidents stay open.")]))

    def _take(self, step: Step) -> Findings:
        watch = self._watch
        if step.piece is None:
            assert step.trouble
            return Findings(watch.signed([health_event(*step.trouble)]))
        self._progress[step.piece.file], self._unsaved = Progress(step.piece.end, step.ended), True
        if step.packets is None:
            return Findings([])
        findings, piece, clock_ns = watch.observe(step.packets, BENIGN_CODE), step.piece, watch.table.clock_ns
        if self._recent:
            last, last_ns = self._recent[-1]
            if (last.file, last.end, last_ns // QUIET_NS) == (piece.file, piece.start, clock_ns // QUIET_NS):
                piece = piece._replace(start=self._recent.pop()[0].start)
        self._recent = [each for each in self._recent if each[1] > clock_ns - _AGAIN_NS] + [(piece, clock_ns)]
        return findings

    def _restore(self, stored: dict[str, Any]) -> None:
        watch, pieces = self._watch, list[Piece]()
        for piece, _ in self._recent:
            joins = pieces and (pieces[-1].file, pieces[-1].end) == (piece.file, piece.start)
            pieces.append(piece._replace(start=pieces.pop().start) if joins else piece)
        for step in self._follower.again(pieces):
            if step.packets is not None:
                watch.observe(step.packets, BENIGN_CODE)
        if stored["flushed"]:
            watch.flush(watch.table.clock_ns)
        later_ns = watch.table.shift_ns - stored["shift_ns"]
        self._recent = [(piece, clock_ns + later_ns) for piece, clock_ns in self._recent]
        watch.monitors.restore(stored["monitors"], later_ns)

    def _save(self, alerts: list[Alert]) -> None:
        self._progress, self._version = without_gone(self._progress, self._follower.present), self._version + 1
        state = {
            "format": SENSOR_STATE_FORMAT,
            "version": self._version,
            "alerts": alerts,
            "files": [[file, *progress] for file, progress in self._progress.items()],
            "recent": self._recent,
            "flushed": self._watch.flushed,
            "shift_ns": self._watch.table.shift_ns,
            "monitors": self._watch.monitors.state(),
        }
        write_whole(self._state_folder / STATE, json.dumps(state).encode())
        self._saved, self._unsaved = monotonic(), False

    def _given(self) -> int:
        """How many of the stored alerts have been given."""
        path = self._state_folder / GIVEN
        version, _, count = (path.read_text() if path.exists() else "").strip().partition(" ")
        return int(count) if version == str(self._version) else 0

    def _give(self, alerts: list[Alert], given: int) -> Iterator[Findings]:
        """An alert counts as given when the caller comes back for the next."""
        if alerts[given:]:
            ticks = os.open(self._state_folder / GIVEN, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                for count, alert in enumerate(alerts[given:], given + 1):
                    yield Findings([alert])
                    os.pwrite(ticks, f"{self._version} {count}".ljust(40).encode(), 0)
                os.fsync(ticks)
            finally:
                os.close(ticks)
