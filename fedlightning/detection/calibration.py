"""`calibrate`: a site's threshold, from its benign captures."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.detection.detector import LEAST_THRESHOLD, MOST_RECALL_LOST, Detector, Manifest
from fedlightning.detection.incidents import Alert, Incidents
from fedlightning.detection.inputs import captures_of
from fedlightning.detection.pipeline import Pipeline
from fedlightning.detection.scoring import Scored, Watched
from fedlightning.errors import require

log = logging.getLogger(__name__)

# Validation attacks resemble the training ones, and may all score next to 1 where a new flood does not.
HIGHEST_SAFE_THRESHOLD = 0.999
_CONFIDENCE = 0.95
_CANDIDATES = 64
_BURSTS_SHOWN = 20
_REFIT = "add these captures to the sites file as benign, and fit again"


def calibrate(
    folder: str | Path,
    captures: Sequence[str | Path],
    *,
    alerts_per_day: float = 1.0,
    rotated: bool = False,
    all_normal: bool = False,
) -> dict[str, Any]:
    """Store the lowest threshold, from 0.5 up, that keeps these captures to the budget, if it keeps the attacks too.

    Gives what was measured. Its `incidents` are the uncalibrated detector's, each with whether it `still_alerts`.

    Args:
        folder: What `export` wrote. An earlier calibration is replaced.
        captures: The site's benign captures, or folders of rotated ones.
        alerts_per_day: The budget of false alerts.
        rotated: Read all the files, ordered by first timestamp, as one capture.
        all_normal: Everything in the captures is normal, so keep to the budget however many attacks that loses.
    """
    require(0 < alerts_per_day < math.inf, f"--alerts-per-day is {alerts_per_day}; give a number above 0.")
    detector = Detector.open(folder)
    manifest = replace(detector.manifest, threshold=LEAST_THRESHOLD)
    recording = _Recording(Pipeline(replace(detector, manifest=manifest)), captures, rotated)
    allowed = math.floor(alerts_per_day * recording.hours / 24)
    candidates = [each for each in recording.candidates() if all_normal or _keeps_sight(manifest, each)]
    threshold = _lowest_that_suffices(recording, candidates, allowed)
    remaining = recording.incidents_at(threshold)
    require(
        len(remaining) <= allowed or not all_normal,
        f"No threshold silences these captures, so the detector is left as it was. Instead, {_REFIT}.",
    )

    hours_needed = 24 * -math.log(1 - _CONFIDENCE) / alerts_per_day
    result = {
        "threshold": threshold,
        "alerts_per_day": alerts_per_day,
        "hours": recording.hours,
        "long_enough": recording.hours >= hours_needed,
        "alerts_uncalibrated": len(recording.incidents),
        "alerts": len(remaining),
        "within_budget": len(remaining) <= allowed,
        "validation_recall": manifest.recall_at(threshold),
        "validation_recall_uncalibrated": manifest.recall_at(LEAST_THRESHOLD),
    }
    replace(manifest, threshold=threshold, calibration=result).write(Path(folder))  # without the site's addresses
    incidents = [
        incident | {"still_alerts": any(_overlap(incident, other) for other in remaining)}
        for incident in recording.incidents
    ]
    _explain(result, incidents, manifest, hours_needed)
    return result | {"incidents": incidents}


class _Recording:
    """The captures' flagged windows, from which the incidents at any higher threshold follow."""

    def __init__(self, pipeline: Pipeline, inputs: Sequence[str | Path], rotated: bool) -> None:
        self.hours, self._slot_ns = 0.0, pipeline.slot_ns
        self.incidents: list[Alert] = []
        self._flagged: list[tuple[str, np.ndarray]] = []
        for capture in captures_of(inputs, rotated):
            watched, parts = Watched(pipeline.slot_ns), []
            for verdicts, alerts, _ in pipeline.run(capture):
                watched.add(verdicts)
                parts.append(verdicts.compress(verdicts["score"] >= pipeline.threshold))
                self.incidents += [alert for alert in alerts if alert["event"] == "close"]
            self._flagged.append((capture.name, np.concatenate(parts)))
            self.hours += watched.hours
        pipeline.require_sight("the detector is left as it was. Leave out or mend these; `inspect` shows more.")

    def candidates(self) -> list[float]:
        """Thresholds just above the flagged windows' scores, the highest first."""
        scores = np.concatenate([flagged["score"] for _, flagged in self._flagged])
        steps = np.quantile(scores, np.linspace(0, 1, _CANDIDATES), method="lower") if len(scores) else []
        # A tenth less than a benign score's distance from 1 leaves a margin for rounding.
        above = {1 - 0.9 * (1 - float(score)) for score in steps}
        return sorted((above | {LEAST_THRESHOLD}) - {1.0}, reverse=True)

    def incidents_at(self, threshold: float) -> list[Alert]:
        """Their `close` alerts."""
        found = []
        for name, flagged in self._flagged:
            incidents = Incidents(threshold, self._slot_ns)
            alerts = [*incidents.add(Scored(flagged, 0, 0)), *incidents.end(0, "end of capture")]
            found += [alert | {"capture": name} for alert, _ in alerts if alert["event"] == "close"]
        return found


def _keeps_sight(manifest: Manifest, threshold: float) -> bool:
    recall, best_recall = manifest.recall_at(threshold), manifest.recall_at(LEAST_THRESHOLD)
    if recall is None or best_recall is None:  # the price is unknown
        return threshold == LEAST_THRESHOLD
    return best_recall - recall <= MOST_RECALL_LOST and threshold <= HIGHEST_SAFE_THRESHOLD


def _lowest_that_suffices(recording: _Recording, candidates: list[float], allowed: int) -> float:
    """Go down from the highest candidate while the budget holds or, if even that one misses it, nothing is lost.

    Alerts do not fall steadily with the threshold, as one long incident may break into several.
    """
    threshold, *lower = candidates
    allowed = max(allowed, len(recording.incidents_at(threshold)))
    for candidate in lower:
        if len(recording.incidents_at(candidate)) > allowed:
            break
        threshold = candidate
    return threshold


def _overlap(one: Alert, other: Alert) -> bool:
    same = all(one[key] == other[key] for key in ("capture", "victim"))
    return same and bool(one["start"] <= other["end"] and other["start"] <= one["end"])


def _explain(result: dict[str, Any], incidents: list[Alert], manifest: Manifest, hours_needed: float) -> None:
    for incident in sorted(incidents, key=lambda each: not each["still_alerts"])[:_BURSTS_SHOWN]:
        log.warning(
            f"{'Still alerts' if incident['still_alerts'] else 'No longer alerts'}: {incident['packets']:,} packets "
            f"from {', '.join(incident['top_sources'])} ({incident['sources']:,} source(s)) to {incident['victim']}, "
            f"{incident['start'][:19]} to {incident['end'][:19]} UTC, in {incident['capture']}. "
            f"In Wireshark: {incident['filter']}"
        )
    if len(incidents) > _BURSTS_SHOWN:
        log.warning(f"And {len(incidents) - _BURSTS_SHOWN:,} more, which --json lists.")
    recall, best_recall = result["validation_recall"], result["validation_recall_uncalibrated"]
    if not result["within_budget"]:
        price = "would lose too many attacks"
        if recall is None:
            price = "has an unknown price, as this detector has no validation attacks to try it on"
        log.warning(
            f"The budget is not met: a threshold that silences this traffic {price}. Look at it. If it is an attack "
            f"or a scan, calibrate without it. If it is normal, {_REFIT}; or repeat with --all-normal, which raises "
            "the threshold whatever it loses."
        )
    elif not _keeps_sight(manifest, result["threshold"]):
        lost = "may miss most attacks"
        if recall is not None:
            lost = f"flags {recall:.0%} of the validation attacks, against {best_recall:.0%} uncalibrated"
        log.warning(f"This threshold {lost}. To lose none, {_REFIT}.")
    if not result["long_enough"]:
        hours, budget = result["hours"], result["alerts_per_day"]
        log.warning(
            f"{hours:,.2f} hours of traffic are too short to support a budget of {budget:g} false alert(s) a "
            f"day. With no alert, they show a rate below {hours_needed * budget / hours:,.1f} a day at "
            f"{_CONFIDENCE:.0%} confidence; this budget needs {hours_needed:,.1f} hours."
        )
