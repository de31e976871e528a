"""Attacks that resemble another kind, or several attacks, for a slot. Each is one incident, from a file or live."""

import random
import shutil
import struct

import numpy as np
import pytest

import fedlightning
from fedlightning.detection import pipeline
from fedlightning.detection.detector import Detector
from fedlightning.detection.inputs import batches_of, captures_of
from tests.detection.test_kinds import ARP, EVERYONE, GOOSE, PLANT, SCANNER, probes, spread, who_has
from tests.detection.traffic import (
    PLC,
    address,
    assert_filter_parts,
    events,
    frames,
    packet,
    polling,
    session,
    write,
)
from tests.traffic import wire
from tests.traffic.wire import SECOND

pytestmark = pytest.mark.xdist_group("detector")
HMI = "10.0.1.1"


def drawn(count, bits):
    draw = random.Random(bits).getrandbits
    return [draw(bits) for _ in range(count)]


def pings(count, rate, start, bits, source):
    for number, host in enumerate(drawn(count, bits)):
        time = start + number / rate
        yield packet(time, wire.icmp(payload=bytes(56)), source(number), PLANT + host, number)
        yield packet(time + 0.001, wire.icmp(0, payload=bytes(56)), PLANT + host, source(number), number)


def connect_scan():
    for number in range(5000):
        time, own_port = 22 + number / 3000, 40000 + number
        yield packet(time, wire.tcp(own_port, 1 + number, flags=0x02, options=b"\1" * 20), SCANNER, PLC, number)
        yield packet(time + 0.0002, wire.tcp(1 + number, own_port, flags=0x14), PLC, SCANNER, number)


def modbus_sweep(answers):
    for number in range(254):
        host, time = PLANT + 513 + number, 22 + number / 40
        if answers(number):
            yield from session(SCANNER, host, 502, time, 1, 0.01, 40000 + number, wire.modbus(function=43))
        else:
            yield packet(time, wire.tcp(40000 + number, 502, flags=0x02), SCANNER, host, number)


def refused(syns):
    for time, frame in syns:
        reset = wire.tcp(502, struct.unpack(">H", frame[34:36])[0], flags=0x14)
        yield from ((time, frame), (time + 500_000, wire.frame(reset, src=frame[30:34], dst=frame[26:30])))


def arp_of_anyone(number):
    asker, target = (address(PLANT + 1 + number * step % 251) for step in (1, 7 + number // 251))
    return struct.pack(">HHBBH6x", 1, 0x800, 6, 4, 1) + asker + bytes(6) + target


HOSTS = drawn(6200, 8)
LOOKALIKES = {
    "decoys": ("port scan", 4, lambda: [
        each for decoy in range(4) for each in probes(300, 60, lambda n: (PLC, 1 + n), scanner=PLANT + 2310 + decoy)
    ]),
    "a fast connect scan": ("port scan", 1, connect_scan),
    "a peer's scan": ("port scan", 1, lambda: probes(400, 20, lambda n: (PLC, 1 + n), scanner=HMI)),
    "an ACK sweep": ("address scan", 1, lambda: (
        packet(25 + n / 20, wire.tcp(61000, 80), SCANNER, PLANT + 1 + n, n) for n in range(254)
    )),
    "a sweep that half answer": ("address scan", 1, lambda: modbus_sweep(lambda n: n % 2)),
    "a fast ARP sweep": ("address scan", 1, lambda: frames(
        ARP, 500, 29.6, 8, dst=EVERYONE, payload=who_has(lambda n: PLANT + 256 + n)
    )),
    "an ARP storm with short ends": ("ARP storm", 1, lambda: frames(
        ARP, 600, 29.85, 10.3, dst=EVERYONE, payload=who_has(lambda n: PLANT + HOSTS[n])
    )),
    "an ARP storm of forged askers": ("ARP storm", 1, lambda: frames(ARP, 1000, 22, 6, payload=arp_of_anyone)),
    "datagrams at random ports": ("UDP flood", 1, lambda: (
        packet(29 + n / 500, wire.udp(2000 + n, 1 + port, bytes(100)), SCANNER, PLC, n)
        for n, port in enumerate(drawn(4000, 15))
    )),
    "one host's pings of a /24": ("ICMP flood", 1, lambda: pings(7200, 300, 26.8, 8, lambda n: SCANNER)),
    "pings of a /28": ("ICMP flood", 3000, lambda: pings(3000, 200, 28.5, 4, lambda n: 0x20000000 + n)),
    "refused SYNs on a /24": ("SYN flood", 4000, lambda: refused(spread(4000, 200, 8))),
}  # fmt: skip


def slot_by_slot(detector, path, monkeypatch):
    """The alerts when each slot is judged as soon as it has ended, as on a pipe."""

    def read(capture, reader):
        for packets in batches_of(capture, reader):
            yield from np.split(packets, np.flatnonzero(np.diff(packets["time_ns"] // (4 * SECOND))) + 1)

    monkeypatch.setattr(pipeline, "_PACKETS_AT_ONCE", 1)
    found = pipeline.Pipeline(Detector.open(detector), read=read).run(captures_of([path], False)[0])
    return [alert for findings in found for alert in findings.alerts]


@pytest.mark.parametrize("which", LOOKALIKES)
def test_it_is_one_incident_however_it_is_read(which, detector, tmp_path, monkeypatch):
    name, sources, make = LOOKALIKES[which]
    attack, process = list(make()), [*polling(90, rate=2), *session(PLC, "10.0.2.2", 4840, 0, 85)]
    process += session("10.0.1.9", PLC, 502, 12, 70)
    path = write(tmp_path / "a.pcap", process, attack)
    opened, closed = fedlightning.detect(detector, [path])
    assert closed["attack"] == name and 0.99 * sources <= closed["sources"] <= sources
    assert slot_by_slot(detector, path, monkeypatch) == [opened, closed]
    assert_filter_parts(closed, attack, process, tmp_path)


@pytest.fixture(scope="module")
def calibrated(detector, tmp_path_factory):
    folder = shutil.copytree(detector, tmp_path_factory.mktemp("site") / "detector")
    fedlightning.calibrate(folder, [write(folder.parent / "normal.pcap", polling(200))])
    return folder


def test_with_a_baseline_a_sweep_that_all_answer_is_a_scan(calibrated, tmp_path):
    path = write(tmp_path / "a.pcap", polling(60), modbus_sweep(lambda n: True))
    assert [alert["attack"] for alert in events(calibrated, path, "close")] == ["address scan"]


def test_slow_pings_from_strangers_give_no_notices_before_their_incident(calibrated, tmp_path, monkeypatch):
    path = write(tmp_path / "a.pcap", polling(130), pings(100, 1, 20, 0, lambda n: 0x20000000 + n))
    assert [alert["event"] for alert in slot_by_slot(calibrated, path, monkeypatch)] == ["open", "close"]


def test_a_new_poller_that_connects_for_each_poll_is_one_notice(calibrated, tmp_path):
    polls = [each for n in range(150) for each in session(SCANNER, PLC, 502, n, 1, 0.01, 42000 + n, wire.modbus())]
    found = fedlightning.detect(calibrated, [write(tmp_path / "a.pcap", polling(160), polls)])
    assert [alert["notice"] for alert in found if alert.get("found_by") != ["model"]] == ["new_client"]


def test_an_opening_filter_takes_the_connections_that_come_later(calibrated, tmp_path):
    attack = [each for n in range(45) for each in session(SCANNER, PLC, 502, 20 + 2 * n, 0, 1, 42000 + n, ends=False)]
    process = list(polling(130))
    (opened,) = events(calibrated, write(tmp_path / "a.pcap", process, attack), "open")
    assert_filter_parts(opened, attack, process, tmp_path)


def test_a_publisher_that_the_baseline_lacks_is_no_source_of_a_storm_beside_it(calibrated, tmp_path):
    path = write(tmp_path / "a.pcap", polling(40), frames(GOOSE, 2000, 22, 3), frames(GOOSE, 2, 0, 40, src=2))
    (closed,) = events(calibrated, path, "close")
    assert closed["top_source_packets"] == {"00:00:00:00:00:01": 6000}


def test_a_peer_that_floods_keeps_its_polling_out_of_the_filter(detector, tmp_path):
    attack = [packet(25 + n / 200, wire.tcp(2000 + n, 502, n, flags=0x02), HMI, PLC, n) for n in range(3000)]
    process = list(polling(80, rate=4))
    (closed,) = events(detector, write(tmp_path / "a.pcap", process, attack), "close")
    assert_filter_parts(closed, attack, process, tmp_path)
