"""Without a baseline: one attack is one incident, with its kind, its name and a filter that finds it."""

import json
import random
import struct

import pytest

import fedlightning
from fedlightning.cli import main
from tests.detection.traffic import (
    PLC,
    address,
    assert_filter_parts,
    events,
    frames,
    one_flow,
    packet,
    polling,
    session,
    spoofed,
    tagged,
    write,
)
from tests.traffic import wire

pytestmark = pytest.mark.xdist_group("detector")
SCANNER, PLANT = "10.0.9.9", 0x0A000000
ARP, GOOSE, SAMPLED_VALUES, PROFINET, EVERYONE = 0x0806, 0x88B8, 0x88BA, 0x8892, 0xFFFFFFFFFFFF


def probes(count, rate, target, start=28.5, scanner=SCANNER, own_port=lambda number: 61000, refused=True):
    """SYNs to the host and port that `target` gives for each."""
    for number in range(count):
        (host, port), time = target(number), start + number / rate
        yield packet(time, wire.tcp(own_port(number), port, 7, flags=0x02), scanner, host, number)
        if refused:
            yield packet(time + 0.0004, wire.tcp(port, own_port(number), 0, 8, 0x14), host, scanner, number)


def spread(count, rate, bits, source=None, carried=None, start=28.5):
    draw = random.Random(bits).getrandbits
    for number in range(count):
        syn = carried or wire.tcp(1024 + draw(15), 502, number, flags=0x02)
        yield packet(start + number / rate, syn, source or 0x20000000 + draw(28), PLANT + draw(bits), number)


def who_has(target):
    return lambda number: (
        struct.pack(">HHBBH6x", 1, 0x800, 6, 4, 1) + address(SCANNER) + bytes(6) + address(target(number))
    )


def from_many(carried, count=3000):
    return (
        packet(25 + number / 150, carried(number), 0xC6120000 + number % 300, PLC, number) for number in range(count)
    )


ATTACKS = {
    "slow port scan": ("scan", "port scan", PLC, lambda: probes(400, 10, lambda n: (PLC, 1 + n))),
    "fast port scan": ("scan", "port scan", PLC, lambda: probes(5000, 3000, lambda n: (PLC, 1 + n))),
    "connect scan": (
        "scan",
        "port scan",
        PLC,
        lambda: probes(1000, 500, lambda n: (PLC, 1 + n), own_port=lambda n: 40001 + n),
    ),
    "UDP scan": (
        "scan",
        "port scan",
        PLC,
        lambda: (packet(20 + n / 10, wire.udp(61000, 1 + n), SCANNER, PLC, n) for n in range(300)),
    ),
    "slow sweep": ("scan", "address scan", "10.0.0.0/24", lambda: probes(254, 10, lambda n: (PLANT + 1 + n, 502))),
    "ping sweep": (
        "scan",
        "address scan",
        "10.0.0.0/24",
        lambda: (packet(20 + n / 10, wire.icmp(), SCANNER, PLANT + 1 + n, n) for n in range(254)),
    ),
    "worm": (
        "scan",
        "address scan",
        "0.0.0.0/0",
        lambda: probes(600, 10, lambda n: (n * 2_654_435_761 % 0xDF000000, 445), refused=False),
    ),
    "block scan": (
        "scan",
        "address and port scan",
        "10.0.0.0/27",
        lambda: probes(500, 10, lambda n: (PLANT + 6 + n % 25, 20 + n // 25)),
    ),
    "ARP sweep": (
        "scan",
        "address scan",
        "10.0.0.0/24",
        lambda: frames(ARP, 20, 25, 12.5, dst=EVERYONE, payload=who_has(lambda n: PLANT + 1 + n)),
    ),
    "random ports": (
        "flood",
        "SYN flood",
        PLC,
        lambda: probes(12_000, 3000, lambda n: (PLC, 1 + n * 7919 % 65000), 29.8, own_port=lambda n: 1024 + n),
    ),
    "a /24": ("flood", "SYN flood", "10.0.0.0/24", lambda: spread(8000, 400, 8)),
    "a /16": ("flood", "SYN flood", "10.0.0.0/16", lambda: spread(8000, 400, 16)),
    "a /28": ("flood", "SYN flood", "10.0.0.0/28", lambda: spread(8000, 400, 4, start=29.8)),
    "a /24 from one host": ("flood", "SYN flood", "10.0.0.0/24", lambda: spread(8000, 400, 8, SCANNER, start=29.5)),
    "reflected on a /20": (
        "flood",
        "NTP reflection",
        "10.0.0.0/20",
        lambda: spread(4000, 200, 12, carried=wire.udp(123, 5000, bytes(440))),
    ),
    "SYNs": ("flood", "SYN flood", PLC, lambda: spoofed(3000, 29.9, 20)),
    "reflected": ("flood", "DNS reflection", PLC, lambda: from_many(lambda n: wire.udp(53, 2000 + n, bytes(1200)))),
    "pings": ("flood", "ICMP flood", PLC, lambda: one_flow(wire.icmp(), 4000, 25, 10, reply=wire.icmp(0))),
    "ARP": (
        "storm",
        "ARP storm",
        "ff:ff:ff:ff:ff:ff",
        lambda: frames(ARP, 500, 29.5, 15, dst=EVERYONE, payload=who_has(lambda n: PLANT + n % 600)),
    ),
    "GOOSE": ("storm", "GOOSE storm", "01:0c:cd:01:00:01", lambda: frames(GOOSE, 1000, 25, 8)),
    "GOOSE from anyone": (
        "storm",
        "GOOSE storm",
        "01:0c:cd:01:00:01",
        lambda: frames(GOOSE, 400, 25, 8, lambda n: 9 + n),
    ),
    "sampled values": (
        "storm",
        "sampled values storm",
        "01:0c:cd:01:00:01",
        lambda: frames(SAMPLED_VALUES, 10_000, 25, 2),
    ),
    "replayed GOOSE": (
        "storm",
        "GOOSE storm",
        "01:0c:cd:01:00:01",
        lambda: frames(GOOSE, 3000, 25, 3, lambda n: 9 + n % 30),
    ),
    "discovery": (
        "storm",
        "PROFINET storm",
        "01:0c:cd:01:00:01",
        lambda: frames(PROFINET, 500, 25, 8, payload=lambda n: b"\xfe\xfe" + bytes(44)),
    ),
}


@pytest.mark.parametrize("which", ATTACKS)
def test_one_attack_is_one_incident(which, detector, tmp_path):
    kind, name, victim, make = ATTACKS[which]
    attack, process = list(make()), [*polling(130, rate=2), *frames(GOOSE, 2, 0, 130, src=2, dst=0x010CCD010002)]
    opened, closed = events(detector, write(tmp_path / "a.pcap", process, attack), "open", "close")
    assert (closed["kind"], closed["attack"], closed["victim"], closed["reason"]) == (kind, name, victim, "quiet")
    assert (opened["id"], opened["kind"]) == (closed["id"], kind)
    assert 0.9 * len(attack) <= closed["packets"] <= 1.02 * len(attack)
    assert_filter_parts(closed, attack, process, tmp_path)


QUIET = {
    "two merging units": lambda: [*frames(SAMPLED_VALUES, 4800, 5, 2), *frames(SAMPLED_VALUES, 4000, 5, 2, src=2)],
    "PROFINET devices": lambda: [each for n in range(8) for each in frames(PROFINET, 1000, 8, 3, src=n + 1)],
    "a trip's GOOSE": lambda: [each for n in range(60) for each in frames(GOOSE, 100, 15, 0.08, src=n + 1)],
    "retries at dead PLCs": lambda: probes(
        600, 10, lambda n: (PLANT + 20 + n % 30, 502), 0, own_port=lambda n: 40000 + n, refused=False
    ),
    "a traceroute": lambda: (packet(n / 20, wire.udp(50000 + n, 33434 + n), SCANNER, PLC, n) for n in range(90)),
    "a master of many": lambda: [
        each for n in range(200) for each in session(SCANNER, PLANT + 256 + n, 502, n / 20, 2)
    ],
}


@pytest.mark.parametrize("which", QUIET)
def test_ordinary_traffic_is_no_scan_or_storm(which, detector, tmp_path):
    found = events(detector, write(tmp_path / "a.pcap", polling(60), QUIET[which]()), "open")
    assert [alert for alert in found if alert["found_by"] != ["model"]] == []


def test_attacks_at_once_stay_apart(detector, tmp_path):
    attacks = (
        spoofed(3000, 20, 20),
        spoofed(3000, 20, 20, "10.0.0.6"),
        ATTACKS["slow sweep"][3](),
        frames(GOOSE, 900, 22, 5),
    )
    found = events(detector, write(tmp_path / "a.pcap", polling(90), *attacks), "close")
    assert sorted(alert["victim"] for alert in found) == ["01:0c:cd:01:00:01", "10.0.0.0/24", "10.0.0.5", "10.0.0.6"]
    assert len({alert["id"] for alert in found}) == 4


def test_an_alert_has_its_ports_vlan_severity_sensor_and_model(detector, tmp_path):
    path = write(tmp_path / "a.pcap", tagged([*polling(60), *from_many(lambda n: wire.udp(123, 4444, bytes(440)))], 30))
    opened, closed = fedlightning.detect(detector, [path], sensor="hall 2")
    expected = {"ports": [4444], "source_ports": [123], "vlan": 30, "severity": "medium", "sensor": "hall 2"}
    assert expected.items() <= closed.items() and len(closed["model"]) == 12
    assert "time_epoch <" in closed["filter"] and "time_epoch <" not in opened["filter"]
    assert next(fedlightning.detect(detector, [path], sensor="hall 3"))["id"] != opened["id"]


def test_a_capture_without_ip_is_judged(detector, tmp_path):
    attack, steady = tagged(frames(GOOSE, 2000, 3, 2), 7), tagged(frames(GOOSE, 5, 0, 10, src=2), 7)
    (closed,) = events(detector, write(tmp_path / "a.pcap", attack, steady), "close", "health")
    assert (closed["vlan"], closed["top_source_packets"]) == (7, {"00:00:00:00:00:01": 4000})
    assert_filter_parts(closed, attack, steady, tmp_path)


def test_a_crowd_gives_the_same_alerts_whether_or_not_every_window_is_scored(detector, tmp_path):
    path = write(tmp_path / "a.pcap", polling(30), spoofed(9000, 11, 5))
    assert list(fedlightning.detect(detector, [path])) == list(
        fedlightning.detect(detector, [path], scores=tmp_path / "s")
    )


def test_the_command_gives_eve_and_a_report(detector, tmp_path, capsys):
    path = write(tmp_path / "a.pcap", polling(90), spoofed(3000, 20, 10), ATTACKS["slow sweep"][3]())
    assert main(["detect", str(detector), str(path), "--format", "eve", "--report", str(tmp_path / "a.html")]) == 0
    alerts = [line["alert"] for line in map(json.loads, capsys.readouterr().out.splitlines()) if "alert" in line]
    assert [each["signature"] for each in alerts] == ["FEDLIGHTNING SYN flood", "FEDLIGHTNING address scan"]
    assert "address scan" in (tmp_path / "a.html").read_text()
