"""`detect`: alerts from captures, a pipe or tables."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Event
from time import monotonic
from typing import Any

import numpy as np

from fedlightning.detection.detector import CARD, MANIFEST, NETWORK, Detector
from fedlightning.detection.incidents import Alert, Incidents
from fedlightning.detection.inputs import PIPE, batches_of, find_captures, in_background
from fedlightning.detection.scoring import Scored, WindowScorer
from fedlightning.errors import require
from fedlightning.traffic.capture.listing import ENDS, as_cell, csv_rows, end_columns
from fedlightning.traffic.capture.packets import SECOND_NS, Skip, iso_time
from fedlightning.traffic.capture.reader import CaptureReader
from fedlightning.traffic.windows.extract import Capture

log = logging.getLogger(__name__)

GRACE_NS = 2 * SECOND_NS  # tcpdump holds packets back for up to a second
_DRAIN_SECONDS = 1.0
_ROWS_AT_ONCE = 1 << 16


def detect(
    folder: str | Path,
    inputs: Sequence[str | Path],
    *,
    scores: str | Path | None = None,
    rotated: bool = False,
    stop: Event | None = None,
) -> Iterator[Alert]:
    """Alerts, as they arise.

    Args:
        folder: What `export` wrote.
        inputs: Captures, folders of rotated captures, `-` for standard input or, for a table model, tables.
        scores: Write a row for each window or table row to this CSV file.
        rotated: Read all the files, ordered by first timestamp, as one capture.
        stop: Once it is set, what has been read is judged, and open incidents are closed.
    """
    detector, stop = Detector.open(folder), stop or Event()
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    own = [Path(folder, name).resolve() for name in (MANIFEST, NETWORK, CARD)]
    require(not scores or Path(scores).resolve() not in own, f"{scores} belongs to the detector. Name another.")
    if detector.manifest.simulated:
        log.warning("This detector was trained on simulated data alone, and says nothing about a real network.")
    if detector.manifest.table is not None:
        from fedlightning.detection.rows import detect_rows  # pyarrow takes long to import

        yield from detect_rows(detector, inputs, scores)
        return
    captures, notes = find_captures(inputs, rotated)
    for note in notes:
        log.warning("%s", note)
    files, opened = [file for capture in captures for file in capture.files], 0
    columns = (*ENDS, "score", "attack", "capture")
    with csv_rows(Path(scores), columns, files, "--scores") if scores else nullcontext() as write_rows:
        for capture in captures:
            if not stop.is_set() or capture is captures[0]:
                scorer = WindowScorer(detector)
                incidents = Incidents(detector.manifest.threshold, scorer.window.slot_ns, opened)
                for alert in _watch(capture, scorer, incidents, write_rows, stop):
                    yield alert | {"capture": capture.name}
                opened = incidents.opened


def _watch(
    capture: Capture, scorer: WindowScorer, incidents: Incidents, write_rows: Callable[[Any], None] | None, stop: Event
) -> Iterator[Alert]:
    reader, overflow, windows, flagged, earlier = CaptureReader(), _Overflow(), 0, 0, incidents.opened
    for scored in _scored(capture, reader, scorer, stop):
        verdicts = scored.verdicts
        windows, flagged = windows + len(verdicts), flagged + int((verdicts["score"] >= incidents.threshold).sum())
        yield from overflow.add(scored)
        yield from (alert for alert, _ in incidents.add(scored))
        for start in range(0, len(verdicts), _ROWS_AT_ONCE) if write_rows else ():
            assert write_rows
            part = verdicts[start : start + _ROWS_AT_ONCE]
            judged = part["score"].tolist(), (part["score"] >= incidents.threshold).astype(int).tolist()
            write_rows(zip(*end_columns(part, "first_ns"), *judged, [as_cell(capture.name)] * len(part), strict=True))
    yield from overflow.add(scored, last=True)
    yield from (alert for alert, _ in incidents.end(scored.clock_ns, "stopped" if stop.is_set() else "end of capture"))

    reader.tally.move_to_skipped(Skip.TOO_MANY_FLOWS, scored.overflow)
    for warning in reader.warnings(capture.name):
        log.warning("%s", warning)
    found = f"{flagged:,} of {windows:,} windows flagged; {incidents.opened - earlier:,} incident(s)"
    log.info("%s: %s; %s", capture.name, reader.tally, found)


def _scored(capture: Capture, reader: CaptureReader, scorer: WindowScorer, stop: Event) -> Iterator[Scored]:
    """While a pipe is silent, the wall clock stands in for the capture's."""
    heard, deadline, slot_ns = monotonic(), None, scorer.window.slot_ns
    live = not all(map(Path.is_file, capture.files)) or capture.name == PIPE
    for packets in in_background(batches_of(capture, reader)):
        if packets is not None and (packets["skip"] == Skip.NONE).any():
            yield scorer.add(packets)
            heard = monotonic()
        elif live and (clock_ns := scorer.table.clock_ns):
            now_ns = clock_ns + int((monotonic() - heard) * SECOND_NS)
            if now_ns >= (clock_ns // slot_ns + 1) * slot_ns + GRACE_NS:
                yield scorer.flush()._replace(clock_ns=now_ns - GRACE_NS + SECOND_NS)
        if stop.is_set():  # what is in the pipe already still counts
            deadline = deadline or monotonic() + _DRAIN_SECONDS * live
            if packets is None or monotonic() >= deadline:
                break
    yield scorer.flush()


class _Overflow:
    """Alerts at once when packets find their slot full, and then at most every ten seconds."""

    def __init__(self) -> None:
        self.told, self.told_ns = 0, -np.inf

    def add(self, scored: Scored, last: bool = False) -> Iterator[Alert]:
        if scored.overflow > self.told and (last or abs(scored.clock_ns - self.told_ns) >= 10 * SECOND_NS):
            yield {"event": "overflow", "time": iso_time(scored.clock_ns), "packets": scored.overflow - self.told}
            self.told, self.told_ns = scored.overflow, scored.clock_ns
