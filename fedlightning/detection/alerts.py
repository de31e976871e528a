"""`detect`: alerts from captures, a pipe or tables."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Event

import numpy as np

from fedlightning.detection.detector import LEAST_THRESHOLD, MOST_RECALL_LOST, Detector
from fedlightning.detection.incidents import Alert
from fedlightning.detection.inputs import captures_of
from fedlightning.detection.pipeline import Pipeline
from fedlightning.traffic.capture.listing import ENDS, as_cell, csv_rows, end_columns

log = logging.getLogger(__name__)

_COLUMNS = (*ENDS, "score", "attack", "capture")
_ROWS_AT_ONCE = 1 << 16


def detect(
    folder: str | Path,
    inputs: Sequence[str | Path],
    *,
    scores: str | Path | None = None,
    rotated: bool = False,
    stop: Event | None = None,
) -> Iterator[Alert]:
    """Alerts, as they arise. If a capture was damaged or had nothing readable, a `UserError` follows the last.

    Args:
        folder: What `export` wrote.
        inputs: Captures, folders of rotated captures, `-` for standard input or, for a table model, tables.
        scores: Write a row for each window or table row to this CSV file.
        rotated: Read all the files, ordered by first timestamp, as one capture.
        stop: Once it is set, what has been read is judged, and open incidents are closed.
    """
    detector, stop = Detector.open(folder), stop or Event()
    manifest = detector.manifest
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    if manifest.simulated:
        log.warning("This detector was trained on simulated data alone, and says nothing about a real network.")
    recall, best_recall = manifest.recall_at(manifest.threshold), manifest.recall_at(LEAST_THRESHOLD)
    if recall is not None and best_recall is not None and best_recall - recall > MOST_RECALL_LOST:
        log.warning(f"This detector's threshold flags {recall:.0%} of the validation attacks, not {best_recall:.0%}.")
    if manifest.table is not None:
        from fedlightning.detection.rows import detect_rows  # pyarrow takes long to import

        yield from detect_rows(detector, inputs, scores)
        return
    pipeline, captures = Pipeline(detector, stop), captures_of(inputs, rotated)
    files = [file for capture in captures for file in capture.files]
    with csv_rows(Path(scores), _COLUMNS, files, "--scores") if scores else nullcontext() as write_rows:
        for capture in captures:
            for findings in pipeline.run(capture):
                yield from findings.alerts
                if write_rows:
                    write_rows(_score_rows(findings.verdicts, manifest.threshold, capture.name))
            if stop.is_set():
                break
    pipeline.require_sight("an attack may have gone unseen. The rest has been judged.")


def _score_rows(verdicts: np.ndarray, threshold: float, name: str) -> Iterator[tuple[object, ...]]:
    for start in range(0, len(verdicts), _ROWS_AT_ONCE):
        part = verdicts[start : start + _ROWS_AT_ONCE]
        judged = part["score"].tolist(), (part["score"] >= threshold).astype(int).tolist()
        yield from zip(*end_columns(part, "first_ns"), *judged, [as_cell(name)] * len(part), strict=True)
