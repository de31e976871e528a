"""What a calibrated detector finds, tells and keeps quiet about."""

import json
import shutil

import pytest

import fedlightning
from fedlightning.detection import baseline, calibration, learning
from fedlightning.errors import UserError
from tests.detection.test_kinds import ATTACKS, GOOSE, PLANT, SAMPLED_VALUES, SCANNER, probes
from tests.detection.traffic import (
    PLC,
    assert_filter_parts,
    events,
    frames,
    packet,
    polling,
    seconds_of,
    session,
    spoofed,
    write,
)
from tests.traffic import wire

pytestmark = pytest.mark.xdist_group("detector")
HMI, STRANGER = "10.0.1.1", "10.0.7.7"
READ, WRITE = wire.modbus(function=3), wire.modbus(function=6)


@pytest.fixture(scope="module")
def calibrated(detector, tmp_path_factory):
    folder = shutil.copytree(detector, tmp_path_factory.mktemp("site") / "detector")
    fedlightning.calibrate(folder, [write(folder.parent / "normal.pcap", polling(300))])
    return folder


@pytest.fixture
def fresh(detector, tmp_path):
    return shutil.copytree(detector, tmp_path / "detector")


def many(count, make):
    return [each for number in range(count) for each in make(number)]


def slowloris(number):
    yield from session(STRANGER, PLC, 80, 30 + number / 50, 0, client_port=50000 + number, ends=False)
    for time in range(31, 200, 15):
        yield packet(time + number / 50, wire.tcp(50000 + number, 80, time, 1, 0x18, payload=b"X: y"), STRANGER, PLC)
        yield packet(time + number / 50 + 0.001, wire.tcp(80, 50000 + number, 1, time, 0x10), PLC, STRANGER)


FLOODS = {
    "a SYN a second": ("SYN flood", lambda: spoofed(200, 30, 200)),
    "a datagram a second": (
        "UDP flood",
        lambda: (packet(30 + n, wire.udp(2000 + n, 7, bytes(90)), 0xC6120000 + n % 9, PLC, n) for n in range(200)),
    ),
    "silent connections": (
        "held-open connections",
        lambda: many(30, lambda n: session(STRANGER, PLC, 502, 30 + n, 0, client_port=50000 + n, ends=False)),
    ),
    "slowloris": ("held-open connections", lambda: many(60, slowloris)),
    "a page every five seconds": (
        "HTTP flood",
        lambda: many(40, lambda n: session(STRANGER, PLC, 80, 30 + 5 * n, 1, client_port=50000 + n)),
    ),
    "HTTP on three connections": (
        "HTTP flood",
        lambda: many(3, lambda n: session(STRANGER, PLC, 80, 38, 1500, 0.02, 50000 + n)),
    ),
    "Modbus from a stranger": ("Modbus flood", lambda: session(STRANGER, PLC, 502, 39.5, 3000, 0.01, request=READ)),
    "Modbus from the HMI": (
        "Modbus flood",
        lambda: many(2, lambda n: session(HMI, PLC, 502, 39.8, 3000, 0.01, 50000 + n, READ)),
    ),
    "fast SYNs": ("SYN flood", lambda: spoofed(9000, 29.9, 30)),
}


@pytest.mark.parametrize("which", FLOODS)
def test_a_flood_beyond_the_baseline_is_one_incident_within_two_minutes(which, calibrated, tmp_path):
    name, attack, process = FLOODS[which][0], list(FLOODS[which][1]()), list(polling(450))
    opened, closed = events(calibrated, write(tmp_path / "a.pcap", process, attack), "open", "close")
    assert (closed["attack"], closed["victim"], closed["reason"]) == (name, PLC, "quiet")
    assert seconds_of(opened) < 150 and 0.95 * len(attack) <= closed["packets"] <= 1.01 * len(attack)
    assert not {"10.0.1.2", "10.0.1.3"} & set(closed["top_sources"])
    assert_filter_parts(closed, attack, process, tmp_path)


def test_a_probe_a_second_is_a_scan(calibrated, tmp_path):
    path = write(tmp_path / "a.pcap", polling(200), probes(120, 1, lambda n: (PLC, 1 + n)))
    assert [alert["attack"] for alert in events(calibrated, path, "close")] == ["port scan"]


def test_normal_traffic_and_a_server_that_is_down_give_nothing(calibrated, tmp_path):
    retries = probes(200, 1, lambda n: (PLC, 502), 200, HMI, lambda n: 41000 + n, refused=False)
    assert list(fedlightning.detect(calibrated, [write(tmp_path / "a.pcap", polling(200, rate=2), retries)])) == []


def test_news_is_told_once(calibrated, tmp_path):
    traffic = [
        many(3, lambda n: session(STRANGER, PLC, 502, 20 + 100 * n, 90, client_port=50000 + n, request=READ)),
        session(HMI, PLC, 502, 50, 100, request=READ + WRITE),  # hidden behind a read
        session(HMI, PLC, 502, 200, 20, client_port=50001, request=wire.modbus(function=90)),
        session("10.0.1.2", PLC, 502, 60, 20, request=wire.modbus(function=4)),
        session(HMI, "93.184.216.34", 443, 70, 20),
    ]
    found = list(fedlightning.detect(calibrated, [write(tmp_path / "a.pcap", polling(330), *traffic)]))
    assert [(each["notice"], each["source"], each["destination"], each["modbus_functions"]) for each in found] == [
        ("new_client", STRANGER, PLC, [3]),
        ("first_write", HMI, PLC, [6]),
        ("new_function", HMI, PLC, [90]),
    ]
    assert (seconds_of(found[0]), found[0]["protocol"], found[0]["port"]) == (20, "tcp", 502)


def office(clients, start):
    def day(number):
        client = 0x0A010000 + number
        yield from session(client, "10.1.9.1", 445, start + number % 50, 5)
        for page in range(8):
            yield from session(client, 0x5D000000 + start * 4099 + number * 65_537 + page, 443, start + 7 * page, 3)
        yield from session(client, 0x0A010800 + (number + start) % 40, 9100, start + 30, 2)

    return many(len(clients), lambda index: day(clients[index]))


def test_a_busy_office_does_not_drown_in_notices(fresh, tmp_path):
    fedlightning.calibrate(fresh, [write(tmp_path / "monday.pcap", office(range(60), 0))], all_normal=True)
    path = write(tmp_path / "a.pcap", office(range(30, 120), 101), session(STRANGER, PLC, 502, 170, 5, request=WRITE))
    found = [alert["notice"] for alert in events(fresh, path, "notice")]
    assert found == ["new_client"] * 5 + ["too_many", "new_client", "first_write"]
    assert [alert for alert in events(fresh, path, "open") if alert["found_by"] != ["model"]] == []


def test_a_steady_stream_that_the_baseline_knows_is_no_storm(fresh, tmp_path):
    def steady(seconds):
        return [*frames(GOOSE, 600, 0, seconds), *frames(SAMPLED_VALUES, 1000, 0, seconds, src=2)]

    normal = write(tmp_path / "normal.pcap", steady(12))
    (incident,) = fedlightning.calibrate(fresh, [normal])["incidents"]
    assert (incident["attack"], incident["learnt"], incident["still_alerts"]) == ("GOOSE storm", True, False)
    assert list(fedlightning.detect(fresh, [normal])) == []
    for source in (2, 3):  # replayed, and from a stranger
        path = write(tmp_path / "a.pcap", steady(20), frames(SAMPLED_VALUES, 2000, 10, 5, src=source))
        (closed,) = events(fresh, path, "close")
        assert (closed["attack"], closed["top_sources"]) == ("sampled values storm", [f"00:00:00:00:00:0{source}"])


def test_a_scan_in_the_normal_traffic_is_named_and_not_learnt(fresh, tmp_path, caplog):
    path = write(tmp_path / "a.pcap", polling(200), probes(500, 500, lambda n: (PLC, 1 + n)))
    found = fedlightning.calibrate(fresh, [path])
    assert (found["threshold"], found["conversations"], found["within_budget"]) == (0.5, 3, False)
    assert f"Still alerts: 1,000 packets from {SCANNER}" in caplog.text and len(events(fresh, path, "open")) == 1


def test_the_baseline_is_readable_grows_and_has_a_limit(fresh, tmp_path, monkeypatch, caplog):
    def stored():
        return {each["client"]: each for each in json.loads((fresh / "baseline.json").read_text())["conversations"]}

    fedlightning.calibrate(fresh, [write(tmp_path / "a.pcap", polling(60, stations=1))])
    usual = {"client": HMI, "server": PLC, "service": "tcp/502", "packets_per_second": 2, "requests_per_second": 1}
    assert stored() == {HMI: usual | {"modbus_functions": [3]}}
    more = session(HMI, PLC, 502, 0, 5, request=WRITE), session(STRANGER, PLC, 80, 0, 5)
    assert fedlightning.calibrate(fresh, [write(tmp_path / "a.pcap", *more)])["new_conversations"] == 1
    assert stored()[HMI].items() >= (usual | {"modbus_functions": [3, 6]}).items() and STRANGER in stored()
    for module in (baseline, learning, calibration):
        monkeypatch.setattr(module, "MAX_CONVERSATIONS", 5)
    fedlightning.calibrate(
        fresh, [write(tmp_path / "a.pcap", many(9, lambda n: session(PLANT + 99 + n, "93.1.1.1", 443, n, 9)))]
    )
    assert len(stored()) == 5 and {HMI, STRANGER} <= stored().keys() and "The baseline is full" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"client"', '"clinet"', "clinet is no key"),
        (HMI, "10.0.1.0/24", "single addresses"),
        ("tcp/502", "tcp/99999", "no service"),
        ("[3]", "[300]", "out of range"),
        ("[3]", "[null]", "conversation 1: null is no number"),
        ("]}\n]}", "", "damaged"),
        ('"format": 1', '"format": 9', "Upgrade"),
    ],
)
def test_a_mistake_in_the_baseline_is_named(calibrated, tmp_path, old, new, words):
    path = shutil.copytree(calibrated, tmp_path / "copy") / "baseline.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=words):
        list(fedlightning.detect(path.parent, [write(tmp_path / "a.pcap", polling(5))]))


@pytest.mark.parametrize(
    ("entry", "incidents"),
    [
        (f"source: {SCANNER}", 0),
        ("Source: 10.0.9.0/24, Expires: 2023-11-14", 0),
        (f"source: {SCANNER}, expires: 2023-11-13", 1),
        (f"source: {SCANNER}, destination: 10.0.3.0/24", 1),
        ("source: 10.0.9.8", 1),
    ],
)
def test_the_allow_list_quiets_a_scanner(fresh, tmp_path, entry, incidents):
    stormy = "- source: 00:00:00:00:00:01\n  reason: a test set"
    (fresh / "allow.yaml").write_text(f"\ufeff- {{{entry}, reason: our scanner}}\r\n{stormy}\n")
    scan = *ATTACKS["ARP sweep"][3](), *probes(900, 100, lambda n: (PLC, 1 + n))
    path = write(tmp_path / "a.pcap", polling(60), scan, frames(GOOSE, 900, 5, 3))
    assert len(events(fresh, path, "open")) == incidents


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("allow.yaml", "- {source: 10.0.9.9}", "has no reason"),
        ("allow.yaml", "- {source: 10.0.9.9/24, reason: a}", "host bits"),
        ("allow.yaml", "- {source: 10.0.9.9, reason: a, expires: 03/04/2030}", "YYYY-MM-DD"),
        ("allow.yaml", "- {source: 10.0.9.9, reason: a, until: 2030-01-01}", "unknown key until"),
        ("allow.yaml", "- source: 10.0.9.9\n  reason: a\n  source: 10.0.9.8", "twice"),
        ("allow.yaml", "source: 10.0.9.9", "must hold a list"),
        ("Allow.yml", "- {source: 10.0.9.9, reason: a}", "Name the allow-list allow.yaml"),
    ],
)
def test_a_mistake_in_the_allow_list_is_named(fresh, tmp_path, name, text, words):
    (fresh / name).write_text(text)
    with pytest.raises(UserError, match=words):
        list(fedlightning.detect(fresh, [write(tmp_path / "a.pcap", polling(5))]))


def test_the_laboratorys_reconnaissance_is_reported(real_data, fresh):
    lab = real_data / "networks" / "lab"
    fedlightning.calibrate(fresh, sorted(lab.glob("*normal*")), all_normal=True)
    sources = [alert["source"] for alert in events(fresh, next(lab.glob("*characterization*")), "notice")]
    assert sources.count("192.168.1.101") == 1 and len(sources) <= 4
