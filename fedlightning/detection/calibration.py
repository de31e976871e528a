"""`calibrate`: a site's baseline and threshold, from its benign captures."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.detection.baseline import BASELINE, MAX_CONVERSATIONS, Baseline, merged, most_important
from fedlightning.detection.conversations import Conversations
from fedlightning.detection.detector import LEAST_THRESHOLD, MOST_RECALL_LOST, Detector, Manifest
from fedlightning.detection.incidents import Alert, Incident, Incidents
from fedlightning.detection.inputs import captures_of
from fedlightning.detection.learning import Lesson
from fedlightning.detection.pipeline import Pipeline
from fedlightning.detection.scoring import Watched
from fedlightning.detection.verdicts import NO_VERDICTS, Verdicts
from fedlightning.errors import require
from fedlightning.traffic.windows.extract import Capture

log = logging.getLogger(__name__)

# Validation attacks resemble the training ones, and may all score next to 1 where a new flood does not.
HIGHEST_SAFE_THRESHOLD = 0.999
_CONFIDENCE = 0.95
_CANDIDATES = 64
_BURSTS_SHOWN = 20
# An incident is learnt as normal if it fills this share of its capture, has no more sources, and may be a process's.
STEADY_SHARE, STEADY_SOURCES = 0.8, 1000
_NEVER_NORMAL = ("scan", "reflection", "SYN ", "RST ", "FIN ", "ICMP ", "ARP ", "fragment ")


def calibrate(
    folder: str | Path,
    captures: Sequence[str | Path],
    *,
    alerts_per_day: float = 1.0,
    rotated: bool = False,
    all_normal: bool = False,
) -> dict[str, Any]:
    """Add these captures to the baseline. Then store the lowest threshold, from 0.5 up, that keeps them to the budget,
    if it keeps the attacks too.

    Gives what was measured. Its `incidents` are those from before, each with whether it was `learnt` or `still_alerts`.

    Args:
        folder: What `export` wrote. An earlier threshold is replaced, and an earlier baseline grows.
        captures: The site's benign captures, or folders of rotated ones.
        alerts_per_day: The budget of false alerts.
        rotated: Read all the files, ordered by first timestamp, as one capture.
        all_normal: Everything in the captures is normal, so learn their incidents too.
    """
    require(0 < alerts_per_day < math.inf, f"--alerts-per-day is {alerts_per_day}; give a number above 0.")
    detector = Detector.open(folder)
    manifest = replace(detector.manifest, threshold=LEAST_THRESHOLD)
    recording = _Recording(Pipeline(replace(detector, manifest=manifest), learning=True), captures, rotated, all_normal)
    allowed = math.floor(alerts_per_day * recording.hours / 24)
    candidates = [each for each in recording.candidates() if _keeps_sight(manifest, each)]
    threshold = _lowest_that_suffices(recording, candidates, allowed)
    remaining = recording.incidents_at(threshold)
    require(
        len(remaining) <= allowed or not all_normal,
        "These captures have more conversations than a baseline holds, so the detector is left as it was. Instead, "
        "add them to the sites file as benign, and fit again.",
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
    recording.learn_silenced(remaining)
    Baseline(recording.entries).write(Path(folder))
    replace(manifest, threshold=threshold, calibration=result).write(Path(folder))  # without the site's addresses
    incidents = [
        incident | {"still_alerts": any(_overlap(incident, other) for other in remaining)}
        for incident in recording.incidents
    ]
    _explain(result, incidents, hours_needed)
    if recording.overflowed:
        log.warning(
            f"The baseline is full at {MAX_CONVERSATIONS:,} conversations. It keeps the industrial ones first, then "
            "the busiest with private servers; the clients of the rest count as new. Mirror less of the network."
        )
    size, before = len(recording.entries), len(detector.baseline.entries) if detector.baseline else 0
    baseline = {"baseline": str(Path(folder, BASELINE)), "conversations": size, "new_conversations": size - before}
    return result | baseline | {"incidents": incidents}


class _Recording:
    """The captures' baseline, and the flagged windows that it leaves, from which any threshold's incidents follow."""

    def __init__(self, pipeline: Pipeline, inputs: Sequence[str | Path], rotated: bool, all_normal: bool) -> None:
        self.hours, self.overflowed, self._slot_ns, self._all_normal = 0.0, False, pipeline.slot_ns, all_normal
        self.incidents: list[Alert] = []
        self._unlearnt: list[tuple[Alert, np.ndarray]] = []
        self.entries = merged(*([earlier.entries] if (earlier := pipeline.detector.baseline) else []))
        flagged = [(capture.name, self._record(pipeline, capture)) for capture in captures_of(inputs, rotated)]
        pipeline.require_sight("the detector is left as it was. Leave out or mend these; `inspect` shows more.")
        self._baseline = Baseline(self.entries)
        self._flagged = [(name, self._unexcused(windows)) for name, windows in flagged]

    def _record(self, pipeline: Pipeline, capture: Capture) -> Verdicts:
        watched, lesson, flagged, closed = Watched(self._slot_ns), Lesson(self._slot_ns), [], dict[int, Alert]()
        for findings in pipeline.run(capture):
            watched.add(findings.judged)
            lesson.add(findings.judged, findings.opened)
            flagged.append(findings.flagged.kept())
            closed |= {alert["incident"]: alert for alert in findings.alerts if alert["event"] == "close"}
        lesson.finish()
        learnt = [lesson.quiet]
        for incident, peaks in lesson.apart:
            is_normal = self._all_normal or _is_steady(incident, lesson.watched_ns)
            learnt += [peaks] if is_normal else []
            self.incidents.append(closed[incident.number] | {"learnt": is_normal and not peaks.overflowed})
            if not is_normal:
                self._unlearnt.append((self.incidents[-1], peaks.entries(lesson.watched_ns)))
        self.overflowed |= any(peaks.overflowed for peaks in learnt)
        self._learn([peaks.entries(lesson.watched_ns) for peaks in learnt])
        self.hours += watched.hours
        return Verdicts.joined(flagged)

    def learn_silenced(self, remaining: list[Alert]) -> None:
        """What the threshold takes for normal, the baseline must not take for an attack."""
        silenced = [each for each in self._unlearnt if not any(_overlap(each[0], other) for other in remaining)]
        self._learn([entries for _, entries in silenced])
        for alert, _ in silenced:
            alert["learnt"] = True

    def _learn(self, parts: list[np.ndarray]) -> None:
        entries = merged(self.entries, *parts)
        self.overflowed |= len(entries) > MAX_CONVERSATIONS
        self.entries = most_important(entries)

    def _unexcused(self, windows: Verdicts) -> Verdicts:
        if not len(windows):
            return windows
        conversations = Conversations(windows, self._slot_ns)
        return windows.compress(~self._baseline.is_normal(conversations, self._baseline.places(conversations)))

    def candidates(self) -> list[float]:
        """Thresholds just above the flagged windows' scores, the highest first."""
        scores = np.concatenate([flagged["score"] for _, flagged in self._flagged])
        steps = np.quantile(scores, np.linspace(0, 1, _CANDIDATES), method="lower") if len(scores) else []
        # A tenth less than a benign score's distance from 1 leaves a margin for rounding.
        above = {1 - 0.9 * (1 - float(score)) for score in steps}
        return sorted((above | {LEAST_THRESHOLD}) - {1.0}, reverse=True)

    def incidents_at(self, threshold: float) -> list[Alert]:
        """Their `close` alerts."""
        found = [alert for alert in self.incidents if not alert["learnt"] and alert["found_by"] != ["model"]]
        others = list(found)  # no threshold bears on these
        for name, flagged in self._flagged:
            incidents, above = Incidents(threshold, self._slot_ns), flagged.compress(flagged["score"] >= threshold)
            changes = [*incidents.add(above, NO_VERDICTS, 0), *incidents.end(0, "end of capture")]
            alerts = [alert | {"capture": name} for alert, _ in changes if alert["event"] == "close"]
            found += [alert for alert in alerts if not any(_at_once(alert, other) for other in others)]
        return found


def _is_steady(incident: Incident, watched_ns: int) -> bool:
    attack = incident.attack
    plausible = len(attack.sources) <= STEADY_SOURCES and not any(word in attack.name() for word in _NEVER_NORMAL)
    return plausible and attack.end_ns - attack.start_ns >= STEADY_SHARE * watched_ns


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
    return one["victim"] == other["victim"] and _at_once(one, other)


def _at_once(one: Alert, other: Alert) -> bool:
    return one["capture"] == other["capture"] and bool(one["start"] <= other["end"] and other["start"] <= one["end"])


def _explain(result: dict[str, Any], incidents: list[Alert], hours_needed: float) -> None:
    for incident in sorted(incidents, key=lambda each: not each["still_alerts"])[:_BURSTS_SHOWN]:
        fate = "Still alerts" if incident["still_alerts"] else "No longer alerts, and is learnt as normal"
        log.warning(
            f"{fate}: {incident['packets']:,} packets "
            f"from {', '.join(incident['top_sources'])} ({incident['sources']:,} source(s)) to {incident['victim']}, "
            f"{incident['start'][:19]} to {incident['end'][:19]} UTC, in {incident['capture']} "
            f"({incident['attack']}). In Wireshark: {incident['filter']}"
        )
    if len(incidents) > _BURSTS_SHOWN:
        log.warning(f"And {len(incidents) - _BURSTS_SHOWN:,} more, which --json lists.")
    if not result["within_budget"]:
        log.warning(
            "The budget is not met: no threshold is known to silence this traffic and keep the attacks. Look at it. "
            "If it is an attack or a scan, leave it so: the baseline has not learnt it. If it is normal, repeat with "
            "--all-normal, which learns it."
        )
    if not result["long_enough"]:
        hours, budget = result["hours"], result["alerts_per_day"]
        log.warning(
            f"{hours:,.2f} hours of traffic are too short to support a budget of {budget:g} false alert(s) a "
            f"day. With no alert, they show a rate below {hours_needed * budget / hours:,.1f} a day at "
            f"{_CONFIDENCE:.0%} confidence; this budget needs {hours_needed:,.1f} hours."
        )
