"""`detect`: alerts from captures, a pipe, a growing folder or tables."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Event
from time import monotonic

import numpy as np

from fedlightning.detection.detector import LEAST_THRESHOLD, MOST_RECALL_LOST, Detector
from fedlightning.detection.health import HEARTBEAT_SECONDS
from fedlightning.detection.incidents import Alert
from fedlightning.detection.inputs import PIPE, captures_of
from fedlightning.detection.pipeline import Findings, Pipeline
from fedlightning.detection.severity import is_heartbeat
from fedlightning.detection.verdicts import Verdicts
from fedlightning.errors import UserError, require
from fedlightning.installs import missing_modules_explained
from fedlightning.traffic.capture.csv_text import Part, csv_text, end_parts, quoted
from fedlightning.traffic.capture.groups import Groups
from fedlightning.traffic.capture.listing import ENDS, as_cell, csv_rows
from fedlightning.traffic.capture.packets import Skip, timestamps_ns
from fedlightning.traffic.windows.extract import Capture

log = logging.getLogger(__name__)

Named = Iterator[tuple[str, Findings]]  # with the capture's name
_COLUMNS = (*ENDS, "score", "attack", "capture")
_ROWS_AT_ONCE, _NEWS_IN_REPORT, _HEALTH_IN_REPORT = 1 << 16, 50_000, 10_000


def detect(
    folder: str | Path,
    inputs: Sequence[str | Path],
    *,
    scores: str | Path | None = None,
    rotated: bool = False,
    follow: bool = False,
    state: str | Path | None = None,
    report: str | Path | None = None,
    sensor: str | None = None,
    stop: Event | None = None,
    reload: Event | None = None,
) -> Iterator[Alert]:
    """Alerts, as they arise. If a capture was damaged or had nothing readable, a `UserError` follows the last.

    Args:
        folder: What `export` wrote.
        inputs: Captures, folders of rotated captures, `-` for standard input or, for a table model, tables.
        scores: Write a row for each window or table row to this CSV file.
        rotated: Read all the files, ordered by first timestamp, as one capture.
        follow: Read one folder as it grows, from where the last such call ended, until `stop` is set.
        state: Where `follow` keeps its place; by default `state` in the detector's folder.
        report: Write a page with the traffic and its incidents to this file.
        sensor: The sensor's name in alerts; by default the host's.
        stop: Once it is set, what has been read is judged, and open incidents are closed. With `follow` they stay open.
        reload: Whenever it is set, the detector is read from its folder again.
    """
    detector, stop, reload = Detector.open(folder), stop or Event(), reload or Event()
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    require(follow or state is None, "--state is where --follow keeps its place. Give both or neither.")
    _warn_of_weakness(detector)
    if detector.manifest.table is not None:
        require(not (follow or report or sensor), "--follow, --report and --sensor are for captures, not for tables.")
        with missing_modules_explained(tables=True):
            from fedlightning.detection.rows import detect_rows  # pyarrow takes long to import

        yield from detect_rows(detector, inputs, scores)
        return
    pipeline, files = Pipeline(detector, stop, exact=bool(scores), sensor=sensor), []
    if follow:
        require(not scores, "--scores would grow without end under --follow. Run detect on the files for it.")
        found = _followed(pipeline, inputs, Path(state or Path(folder, "state")), Path(folder), reload)
    else:
        captures = captures_of(inputs, rotated)
        files, found = [file for each in captures for file in each.files], _read(pipeline, captures, folder, reload)
    if report:
        found = _reported(found, Path(report))
    with csv_rows(Path(scores), _COLUMNS, files, "--scores") if scores else nullcontext() as write_rows:
        for name, findings in found:
            yield from findings.alerts
            if write_rows:
                for text in _score_rows(findings.windows, pipeline.threshold, name):
                    write_rows(text)
    pipeline.require_sight("an attack may have gone unseen. The rest has been judged.")


def _warn_of_weakness(detector: Detector) -> None:
    manifest = detector.manifest
    if manifest.simulated:
        log.warning("This detector was trained on simulated data alone, and says nothing about a real network.")
    recall, best_recall = manifest.recall_at(manifest.threshold), manifest.recall_at(LEAST_THRESHOLD)
    if recall is not None and best_recall is not None and best_recall - recall > MOST_RECALL_LOST:
        log.warning(f"This detector's threshold flags {recall:.0%} of the validation attacks, not {best_recall:.0%}.")


def _read(pipeline: Pipeline, captures: Iterable[Capture], folder: str | Path, reload: Event) -> Named:
    for capture in captures:
        for findings in pipeline.run(capture):
            yield capture.name, findings
            if reload.is_set():
                reload.clear()
                yield capture.name, pipeline.watch.reload(folder)
        if pipeline.stop.is_set():
            break


def _followed(pipeline: Pipeline, inputs: Sequence[str | Path], state: Path, detector: Path, reload: Event) -> Named:
    from fedlightning.detection.service import follow

    one = len(inputs) == 1 and str(inputs[0]) != PIPE and Path(inputs[0]).is_dir()
    require(one, f"--follow reads one folder of rotated captures, and {' '.join(map(str, inputs))} is none.")
    return ((str(Path(inputs[0])), each) for each in follow(pipeline, Path(inputs[0]), state, detector, reload))


def _reported(found: Named, path: Path) -> Named:
    """Write the page at the end and, while the input goes on, at each heartbeat's interval."""
    from fedlightning.detection.page import require_page_path, write_page
    from fedlightning.detection.timeline import Timeline

    require_page_path(path)
    timeline, written = Timeline(), monotonic()
    news, health = deque[Alert](maxlen=_NEWS_IN_REPORT), deque[Alert](maxlen=_HEALTH_IN_REPORT)
    for name, findings in found:
        times_ns = lengths = np.empty(0, np.int64)
        if (packets := findings.packets) is not None:
            counted = (packets["skip"] == Skip.NONE) | (packets["skip"] == Skip.NOT_IP)
            times_ns, lengths = timestamps_ns(packets)[counted], packets["ip_length"][counted]
        timeline.add(name, times_ns, lengths)
        for alert in findings.alerts:
            if alert["event"] in ("open", "close", "notice"):
                news.append(alert)
                if len(news) == _NEWS_IN_REPORT - 1:
                    log.warning(f"The report is full, and keeps the newest {_NEWS_IN_REPORT:,} alerts from now on.")
            elif not is_heartbeat(alert):
                health.append(alert)
        yield name, findings
        if monotonic() - written >= HEARTBEAT_SECONDS:
            try:
                write_page(path, timeline, [*news, *health])
            except UserError as error:  # a full disk must not end the detection
                log.warning("%s", error)
            written = monotonic()
    write_page(path, timeline, [*news, *health])


def _score_rows(verdicts: Verdicts, threshold: float, name: str) -> Iterator[bytes]:
    for start in range(0, len(verdicts), _ROWS_AT_ONCE):
        rows = verdicts.take(np.arange(start, min(start + _ROWS_AT_ONCE, len(verdicts))))
        scores = Groups(rows["score"].view(np.uint64))
        judged = (
            Part(scores.which, list(map(repr, rows["score"][scores.first].tolist()))),
            Part(rows["score"] >= threshold),
        )
        yield csv_text([*end_parts(rows, "first_ns"), *judged, Part(0, [quoted(as_cell(name))])], len(rows))
