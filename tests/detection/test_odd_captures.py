"""Clocks, encapsulations and restarts that must not hide a flood."""

from datetime import datetime

import pytest

from fedlightning.detection.alerts import detect
from tests.detection.traffic import PLC, START, one_flow, packet, polling, spoofed
from tests.traffic import wire
from tests.traffic.wire import SECOND

HOUR = 3600 * SECOND


@pytest.fixture
def incidents(detector, tmp_path):
    def closed(data):
        (tmp_path / "odd.pcap").write_bytes(data)
        return [alert for alert in detect(detector, [tmp_path / "odd.pcap"]) if alert["event"] == "close"]

    return closed


def merged(*parts):
    return sorted(record for part in parts for record in part)


def flood(start=20, rate=100, seconds=20):
    return spoofed(rate * seconds, start, seconds)


def seconds(alert, key):
    return datetime.fromisoformat(alert[key]).timestamp() - START / SECOND


@pytest.mark.parametrize("offset", [2 * SECOND, -2 * SECOND, HOUR, -HOUR])
def test_a_flood_beside_a_second_clock_is_one_incident_at_its_own_timestamps(incidents, offset):
    records = merged(polling(60, rate=5), one_flow(wire.icmp(), 4000, 20, 20))
    is_flood = {frame: frame[23] == 1 for _, frame in records}
    (alert,) = incidents(wire.pcap([(time + offset * is_flood[frame], frame) for time, frame in records]))
    assert alert["packets_per_second"] == pytest.approx(200, rel=0.05)
    assert seconds(alert, "start") == pytest.approx(20 + offset / SECOND, abs=0.2)


@pytest.mark.parametrize("step", [5 * SECOND, 100 * SECOND, HOUR])
def test_floods_before_and_after_a_step_back_are_two_incidents(incidents, step):
    records = merged(polling(150), flood(), flood(120, rate=50))
    alerts = incidents(wire.pcap([(time - step * (time > START + 45 * SECOND), frame) for time, frame in records]))
    assert [alert["packets_per_second"] for alert in alerts] == pytest.approx([100, 50], rel=0.05)
    assert [seconds(alert, "start") for alert in alerts] == pytest.approx([20, 120 - step / SECOND], abs=0.1)


@pytest.mark.parametrize("step", [3 * SECOND // 2, HOUR])
def test_repeated_steps_back_do_not_split_a_flood(incidents, step):
    records = merged(polling(60), flood())
    stamped = [(time - step * ((time - START) // (2 * SECOND)), frame) for time, frame in records]
    (alert,) = incidents(wire.pcap(stamped))
    assert alert["packets_per_second"] == pytest.approx(100, rel=0.05)
    lowest = min(time for time, frame in stamped if frame[47] == wire.SYN)
    assert f"frame.time_epoch >= {lowest // SECOND - 10} " in alert["filter"]


@pytest.mark.parametrize("stray", [0, 4 * 10**18])
def test_a_stray_timestamp_does_not_split_a_flood(incidents, stray):
    records = merged(polling(60), flood())
    records[1500] = stray, records[1500][1]
    (alert,) = incidents(wire.pcap(records))
    assert [seconds(alert, "start"), seconds(alert, "end")] == pytest.approx([20, 40], abs=0.1)


def test_a_flood_after_a_restart_under_a_short_snap_length(incidents):
    records = merged(polling(60), flood())
    (alert,) = incidents(wire.pcapng(records[:50]) + wire.pcap(records[50:], order=">", snap=48))
    assert (alert["victim"], alert["sources"]) == (PLC, 2000)


def test_a_host_whose_address_ends_in_255_is_judged_as_any_other(incidents):
    def reflection(victim):
        answer = wire.udp(123, 5000, bytes(440))
        return wire.pcap([packet(n / 200, answer, 0xC6120000 + n % 200, victim, n) for n in range(4000)])

    (usual,), (odd,) = incidents(reflection("10.0.0.254")), incidents(reflection("10.0.0.255"))
    assert (odd["victim"], odd["score"]) == ("10.0.0.255", usual["score"])
