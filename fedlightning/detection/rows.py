"""`detect` on tables, which need no label column."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from fedlightning.detection.detector import Detector
from fedlightning.detection.incidents import Alert
from fedlightning.errors import UserError
from fedlightning.runs.formats import from_stored
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.files import find_files
from fedlightning.tables.schema import Schema
from fedlightning.tables.unlabelled import read_inputs
from fedlightning.traffic.capture.listing import as_cell, csv_rows

log = logging.getLogger(__name__)


def detect_rows(detector: Detector, inputs: Sequence[str | Path], scores: str | Path | None) -> Iterator[Alert]:
    """An alert for each file and attack class."""
    manifest, table = detector.manifest, detector.manifest.table or {}
    try:
        encoder, schema = TableEncoder.from_state(manifest.encoder), from_stored(Schema, table["schema"])
        reading = table["decimal"], table["text_encoding"]
    except (TypeError, KeyError) as error:
        raise UserError(f"The detector's encoding is damaged: {error}. Export it again.") from error
    paths = [path for pattern in inputs for path in find_files(str(pattern), "INPUT")]
    columns, names = ("row", "score", "attack", "class", "file"), np.array(list(map(as_cell, manifest.classes)))
    with csv_rows(Path(scores), columns, paths, "--scores") if scores else nullcontext() as write_rows:
        for path in paths:
            rows = read_inputs(path, schema, encoder, *reading)
            for warning in rows.warnings:
                log.warning("%s", warning)
            logits, benign = detector.logits(encoder(rows)), manifest.classes.index(manifest.benign)
            score = detector.scores(logits)
            attack, logits[:, benign] = score >= manifest.threshold, -np.inf
            numbers = rows.group + 1
            found = np.where(attack, logits.argmax(1), benign)
            if write_rows:
                judged = score.tolist(), attack.astype(int).tolist(), names[found].tolist()
                write_rows(zip(numbers.tolist(), *judged, [as_cell(str(path))] * len(rows), strict=True))
            for code in np.unique(found[attack]):
                flagged = numbers[found == code].tolist()
                counts = {"rows": len(flagged), "first_row": flagged[0], "last_row": flagged[-1]}
                mean = round(float(score[found == code].mean()), 6)
                yield {"event": "rows", "class": manifest.classes[code], **counts, "score": mean, "file": str(path)}
            log.info("%s: %s of %s rows flagged", path, f"{attack.sum():,}", f"{len(rows):,}")
