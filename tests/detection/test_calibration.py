"""`calibrate` gives up attacks only when it is told to."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import fedlightning
from fedlightning.cli import main
from fedlightning.detection import baseline, calibration, learning
from fedlightning.detection.detector import Detector
from fedlightning.errors import UserError
from tests.detection.traffic import PLC, polling, spoofed, write

pytestmark = pytest.mark.xdist_group("detector")


@pytest.fixture(scope="module")
def burst(tmp_path_factory):
    return write(tmp_path_factory.mktemp("burst") / "a.pcap", polling(600), spoofed(150, 5, 10))


@pytest.fixture
def scoring(detector, tmp_path, monkeypatch):
    """Makes a copy of the detector that gives flagged windows one score, with validation attacks of given scores."""

    def make(burst_score, attack_scores):
        folder, scores = shutil.copytree(detector, tmp_path / "copy"), Detector.scores
        replace(Detector.open(folder).manifest, attack_scores=attack_scores).write(folder)
        monkeypatch.setattr(Detector, "scores", lambda *given: np.where(scores(*given) >= 0.5, burst_score, 0))
        return folder

    return make


def test_a_burst_that_scores_below_the_attacks_is_silenced_and_named(scoring, burst, caplog):
    folder = scoring(0.7, [0.99] * 101)
    found = fedlightning.calibrate(folder, [burst])
    assert found["threshold"] == pytest.approx(0.73) and found["within_budget"] and found["validation_recall"] == 1
    assert found["hours"] == pytest.approx(1 / 6) and not found["long_enough"]
    assert "too short to support a budget of 1 " in caplog.text and "needs 71.9 hours" in caplog.text
    assert "No longer alerts, and is learnt as normal: 150 packets" in caplog.text and not list(
        fedlightning.detect(folder, [burst])
    )
    (folder / "baseline.json").unlink()
    generous = fedlightning.calibrate(folder, [burst], alerts_per_day=500)
    assert (generous["threshold"], generous["alerts"], generous["long_enough"]) == (0.5, 1, True)


@pytest.mark.parametrize(
    ("burst_score", "attack_scores"),
    [(0.95, np.linspace(0.9, 1, 101).tolist()), (0.7, []), (0.99999, [1.0] * 101)],
    ids=["costly", "unknown price", "saturated validation"],
)
def test_any_other_burst_is_named_and_left_to_the_user(scoring, burst, capsys, burst_score, attack_scores):
    folder = scoring(burst_score, attack_scores)
    assert main(["calibrate", str(folder), str(burst), "--json"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert (found["threshold"], found["within_budget"], found["incidents"][0]["still_alerts"]) == (0.5, False, True)
    assert f"to {PLC}, 2023-11-14T22:13:25 to " in printed.err and "--all-normal" in printed.err
    assert PLC not in (folder / "detector.json").read_text()

    assert "198.18." not in (folder / "baseline.json").read_text() and list(fedlightning.detect(folder, [burst]))

    assert fedlightning.calibrate(folder, [burst], all_normal=True)["threshold"] == 0.5
    assert not list(fedlightning.detect(folder, [burst]))


def test_detect_warns_of_a_threshold_that_lost_attacks(scoring, burst, caplog):
    folder = scoring(0.7, [0.9] * 90 + [1.0] * 10)
    replace(Detector.open(folder).manifest, threshold=0.9999999).write(folder)
    list(fedlightning.detect(folder, [burst]))
    assert "flags 10% of the validation attacks, not 100%" in caplog.text


def test_what_neither_threshold_nor_baseline_silences_changes_nothing(scoring, burst, monkeypatch):
    for module in (baseline, learning, calibration):
        monkeypatch.setattr(module, "MAX_CONVERSATIONS", 20)
    folder = scoring(1.0, [1.0])
    before = (folder / "detector.json").read_bytes()
    with pytest.raises(UserError, match="more conversations than a baseline holds"):
        fedlightning.calibrate(folder, [burst], all_normal=True)
    assert (folder / "detector.json").read_bytes() == before and not (folder / "baseline.json").exists()
