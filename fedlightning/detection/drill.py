"""A detector on labelled captures: which attacks it reports, how soon, and how many false alerts it gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.config.files import Overrides, as_flags
from fedlightning.detection.detector import Detector
from fedlightning.detection.evidence import QUIET_NS
from fedlightning.detection.incidents import Incident
from fedlightning.detection.inputs import batches_of
from fedlightning.detection.pipeline import Pipeline, Read
from fedlightning.detection.scoring import Watched
from fedlightning.detection.verdicts import Verdicts
from fedlightning.errors import require
from fedlightning.runs.formats import RUN_FORMAT
from fedlightning.traffic.capture.packets import SECOND_NS, iso_time
from fedlightning.traffic.windows.extract import Capture
from fedlightning.traffic.windows.flows import BENIGN_CODE
from fedlightning.traffic.windows.sites_file import read_sites_file


@dataclass
class _Attack:
    """Windows of one label, with no pause as long as that which closes an incident."""

    code: int
    start_ns: int
    end_ns: int
    shift_ns: int


def drill_detector(folder: str | Path, overrides: Overrides) -> dict[str, Any]:
    """`test` of a detector's folder."""
    detector, flags = Detector.open(folder), as_flags(overrides)
    alone = len(flags) == 1 and flags[0].startswith("--data.path=")
    require(alone, "A detector is tested on a labelled drill. Give --data.path a sites file, and no other setting.")
    entries = read_sites_file(Path(flags[0].partition("=")[2]).expanduser())
    found = drill(detector, [capture for entry in entries for capture in entry.captures])
    return {"format": RUN_FORMAT, "simulated": detector.manifest.simulated, "drill": found}


def sensor_test(
    run: str | Path, overrides: Overrides = (), *, benign: str | Sequence[str] = (), allow_import: Sequence[str] = ()
) -> dict[str, Any]:
    """`fedlightning.test` in a sensor's install, where `run` can only be a detector's folder."""
    require(not benign, "A detector has its benign class from export. Leave out --benign.")
    return drill_detector(run, overrides)


def drill(detector: Detector, captures: Sequence[Capture], read: Read = batches_of) -> dict[str, Any]:
    """Every window of every capture is scored. An alert is false if none of its windows is an attack.

    `failures` names the captures that were damaged or had nothing readable, for which the counts mean little.
    """
    pipeline = Pipeline(detector, read=read, exact=True)
    each = [_drill_capture(pipeline, capture) for capture in captures]
    attacks = [attack for capture in each for attack in capture["attacks"]]
    delays = [attack["seconds_to_alert"] for attack in attacks if attack["seconds_to_alert"] is not None]
    hours, false_alerts = (sum(capture[key] for capture in each) for key in ("hours", "false_alerts"))
    return {
        "threshold": detector.manifest.threshold,
        "incidents": len(attacks),
        "caught": len(delays),
        "seconds_to_alert": float(np.median(delays)) if delays else None,
        "hours": hours,
        "false_alerts": false_alerts,
        "false_alerts_per_hour": false_alerts / hours if hours else None,
        "failures": pipeline.failures,
        "captures": each,
    }


def _drill_capture(pipeline: Pipeline, capture: Capture) -> dict[str, Any]:
    watched, counts = Watched(pipeline.slot_ns), np.zeros((len(capture.labels), 2), int)
    incidents: list[Incident] = []
    attacks: list[_Attack] = []
    for findings in pipeline.run(capture):
        verdicts = findings.windows
        watched.add(verdicts)
        np.add.at(counts, (verdicts["label"], (verdicts["score"] >= pipeline.threshold).astype(int)), 1)
        incidents += findings.opened
        for code in np.unique(verdicts["label"][verdicts["label"] != BENIGN_CODE]).tolist():
            _extend(attacks, code, verdicts.compress(verdicts["label"] == code))

    def delay(attack: _Attack) -> float | None:
        times = [
            max(incident.opened_ns - attack.start_ns, 0) / SECOND_NS
            for incident in incidents
            if incident.labels[attack.code]
            and incident.attack.start_ns <= attack.end_ns
            and attack.start_ns <= incident.attack.end_ns
        ]
        return min(times, default=None)

    return {
        "name": capture.name,
        "hours": watched.hours,
        "false_alerts": sum(set(incident.labels) == {BENIGN_CODE} for incident in incidents),
        "attacks": [
            {
                "label": capture.labels[attack.code],
                "start": iso_time(attack.start_ns - attack.shift_ns),
                "seconds_to_alert": delay(attack),
            }
            for attack in attacks
        ],
        "windows": {
            label: {"all": passed + flagged, "flagged": flagged}
            for label, (passed, flagged) in zip(capture.labels, counts.tolist(), strict=True)
            if passed + flagged
        },
    }


def _extend(attacks: list[_Attack], code: int, verdicts: Verdicts) -> None:
    order = np.argsort(verdicts["first_ns"])
    starts, ends = verdicts["first_ns"][order], np.maximum.accumulate(verdicts["last_ns"][order])
    cuts = np.flatnonzero(starts[1:] - ends[:-1] >= QUIET_NS)
    for start, end in zip(starts[np.append(0, cuts + 1)].tolist(), ends[np.append(cuts, -1)].tolist(), strict=True):
        last = next((attack for attack in reversed(attacks) if attack.code == code), None)
        if last and start - last.end_ns < QUIET_NS:
            last.end_ns = max(last.end_ns, end)
        else:
            shift_ns = int(verdicts["shift_ns"][verdicts["first_ns"] == start][0])
            attacks.append(_Attack(code, start, end, shift_ns))
