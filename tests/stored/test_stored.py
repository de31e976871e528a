"""What earlier releases stored, from simulated data, opens whole. `make.py` wrote each folder here."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fedlightning
from fedlightning.errors import UserError
from tests.stored.make import CPU, DETECTORS, RUNS, resumed

ALLOWED = {"allow_import": ["examples"]}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    """A copy, as the working folder, whose configs name the data where they now lie."""
    folder = shutil.copytree(request.param, tmp_path / "stored")
    for config in folder.rglob("*.yaml"):
        config.write_text(config.read_text().replace(f"/example/{request.param.name}", str(folder)))
    monkeypatch.chdir(folder)
    return json.loads((folder / "expected.json").read_text())


def assert_holds(found, expected):
    """Keys may have been added, and another processor may round otherwise."""
    if isinstance(expected, dict):
        for key in expected:
            assert_holds(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    else:
        assert found == (pytest.approx(expected, rel=1e-3, abs=1e-5) if isinstance(expected, float) else expected)


def change_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize("run", RUNS)
def test_a_run_gives_its_scores_and_its_report(stored, run):
    metrics = json.loads(Path(run, "metrics.json").read_text())
    keys = metrics.keys() & {"test", "clients", "clients_global", "test_without_copies", "labels", "best_round"}
    assert_holds(fedlightning.test(run, **ALLOWED), {key: metrics[key] for key in keys})
    assert f"{metrics['test']['accuracy']:.4f}" in fedlightning.report(run).read_text()


@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_as_its_own_release_would_have(stored, run):
    metrics = resumed(Path(run), Path("data", RUNS[run][1]))
    assert_holds(metrics, stored["resumed"][run])
    assert_holds(fedlightning.test(run, **ALLOWED)["test"], metrics["test"])


def test_a_personalised_run_exports_a_clients_own_model(stored):
    detector = fedlightning.export("batch_norm", "own", client="client_1")
    assert {alert["class"] for alert in fedlightning.detect(detector, ["data/rows.csv"])} == {"DoS", "Probe"}


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_alerts_also_with_keys_that_a_later_release_added(stored, name):
    def add_keys(manifest):
        table = manifest["table"] or {}
        parts = [manifest, manifest["encoder"], manifest["window"], table, table.get("schema"), *manifest["features"]]
        for part in filter(None, parts + manifest["encoder"].get("rules", [])):
            part["added_later"] = 1

    keys = {"event", "victim", "start", "end", "windows", "score", "class", "rows"}
    expected = [{key: alert[key] for key in keys & alert.keys()} for alert in stored["alerts"][name]]
    assert_holds(list(fedlightning.detect(f"{name}_detector", [f"data/{DETECTORS[name]}"])), expected)
    change_json(f"{name}_detector/detector.json", add_keys)
    assert_holds(list(fedlightning.detect(f"{name}_detector", [f"data/{DETECTORS[name]}"])), expected)


def test_a_study_reports_and_goes_on_with_another_seed(stored):
    finished = {path: path.read_bytes() for path in Path("study").glob("runs/*/*/metrics.json")}
    assert "A stored study" in fedlightning.report("study").read_text()
    results = fedlightning.sweep("data/study.yaml", {"strategy": "FedAvg"}, out="study", seeds=2, **ALLOWED)
    assert not results.missing and len(list(Path("study").glob("runs/*/*/metrics.json"))) == 2 * len(finished) == 6
    assert all(path.read_bytes() == content for path, content in finished.items())


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("plant/metrics.json", lambda: fedlightning.report("plant")),
        ("plant/metrics.json", lambda: fedlightning.export("plant", "new")),
        ("study/study.json", lambda: fedlightning.report("study")),
        ("plant_detector/detector.json", lambda: list(fedlightning.detect("plant_detector", ["data/flood.pcap.xz"]))),
    ],
)
def test_a_newer_format_is_refused(stored, file, use):
    change_json(file, lambda content: content.update(format=99))
    with pytest.raises(UserError, match=r"has format 99\. Upgrade"):
        use()


@pytest.mark.parametrize(
    ("name", "use"), [("best", fedlightning.test), ("last", lambda run: resumed(Path(run), "data/sites.yaml"))]
)
def test_a_newer_checkpoint_is_refused_and_the_run_stays_whole(stored, name, use):
    path = Path("scaffold", "checkpoints", f"{name}.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["fedlightning"]["format"] = 99
    torch.save(checkpoint, path)
    with pytest.raises(UserError, match=r"has format 99\. Upgrade"):
        use("scaffold")
    assert Path("scaffold", "metrics.json").exists()


def test_a_plant_run_keeps_its_simulator_and_network_under_the_shipped_config(stored):
    _, file, settings = RUNS["plant"]
    settings = settings | CPU | {"data.path": Path("data", file), "name": "simulated_plant", "rounds": 14}
    assert_holds(fedlightning.fit("plant", settings, out="plant", resume=True, quiet=True), stored["resumed"]["plant"])
    with pytest.raises(UserError, match=r"data\.simulator was 1, and is now 2"):
        fedlightning.fit("plant", settings | {"data.simulator": 2, "rounds": 15}, out="plant", resume=True)
