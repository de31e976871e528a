"""The expected forms are those of Suricata's etc/schema.json and etc/classification.config."""

import re

import pytest

from fedlightning.detection.eve import as_eve
from tests.detection.events import event, health, incident, notice


def test_an_incident_is_an_alert_with_the_whole_event():
    opened = incident(vlan=0, source_ports=[123])
    record = as_eve(opened)
    assert 0 <= record.pop("flow_id") < 2**51
    assert record == {
        "timestamp": "2023-11-14T22:14:01.000000+0000",
        "event_type": "alert",
        "vlan": [0],
        "src_ip": "198.51.100.7",
        "dest_ip": "10.0.0.2",
        "src_port": 123,
        "dest_port": 502,
        "proto": "TCP",
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": 1500949,  # SIEM rules name it, so it must never change
            "rev": 1,
            "signature": "FEDLIGHTNING SYN flood",
            "category": "Detection of a Denial of Service Attack",
            "severity": 1,
        },
        "host": "pumps",
        "fedlightning": opened,
    }


def test_an_incident_counts_once_and_its_close_can_be_joined_to_it():
    opened, closed, other = map(as_eve, (incident(), incident("close"), incident(id="second")))
    assert closed["event_type"] == "fedlightning" and "alert" not in closed
    assert opened["flow_id"] == closed["flow_id"] != other["flow_id"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"victim": "10.1.0.0/16", "ports": [22, 23], "protocols": ["tcp", "udp"]}, ("10.1.0.0", None, None)),
        ({"victim": "2001:db8::/112", "ports": [], "protocols": ["icmpv6"]}, ("2001:db8::", None, "IPv6-ICMP")),
        ({"victim": "many hosts", "top_sources": []}, (None, 502, None)),
    ],
)
def test_an_address_is_valid_or_absent(fields, expected):
    record = as_eve(incident(**fields))
    assert tuple(map(record.get, ("dest_ip", "dest_port", "proto"))) == expected
    assert None not in record.values()


def test_a_storm_has_macs_and_no_addresses():
    ends = {"victim": "ff:ff:ff:ff:ff:ff", "top_sources": ["00:80:f4:09:51:3b"], "ports": [], "protocols": ["arp"]}
    record = as_eve(incident(kind="storm", attack="ARP storm", **ends))
    assert record["ether"] == {"src_mac": "00:80:f4:09:51:3b", "dest_mac": "ff:ff:ff:ff:ff:ff"}
    assert not record.keys() & {"src_ip", "dest_ip", "dest_port", "proto"}


def test_notices_scans_and_rows_have_signatures_of_their_own():
    rows = {"event": "rows", "class": "DoS", "rows": 3}
    records = [as_eve(found) for found in (notice(), incident(kind="scan", attack="port scan", severity="low"), rows)]
    assert [(r["alert"]["signature"], r["alert"]["category"], r["alert"]["severity"]) for r in records] == [
        ("FEDLIGHTNING first write", "Potentially Bad Traffic", 2),
        ("FEDLIGHTNING port scan", "Detection of a Network Scan", 3),
        ("FEDLIGHTNING DoS", "Potentially Bad Traffic", 2),
    ]
    assert len({r["alert"]["signature_id"] for r in records} & set(range(1_500_000, 2_000_000))) == 3
    assert (records[0]["src_ip"], records[0]["dest_ip"], records[0]["dest_port"]) == ("10.0.0.9", "10.0.0.2", 502)


@pytest.mark.parametrize("other", [health("ok"), event("overflow", 0.25, packets=3), {"event": "new", "x": [1]}])
def test_other_events_pass_through_and_are_no_alerts(other):
    record = as_eve(other)
    assert (record["event_type"], record["fedlightning"]) == ("fedlightning", other)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+0000", record["timestamp"])
