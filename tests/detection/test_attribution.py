"""An alert describes the flood's own traffic: not the victim's peers, and not its answers."""

import shutil
import subprocess

import numpy as np
import pytest

import fedlightning
from fedlightning.detection.incidents import Incidents
from tests.detection.test_incidents import SLOT, flagged, parted
from tests.detection.traffic import PLC, one_flow, packet, polling, spoofed, write
from tests.traffic import wire

pytestmark = pytest.mark.xdist_group("detector")
ATTACKER, PEER = "198.18.0.1", "0.0.0.50"
TALKS = {"sends": True, "gets": True, "protocol": 6}
SYN, SYN_ACK = 0x02, 0x12


def of_host(slot, windows=1, host=50, packets=20, score=0.99, **fields):
    rows = flagged(slot, windows, packets=packets, score=score)
    rows["src"] = rows["src_low"] = host
    for name, value in fields.items():
        rows[name] = value
    return rows


def closing(*parts):
    incidents, verdicts = Incidents(0.5, SLOT), np.concatenate(parts)
    list(incidents.add(*parted(verdicts.take(np.argsort(verdicts["slot"], kind="stable"))), 0))
    ((alert, _),) = incidents.end(0, "end of capture")
    return alert


def normal(*slots, **fields):
    return np.concatenate([of_host(slot, score=0.01, **fields) for slot in slots])


def test_a_flagged_peer_is_set_apart_and_left_out_of_the_filter():
    alert = closing(normal(0, 1), flagged(2, 200), of_host(2), flagged(3, 200), of_host(3, 3))
    assert (alert["sources"], alert["packets"], alert["peer_packets"]) == (200, 400, {PEER: 80})
    assert set(alert["top_source_packets"].values()) == {2} and f"!(ip.addr in {{{PEER}}})" in alert["filter"]


def test_a_capture_that_starts_within_the_flood_does_not_blame_a_peer():
    assert PEER not in closing(flagged(0, 200), of_host(0, **TALKS))["top_sources"]
    assert PEER not in closing(flagged(0, 200), of_host(0), normal(0))["top_sources"]
    later = closing(*(flagged(slot, 200) for slot in range(4)), of_host(0), normal(1, 2))
    assert PEER not in later["top_sources"] and later["sources"] == 200


def test_a_peer_that_floods_is_blamed_and_the_other_peers_are_not():
    others = normal(0, 1, host=51), of_host(2, host=51, packets=10)
    for windows, packets in ((1, 5000), (100, 1)):
        alert = closing(normal(0, 1), of_host(2, windows, packets=packets), *others)
        assert alert["top_source_packets"] == {PEER: windows * packets}


def test_many_sources_that_hold_conversations_are_the_flood():
    bots = flagged(0, 100, packets=10)
    bots["sends"], bots["gets"], bots["protocol"] = True, True, 6
    assert closing(bots, of_host(0, 25, host=7, packets=1))["sources"] == 101


def test_a_stray_protocol_is_not_the_floods():
    pings = flagged(0, 500)
    pings["protocol"] = 1
    alert = closing(pings, of_host(0, protocol=17, packets=9))
    assert alert["protocol_packets"] == {"icmp": 500} and PEER not in alert["top_sources"]
    pings["protocol"] = np.arange(500) % 250
    assert closing(pings)["packets"] == 500


def incidents_of(detector, path):
    return [alert for alert in fedlightning.detect(detector, [path]) if alert["event"] == "close"]


def handshakes(count, start, seconds, answers_after, syn_seen=lambda number: True):
    for number in range(count):
        time, port = start + seconds * number / count, 2000 + number
        if syn_seen(number):
            yield packet(time, wire.tcp(port, 8080, number, flags=SYN, window=512), ATTACKER, PLC, number)
        for delay in answers_after:
            yield packet(time + delay, wire.tcp(8080, port, 7, number + 1, SYN_ACK), PLC, ATTACKER, number)


@pytest.mark.parametrize("syn_seen", [lambda number: True, lambda number: number % 3], ids=["all SYNs", "some lost"])
def test_a_victims_repeated_syn_acks_open_no_incident(detector, tmp_path, syn_seen):
    flood = handshakes(1500, 21, 5, (0.002, 1, 3, 7, 15, 31, 63), syn_seen)
    (closed,) = incidents_of(detector, write(tmp_path / "a.pcap", polling(130), flood))
    assert (closed["victim"], closed["top_sources"]) == (PLC, [ATTACKER])


def test_a_victims_icmp_errors_open_no_incident(detector, tmp_path):
    flood = one_flow(wire.udp(payload=bytes(200)), 6000, 20, 10, reply=wire.icmp(3, 3))
    (closed,) = incidents_of(detector, write(tmp_path / "a.pcap", polling(60), flood))
    assert (closed["victim"], closed["protocol_packets"]) == (PLC, {"udp": 6000})


@pytest.mark.parametrize("reflectors", [1, 2000])
def test_a_syn_ack_reflection_alerts(detector, tmp_path, reflectors):
    flood = (
        packet(20 + n / 200, wire.tcp(443, 2000 + n, n, 9, SYN_ACK), 0xC6120001 + n % reflectors, PLC, n)
        for n in range(2000)
    )
    (closed,) = incidents_of(detector, write(tmp_path / "a.pcap", polling(60), flood))
    assert (closed["victim"], closed["sources"], closed["packets"]) == (PLC, reflectors, 2000)


@pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")
def test_the_filter_takes_the_flood_and_no_poll_on_the_same_port(detector, tmp_path):
    flood = (packet(30 + n / 200, wire.tcp(2000 + n, 502, n, flags=SYN), 0xC6120000 + n, PLC, n) for n in range(2000))
    path = write(tmp_path / "a.pcap", polling(60), flood, spoofed(3, 33, 1, "10.0.0.9"))
    (closed,) = incidents_of(detector, path)
    shown = subprocess.run(["tshark", "-nr", path, "-Y", closed["filter"]], capture_output=True, text=True, check=True)
    assert shown.stdout.count("[SYN]") == shown.stdout.count("\n") == 2000
