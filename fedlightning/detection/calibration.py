"""`calibrate`: a site's threshold, from its benign captures."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.detection.detector import LEAST_THRESHOLD, Detector
from fedlightning.detection.incidents import Incidents
from fedlightning.detection.inputs import batches_of, find_captures
from fedlightning.detection.scoring import Scored, Watched, WindowScorer
from fedlightning.errors import require
from fedlightning.traffic.capture.reader import CaptureReader

log = logging.getLogger(__name__)

_CONFIDENCE = 0.95
_CANDIDATES = 64
_NOTABLE_LOSS = 0.05


def calibrate(
    folder: str | Path, captures: Sequence[str | Path], *, alerts_per_day: float = 1.0, rotated: bool = False
) -> dict[str, Any]:
    """Store the lowest threshold, from 0.5 up, at and above which these captures keep to the budget.

    Args:
        folder: What `export` wrote. An earlier calibration is replaced.
        captures: The site's benign captures, or folders of rotated ones.
        alerts_per_day: The budget of false alerts.
        rotated: Read all the files, ordered by first timestamp, as one capture.
    """
    require(0 < alerts_per_day < math.inf, f"--alerts-per-day is {alerts_per_day}; give a number above 0.")
    detector, (found, notes) = Detector.open(folder), find_captures(captures, rotated)
    flagged, hours = [], 0.0
    for capture in found:
        reader, scorer, watched, own = CaptureReader(), WindowScorer(detector), Watched(), []
        for scored in scorer.read(batches_of(capture, reader), capture):
            watched.add(scored.verdicts, scorer.window.slot_ns)
            own.append(scored.verdicts.compress(scored.verdicts["score"] >= LEAST_THRESHOLD))
        flagged.append(np.concatenate(own))
        hours, notes = hours + watched.hours, notes + reader.warnings(capture.name)
    require(hours > 0, "The captures hold no usable packet. `inspect` shows why.")

    def victims(threshold: float) -> list[str]:
        alerts = (a for own in flagged for a, _ in Incidents(threshold, scorer.window.slot_ns).add(Scored(own, 0, 0)))
        return [alert["victim"] for alert in alerts if alert["event"] == "open"]

    # Alerts do not fall steadily with the threshold, as one long incident may break into several.
    scores, allowed = np.concatenate([own["score"] for own in flagged]), math.floor(alerts_per_day * hours / 24)
    steps = np.quantile(scores, np.linspace(0, 1, _CANDIDATES), method="lower") if len(scores) else []
    # A tenth less than a benign score's distance from 1 leaves a margin for rounding.
    threshold, *lower = sorted({LEAST_THRESHOLD, *(1 - 0.9 * (1 - float(score)) for score in steps)}, reverse=True)
    for candidate in lower:
        if len(victims(candidate)) > allowed:
            break
        threshold = candidate
    before, alerts = victims(LEAST_THRESHOLD), len(victims(threshold))
    hosts = ", ".join(list(dict.fromkeys(before))[:5])
    advice = f"If the traffic to {hosts} is truly benign, add these captures to the sites file and fit again."
    require(threshold < 1, f"No threshold silences these captures, so the detector is left as it was. {advice}")

    attacks = np.array(detector.manifest.attack_scores)
    caught, at_first = (float(np.mean(attacks >= t)) if len(attacks) else None for t in (threshold, LEAST_THRESHOLD))
    if caught is not None and at_first is not None and at_first - caught > _NOTABLE_LOSS:
        notes.append(f"This threshold flags {caught:.0%} of the validation attacks, not {at_first:.0%}. {advice}")
    needed = 24 * -math.log(1 - _CONFIDENCE) / alerts_per_day
    if hours < needed:
        notes.append(
            f"{hours:,.2f} hours of traffic are too short to support a budget of {alerts_per_day:g} false alert(s) a "
            f"day. With no alert, they show a rate below {needed * alerts_per_day / hours:,.1f} a day at "
            f"{_CONFIDENCE:.0%} confidence; this budget needs {needed:,.1f} hours."
        )
    result = {
        "threshold": threshold,
        "alerts_per_day": alerts_per_day,
        "hours": hours,
        "long_enough": hours >= needed,
        "alerts_uncalibrated": len(before),
        "alerts": alerts,
        "validation_recall": caught,
    }
    replace(detector.manifest, threshold=threshold, calibration=result).write(Path(folder))
    for note in notes:
        log.warning("%s", note)
    return result
