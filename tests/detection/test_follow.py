"""`detect --follow`: a growing folder, restarts and reloads."""

import gzip
import json
import random
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest

import fedlightning
from fedlightning.detection import following, health
from fedlightning.errors import UserError
from tests.detection.test_baseline import STRANGER, WRITE
from tests.detection.test_detect import DETECT
from tests.detection.test_kinds import GOOSE, SCANNER, probes
from tests.detection.traffic import PLC, START, frames, polling, session, spoofed, write
from tests.traffic import wire
from tests.traffic.wire import SECOND

pytestmark = pytest.mark.xdist_group("detector")
STORY = sorted(
    [
        *polling(900, rate=2),
        *spoofed(4000, 25, 70),
        *session(STRANGER, PLC, 502, 110, 400, request=WRITE),
        *probes(500, 10, lambda n: (PLC, 1 + n), 150),
        *spoofed(350, 250, 350, "10.0.0.6"),
        *frames(GOOSE, 400, 305, 12),
    ]
)


def files_of(records, seconds=45):
    numbers = sorted({(time - START) // (seconds * SECOND) for time, _ in records})
    return [wire.pcap([each for each in records if (each[0] - START) // (seconds * SECOND) == n]) for n in numbers]


def essence(alerts):
    kept = [alert for alert in alerts if alert["event"] != "health"]
    return [{key: value for key, value in alert.items() if key != "capture"} for alert in kept]


@pytest.fixture(scope="module")
def site(detector, tmp_path_factory):
    """A calibrated detector, and its alerts on the story as one file."""
    folder = shutil.copytree(detector, tmp_path_factory.mktemp("site") / "detector")
    fedlightning.calibrate(folder, [write(folder.parent / "normal.pcap", polling(200, rate=2))])
    expected = essence(fedlightning.detect(folder, [write(folder.parent / "story.pcap", STORY)]))
    assert [each["event"] for each in expected].count("close") == 4 and len(expected) == 10
    return folder, expected


@pytest.fixture
def ring(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(following, "SETTLED_SECONDS", 0.03)
    monkeypatch.setattr(health, "HEARTBEAT_SECONDS", 0.0)
    (tmp_path / "ring").mkdir()
    return tmp_path / "ring"


@contextmanager
def sensor(detector, ring, **options):
    """Its alerts. They end after a while, so that a missing one cannot hang the test. Leaving is a kill."""
    stop = threading.Event()
    timer = threading.Timer(60, stop.set)
    timer.start()
    alerts = fedlightning.detect(detector, [ring], follow=True, state=ring.parent / "state", stop=stop, **options)
    try:
        yield alerts
    finally:
        timer.cancel()
        alerts.close()


def until(alerts, done):
    found = []
    for alert in alerts:
        found.append(alert)
        if done(alert):
            return found
    raise AssertionError(f"Not among {essence(found)}")


def until_read(alerts, packets):
    return until(alerts, lambda alert: alert["event"] == "health" and alert.get("packets", -1) >= packets)


def test_a_ring_that_grows_and_is_rewritten_gives_the_files_alerts(site, ring):
    found, written = [], 0
    with sensor(site[0], ring) as alerts:
        for number, data in enumerate(files_of(STORY, 100)):
            with (ring / f"ring.pcap{number % 3}").open("wb", buffering=0) as file:
                file.write(data[:1001])
                found += until(alerts, lambda alert: alert["event"] == "health")
                file.write(data[1001:])
            written += len(wire.read(data)[0])
            found += until_read(alerts, written)
    assert essence(found) == site[1]
    assert {alert["status"] for alert in found if alert["event"] == "health"} == {"started", "ok"}


def test_a_kill_after_each_alert_neither_loses_nor_repeats_one(site, ring):
    for number, data in enumerate(files_of(STORY)):
        (ring / f"{number}.pcap").write_bytes(data)
    found = []
    while len(essence(found)) < len(site[1]):
        with sensor(site[0], ring) as alerts:
            found += until(alerts, lambda alert: alert["event"] != "health")
            next(alerts)  # is killed before it has passed this one on
        for path in sorted(ring.glob("*.pcap"))[:3]:  # meanwhile, files get packed
            path.with_suffix(".pcap.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
            path.unlink()
    assert essence(found) == site[1]


def test_a_stop_keeps_an_incident_open_even_if_the_files_are_gone(detector, ring):
    first, second, *rest = files_of(sorted([*polling(200), *spoofed(6000, 20, 100)]))
    (ring / "a.pcap").write_bytes(first)
    with sensor(detector, ring) as alerts:
        opened = until(alerts, lambda alert: alert["event"] == "open")[-1]
        next(alerts)
    (ring / "a.pcap").unlink()
    (ring / "b.pcap").write_bytes(second + b"".join(rest))
    with sensor(detector, ring) as alerts:
        found = until(alerts, lambda alert: alert["event"] == "close")
    assert [alert["id"] for alert in essence(found)] == [opened["id"]] and "gap" in [
        each.get("status") for each in found
    ]


def test_a_reload_takes_the_new_allow_list_and_survives_a_broken_one(detector, ring):
    copy, reload = shutil.copytree(detector, ring.parent / "copy"), threading.Event()
    with sensor(copy, ring, reload=reload) as alerts:
        next(alerts)
        for text, status in ((f"- {{source: {SCANNER}, reason: ours}}", "reloaded"), ("- {", "reload_failed")):
            (copy / "allow.yaml").write_text(text)
            reload.set()
            until(alerts, lambda alert, status=status: alert["status"] == status)
        write(ring / "a.pcap", polling(99), probes(500, 100, lambda n: (PLC, 1 + n)), spoofed(900, 70, 3))
        assert until(alerts, lambda alert: alert["event"] == "open")[-1]["kind"] == "flood"


def test_damage_is_told_and_a_second_sensor_refused(detector, ring):
    (ring / "a.pcap").write_bytes(b"no capture, whatever its name says")
    (ring / "notes.txt").write_text("harmless")
    with sensor(detector, ring) as alerts:
        assert "a.pcap" in until(alerts, lambda alert: alert["status"] == "damaged")[-1]["message"]
        with pytest.raises(UserError, match="Another sensor"), sensor(detector, ring) as second:
            next(second)
    with pytest.raises(UserError, match="one folder"):
        next(fedlightning.detect(detector, [ring / "a.pcap"], follow=True))


@pytest.mark.slow
def test_real_kills_at_random_moments(site, ring):
    output, draw = ring.parent / "alerts.jsonl", random.Random(0)
    command = [*DETECT, site[0], ring, "--follow", "--state", ring.parent / "state"]

    def found():
        return list(map(json.loads, output.read_text().splitlines()))

    def wait_for(done):
        deadline = time.monotonic() + 60
        while not done() and time.monotonic() < deadline:
            time.sleep(0.002)

    with output.open("ab") as file:
        for number, data in enumerate(files_of(STORY)):
            (ring / f"{number}.pcap").write_bytes(data)
            with subprocess.Popen(command, stdout=file) as process:
                wait_for(lambda number=number: output.read_text().count('"started"') > number)
                time.sleep(draw.random() * 0.05)
                process.kill()
        with subprocess.Popen(command, stdout=file) as process:
            wait_for(
                lambda: output.read_text().count('"started"') > number + 1 and len(essence(found())) >= len(site[1])
            )
            process.send_signal(signal.SIGHUP)
            wait_for(lambda: "reloaded" in output.read_text())
            process.terminate()
    assert essence(found()) == site[1] and process.returncode == 0
    assert [alert["status"] for alert in found()[-2:]] == ["reloaded", "stopped"]


def test_a_pcapng_ring_with_long_headers_and_a_clock_step_gives_the_files_alerts(site, ring):
    """A rewritten file starts as it did before, and is longer."""
    records = [(time - 3600 * SECOND * (time > START + 60 * SECOND), frame) for time, frame in STORY[:5500]]
    expected = essence(fedlightning.detect(site[0], [write_as_given(ring.parent / "whole.pcapng", records)]))
    found, start = [], 0
    with sensor(site[0], ring) as alerts:
        for end in (500, 2000, 5500):
            write_as_given(ring / "ring.pcapng", records[start:end])
            found, start = found + until_read(alerts, end), end
    assert essence(found) == [alert for alert in expected if alert.get("reason") != "end of capture"] != []
    assert {alert["status"] for alert in found if alert["event"] == "health"} == {"started", "ok"}


def write_as_given(path, records):
    path.write_bytes(wire.pcapng(records))
    return path
