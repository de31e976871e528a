"""`export`, `calibrate`, `detect` and a drill, as an engineer uses them."""

import gzip
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedlightning
from fedlightning.cli import main
from fedlightning.dataset import Split
from fedlightning.detection.detector import Detector
from fedlightning.errors import UserError
from fedlightning.runs.trained import TrainedRun
from fedlightning.traffic.windows import extract as extracting
from fedlightning.traffic.windows.extract import Caps, Capture, WindowSettings, extract
from fedlightning.traffic.windows.flows import FlowTable
from tests.detection.conftest import QUICK
from tests.detection.traffic import PLC, as_bytes, one_flow, polling, spoofed, write
from tests.samples import write_table, write_window_folders
from tests.test_commands import CONFIGS, FLAD, SMALL, SMALL_RBTNET, TABLE, flags
from tests.traffic import wire

pytestmark = pytest.mark.xdist_group("detector")
DETECT = [sys.executable, "-m", "fedlightning", "detect"]
LEARNS = {"partition.clients": 2, "rounds": 3, "local.learning_rate": 0.01}  # enough for export to accept a table model
FLOODS = {
    "spoofed": lambda: spoofed(9000, 25, 40),
    "under a second": lambda: spoofed(600, 25, 0.3),
    "slow": lambda: spoofed(800, 20, 60),
    "one flow": lambda: one_flow(wire.udp(payload=bytes(200)), 30_000, 25, 30),
    "answered pings": lambda: one_flow(wire.icmp(), 8000, 25, 40, reply=wire.icmp(0)),
}


def detect(*arguments, **options):
    return list(fedlightning.detect(*arguments, **options))


@pytest.fixture(scope="module")
def flood(tmp_path_factory):
    return write(tmp_path_factory.mktemp("flood") / "flood.pcap", polling(130), FLOODS["spoofed"]())


@pytest.mark.parametrize("kind", FLOODS)
def test_one_flood_is_one_incident(kind, detector, tmp_path):
    alerts = detect(detector, [write(tmp_path / "a.pcap", polling(130), FLOODS[kind]())])
    assert [(alert["event"], alert["victim"]) for alert in alerts] == [("open", PLC), ("close", PLC)]
    assert alerts[1]["reason"] == "quiet"


def test_polling_raises_no_alert(detector, tmp_path):
    assert detect(detector, [write(tmp_path / "a.pcap", polling(300, stations=8))]) == []


@pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")
def test_the_alert_counts_the_flood_and_its_filter_finds_it(detector, flood):
    closed = detect(detector, [flood])[1]
    assert 9000 <= closed["packets"] < 9200 and closed["sources"] >= 9000 and closed["protocols"] == ["tcp"]
    shown = subprocess.run(["tshark", "-nr", flood, "-Y", closed["filter"]], capture_output=True, text=True, check=True)
    assert shown.stdout.count("[SYN]") == 9000


def test_the_scores_are_the_checkpoints_on_trainings_own_windows(detector, plant_run, flood, tmp_path):
    detect(detector, [flood], scores=tmp_path / "scores.csv")
    found, run = pd.read_csv(tmp_path / "scores.csv"), TrainedRun.open(plant_run)
    windows = extract(Capture((flood,), "benign"), WindowSettings(context=True), Caps(None, None, None), 0)
    with torch.no_grad():
        expected = run.model(torch.from_numpy(run.encoder(windows))).softmax(1)[:, 1]
    np.testing.assert_allclose(found["score"], expected, atol=1e-5)
    assert list(found.columns[:8]) == ["time", "src", "dst", "protocol", "src_port", "dst_port", "score", "attack"]
    assert found.iloc[0, 1:6].tolist() == ["10.0.1.1", PLC, 6, 40000, 502]
    assert (found["attack"] == (found["score"] >= 0.5)).all()


def test_a_pipe_in_odd_chunks_and_a_rotation_equal_the_file(detector, flood, tmp_path):
    def seen(alerts, scores):
        return [a | {"capture": ""} for a in alerts], pd.read_csv(scores).drop(columns="capture").to_csv()

    expected, data = seen(detect(detector, [flood], scores=tmp_path / "a.csv"), tmp_path / "a.csv"), flood.read_bytes()
    command = [sys.executable, "-X", "importtime", *DETECT[1:], detector, "-", "--scores", tmp_path / "b.csv"]
    with (tmp_path / "imports").open("w") as imports:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=imports, bufsize=0)
        for start in range(0, len(data), 977):
            process.stdin.write(data[start : start + 977])
        printed = process.communicate()[0]
    assert seen(map(json.loads, printed.splitlines()), tmp_path / "b.csv") == expected
    assert " onnxruntime\n" in (imported := (tmp_path / "imports").read_text()) and " torch\n" not in imported

    records, folder = sorted([*polling(130), *FLOODS["spoofed"]()]), tmp_path / "ring"
    folder.mkdir()
    (folder / "b.pcap.gz").write_bytes(gzip.compress(wire.pcap(records[:4321])))
    (folder / "a.pcap").write_bytes(wire.pcap(records[4321:]))
    (folder / "notes.txt").write_text("not a capture")
    assert seen(detect(detector, [folder], scores=tmp_path / "c.csv"), tmp_path / "c.csv") == expected


def test_a_silent_pipe_gets_its_verdict_and_sigterm_closes_the_incident(detector):
    with subprocess.Popen(
        [*DETECT, detector, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdin.write(as_bytes(spoofed(500, 9, 0.9)))
        assert json.loads(process.stdout.readline())["event"] == "open"
        process.stdin.write(as_bytes(spoofed(400, 12, 1))[24:])
        time.sleep(0.3)
        process.send_signal(signal.SIGTERM)
        closed = json.loads(process.stdout.readline())
        assert (closed["reason"], closed["packets"], process.wait(20)) == ("stopped", 900, 0)


def test_a_full_slot_is_an_alert(detector, flood, monkeypatch):
    monkeypatch.setattr(extracting, "FlowTable", lambda *sizes, context: FlowTable(*sizes, 2000, context))
    alerts = detect(detector, [flood])
    assert sum(alert["packets"] for alert in alerts if alert["event"] == "overflow") == 3 * (2250 + 3 - 2000)


def test_a_drill_counts_incidents_delays_and_false_alerts(detector, plant_run, tmp_path):
    write(
        tmp_path / "a.pcap", polling(360), spoofed(2000, 23, 20), spoofed(900, 200, 5, "10.0.0.9"), spoofed(1, 300, 1)
    )
    (tmp_path / "drill.yaml").write_text(
        f"clients: {{a: [{{files: a.pcap, label: benign, rules: [{{label: syn, to: {PLC}, port: 80}}]}}]}}"
    )
    for tested in (detector, plant_run):
        found = fedlightning.test(tested, {"data.path": tmp_path / "drill.yaml"})["drill"]
        assert [found[key] for key in ("incidents", "caught", "seconds_to_alert", "false_alerts")] == [2, 1, 7, 1]
        assert found["false_alerts_per_hour"] == pytest.approx(10)


def test_simulated_windows_are_never_tested_and_leave_the_split_alone(plant_run):
    mixed, plain = (
        fedlightning.prepare(plant_run / "config.yaml", change) for change in ({}, {"data.simulated_episodes": 0})
    )
    data, real = mixed.dataset, len(plain.dataset)
    assert np.array_equal(data.split[:real], plain.dataset.split)
    assert set(data.split[real:]) == {Split.TRAIN, Split.VALIDATION}
    assert not np.isin(data.group[real:], data.group[data.split >= Split.TEST]).any()


def test_an_unseen_client_lends_no_background(plant_run, tmp_path):
    write(tmp_path / "b.pcap", polling(30))
    entries = f"a: [{{files: {plant_run.parent}/normal.pcap, label: benign}}], b: [{{files: b.pcap, label: benign}}]"
    (tmp_path / "sites.yaml").write_text(f"clients: {{{entries}}}")
    settings = {"data.path": tmp_path / "sites.yaml", "data.simulated_episodes": 20, "control.unseen_client": "b"}
    counts = fedlightning.prepare(CONFIGS / "plant.yaml", settings).split_counts()
    assert counts.loc["b"].tolist() == [0, 0, 0, 9]


@pytest.mark.parametrize("model", ["FedDynST", "LucidCNN", "FedDDoS", "MLP", "RBTNet", "LSTM", "RNN", "CNNGRU"])
def test_every_model_exports_with_its_checkpoints_scores(model, tmp_path):
    config, settings = FLAD, {"data.path": write_window_folders(tmp_path / "windows"), "model": model}
    settings["draws"] = "by_position"  # in this run, no edge of FedDynST's graph lies within rounding of its threshold
    if model in ("RBTNet", "LSTM", "RNN", "CNNGRU"):
        table = SMALL_RBTNET if model == "RBTNet" else {"data.label": "verdict", "model": model}
        config, settings = TABLE, {"data.path": write_table(tmp_path / "rows.csv"), **table, **LEARNS}
    fedlightning.fit(config, SMALL | {"rounds": 1} | settings, out=tmp_path / "run", quiet=True)
    exported, run = (
        Detector.open(fedlightning.export(tmp_path / "run", tmp_path / "out")),
        TrainedRun.open(tmp_path / "run"),
    )
    x = run.encoder(run.settings.data.load(0))
    with torch.no_grad():
        expected = run.model(torch.from_numpy(x)).softmax(1).numpy()
    gaps = exported.scores(exported.logits(x)) - (1 - expected[:, run.model.classes.index(exported.manifest.benign)])
    assert np.mean(np.abs(gaps) < 1e-5) >= 0.999
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["README.md", "detector.json", "model.onnx"]
    assert str(CONFIGS.parent).encode() not in (tmp_path / "out" / "model.onnx").read_bytes()


def test_a_table_needs_no_label_and_may_be_saved_another_way(tmp_path):
    settings = SMALL | {"data.path": write_table(tmp_path / "rows.csv"), "data.label": "verdict", "model": "MLP"}
    fedlightning.fit(TABLE, settings | {"rounds": 12, "partition.clients": 2}, out=tmp_path / "run", quiet=True)
    exported, rows = fedlightning.export(tmp_path / "run", tmp_path / "out"), pd.read_csv(tmp_path / "rows.csv")
    other = rows[["kind", "noise", "level"]].rename(columns=str.upper).to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "new.csv").write_text(f"Monday's export\n\n{other}")
    alerts = detect(exported, [tmp_path / "new.csv"], scores=tmp_path / "scores.csv")
    found = pd.read_csv(tmp_path / "scores.csv")
    detect(exported, [tmp_path / "rows.csv"], scores=tmp_path / "clean.csv")
    assert found["score"].tolist() == pd.read_csv(tmp_path / "clean.csv")["score"].tolist()
    assert (found["class"] == rows["verdict"]).mean() > 0.95
    assert found["attack"].tolist() == (found["class"] != "Normal").tolist()
    assert {a["class"]: a["rows"] for a in alerts} == found["class"].value_counts().drop("Normal").to_dict()
    rows[["level", "noise"]].to_csv(tmp_path / "few.csv", index=False)
    with pytest.raises(UserError, match="kind"):
        detect(exported, [tmp_path / "few.csv"])


def test_mistakes_are_named_and_lose_nothing(detector, plant_run, flood, tmp_path, capsys):
    damaged = shutil.copytree(detector, tmp_path / "damaged")
    (damaged / "model.onnx").write_bytes(b"half")
    for arguments, words in {
        ("detect", plant_run, flood): "is not a detector",
        ("detect", damaged, flood): "is damaged",
        ("detect", detector, tmp_path / "absent.pcap"): "does not exist",
        ("detect", detector, plant_run / "config.yaml"): "not a pcap",
        ("detect", detector, flood, "--scores", flood): "is not overwritten",
        ("calibrate", detector, flood, "--alerts-per-day", 0): "above 0",
        ("export", plant_run, "--out", detector): "already exists",
        ("test", detector): "labelled drill",
    }.items():
        assert main(list(map(str, arguments))) == 2
        assert words in capsys.readouterr().err


def test_a_line_of_units_is_no_row_and_an_emptied_column_is_refused(tmp_path):
    settings = SMALL | LEARNS | {"model": "MLP", "data.path": write_table(tmp_path / "a.csv"), "data.label": "verdict"}
    exported = fedlightning.export(
        fedlightning.fit(TABLE, settings, out=tmp_path / "run", quiet=True).path, tmp_path / "d"
    )
    head, *rows = (tmp_path / "a.csv").read_text().splitlines()
    clean = detect(exported, [tmp_path / "a.csv"])
    (tmp_path / "a.csv").write_text("\n".join([head, "dB,,,", *rows]))
    assert detect(exported, [tmp_path / "a.csv"]) == clean != []
    (tmp_path / "a.csv").write_text("\n".join([head, *(row[row.index(",") :] for row in rows)]))
    with pytest.raises(UserError, match="'level' is empty"):
        detect(exported, [tmp_path / "a.csv"])


def test_the_engineers_page_works_as_written(tmp_path, monkeypatch, capsys):
    page = (CONFIGS.parent / "docs" / "engineer.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("normal").mkdir()
    write(Path("normal/monday.pcap"), polling(120, stations=12))
    write(Path("tuesday.pcap"), polling(120))
    write(Path("today.pcap"), polling(120), spoofed(5000, 30, 20))
    Path("sites.yaml").write_text(re.search("```yaml\n(.*?)```", page, re.S)[1])
    commands = [shlex.split(line, comments=True)[1:] for line in page.splitlines() if line.startswith("fedlightning ")]
    assert [command[0] for command in commands] == ["inspect", "fit", "export", "calibrate", "detect"]
    for command in commands:
        assert main(command + flags(QUICK) * (command[0] == "fit")) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["victim"] == PLC


@pytest.mark.slow
def test_an_unseen_testbed_has_one_incident_in_its_ping_flood(real_data, tmp_path):
    captures = real_data / "captures"
    settings = {"data.path": captures / "sites.yaml", "control.unseen_client": "plc-testbed", "devices": 1}
    fedlightning.fit(CONFIGS / "plant.yaml", settings, out=tmp_path / "run", quiet=True)
    exported, (ping,) = fedlightning.export(tmp_path / "run", tmp_path / "out"), captures.glob("coimbra/*pingFlood*")
    opened, closed = detect(exported, [ping])
    fedlightning.inspect([ping], packets_csv=tmp_path / "packets.csv")
    times = pd.read_csv(tmp_path / "packets.csv", index_col="frame")["time"]
    assert opened["victim"] == "172.27.224.250"
    assert 0 < pd.Timestamp(opened["time"]).timestamp() - times[2933] < 20
    assert 0 < pd.Timestamp(closed["time"]).timestamp() - times[15636] < 60
    assert detect(exported, list(map(os.fspath, captures.glob("coimbra/*clean*")))) == []
