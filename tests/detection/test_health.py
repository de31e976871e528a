"""A detector that cannot see says so, at once and in its status."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedlightning
from fedlightning.cli import main
from fedlightning.detection import health
from fedlightning.errors import UserError
from fedlightning.traffic.capture.packets import PACKET, Skip
from fedlightning.traffic.capture.reader import CaptureReader
from tests.detection.traffic import as_bytes, polling, spoofed, write
from tests.traffic import wire

pytestmark = pytest.mark.xdist_group("detector")


def cut_short(records):
    return [(time, frame[:20]) for time, frame in records]


def damaged():
    return as_bytes(polling(20)) + b"\xff" * 400


def kinds(alerts):
    return [alert.get("status", alert["event"]) for alert in alerts]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (damaged, "damaged"),
        (lambda: b"no capture, whatever its name says", "damaged"),
        (lambda: as_bytes(cut_short(polling(20))), "unreadable"),
        (lambda: as_bytes(cut_short(polling(1))), "unreadable"),
        (lambda: wire.pcap(polling(20), link_type=147), "unreadable"),
        (lambda: wire.pcap([]), "unreadable"),
    ],
)
def test_blind_input_fails_after_the_rest_is_judged(detector, tmp_path, capsys, content, status):
    (tmp_path / "a.pcap").write_bytes(content())
    flood = write(tmp_path / "b.pcap", spoofed(600, 25, 1))
    assert main(["detect", str(detector), str(tmp_path / "a.pcap"), str(flood)]) == 2
    printed = capsys.readouterr()
    assert kinds(map(json.loads, printed.out.splitlines())) == [status, "open", "close"]
    assert "a.pcap" in printed.err.partition("error:")[2]


def test_a_damaged_file_of_a_rotation_hides_no_other(detector, tmp_path):
    (tmp_path / "a.pcap").write_bytes(b"\xff" * 400)
    write(tmp_path / "b.pcap", spoofed(600, 25, 1))
    alerts = []
    with pytest.raises(UserError, match=r"a\.pcap"):
        alerts.extend(fedlightning.detect(detector, [tmp_path]))
    assert kinds(alerts) == ["damaged", "open", "close"]


def test_a_file_that_is_cut_off_or_full_of_arp_is_healthy(detector, tmp_path, caplog):
    arp = [(time, wire.ethernet((0x0806, bytes(28)))) for time, _ in spoofed(2000, 0, 20)]
    (tmp_path / "a.pcap").write_bytes(as_bytes(polling(20), arp)[:-7])
    assert list(fedlightning.detect(detector, [tmp_path / "a.pcap"])) == [] and "cut off" in caplog.text


def test_an_unreadable_stretch_is_reported_where_it_starts_and_ends(detector, tmp_path):
    path = write(tmp_path / "a.pcap", polling(100), cut_short(polling(60, start=100)), polling(100, start=160))
    alerts = list(fedlightning.detect(detector, [path]))
    assert kinds(alerts) == ["unreadable", "readable"]
    assert [alert["time"][11:19] for alert in alerts] == ["22:15:07", "22:16:08"]  # 45 and 50 packets later


@given(st.lists(st.tuples(st.sampled_from(Skip), st.integers(1, 80)), min_size=1, max_size=12), st.integers(1, 90))
def test_events_do_not_depend_on_the_batches(runs, size):
    packets = np.zeros(sum(count for _, count in runs), PACKET)
    packets["skip"] = np.repeat(*zip(*runs, strict=True))

    def statuses(batches):
        monitor = health.Health(CaptureReader(), "a", live=False)
        return [event["status"] for batch in batches for event in monitor.observe(batch)]

    assert statuses(np.split(packets, range(size, len(packets), size))) == statuses([packets])


@pytest.fixture
def pipe(detector, tmp_path, monkeypatch):
    """An open pipe, and its alerts. They end after a while, so that a missing event cannot hang the test."""
    monkeypatch.setattr(health, "SILENT_SECONDS", 0.6)
    monkeypatch.setattr(health, "_PATIENCE_SECONDS", 0.1)
    os.mkfifo(tmp_path / "pipe")
    stop = threading.Event()
    timer = threading.Timer(60, stop.set)
    timer.start()
    with (tmp_path / "pipe").open("r+b", buffering=0) as writer:
        yield writer, fedlightning.detect(detector, [tmp_path / "pipe"], stop=stop)
    timer.cancel()


def next_status(alerts, skipping=()):
    return next(alert["status"] for alert in alerts if alert["status"] not in skipping)


def test_a_pipe_reports_silence_and_damage_while_it_is_open(pipe):
    writer, alerts = pipe
    assert next_status(alerts) == "silent"
    writer.write(as_bytes(polling(2)))
    assert [next_status(alerts), next_status(alerts)] == ["resumed", "silent"]
    writer.write(b"\xff" * 400)
    assert next_status(alerts) == "damaged"


def test_a_slow_pipe_with_nothing_readable_is_reported_while_it_is_open(pipe):
    writer, alerts = pipe
    writer.write(as_bytes(cut_short(polling(1))))
    assert next_status(alerts, skipping=("silent", "resumed")) == "unreadable"


def test_calibration_refuses_blind_input_and_a_drill_fails_on_it(detector, tmp_path, capsys):
    copy = shutil.copytree(detector, tmp_path / "copy")
    (tmp_path / "a.pcap").write_bytes(damaged())
    with pytest.raises(UserError, match="left as it was"):
        fedlightning.calibrate(copy, [write(tmp_path / "b.pcap", polling(20)), tmp_path / "a.pcap"])
    assert (copy / "detector.json").read_bytes() == (detector / "detector.json").read_bytes()
    (tmp_path / "drill.yaml").write_text("clients: {a: [{files: a.pcap, label: benign}]}")
    assert main(["test", str(detector), "--data.path", str(tmp_path / "drill.yaml")]) == 2
    assert "Not judged in full: " in capsys.readouterr().out
