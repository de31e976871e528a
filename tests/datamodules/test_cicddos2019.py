from calendar import timegm
from collections import Counter

import pandas as pd
import pytest

from fedlightning.datamodules.sources import cicddos2019
from fedlightning.datamodules.sources.cicddos2019 import TABLE_1, CICDDoS2019
from fedlightning.datamodules.sources.paper_clients import quotas
from fedlightning.errors import UserError
from tests.datamodules.miniature import counts, write_capture

ATTACKER = "172.16.0.5"
# Date, victim, hours behind UTC, and each type's first and last minute as local HHMM.
DAYS = {
    "SAT-03-11-2018": (
        (2018, 11, 3),
        "192.168.50.4",
        3,
        "Portmap 943 950, NetBIOS 1000 1008, LDAP 1021 1029, MSSQL 1033 1041, UDP 1053 1102, UDP-Lag 1114 1123, "
        "SYN 1128 1734",
    ),
    "SAT-01-12-2018": (
        (2018, 12, 1),
        "192.168.50.1",
        4,
        "NTP 1035 1044, DNS 1052 1104, LDAP 1123 1131, MSSQL 1136 1144, NetBIOS 1150 1159, SNMP 1212 1222, "
        "SSDP 1227 1235, UDP 1245 1303, UDP-Lag 1311 1314, WebDDoS 1318 1328, SYN 1331 1333, TFTP 1335 1714",
    ),
}
TYPES = [
    "DNS",
    "LDAP",
    "MSSQL",
    "NTP",
    "NetBIOS",
    "Portmap",
    "SNMP",
    "SSDP",
    "SYN",
    "TFTP",
    "UDP",
    "UDP-Lag",
    "WebDDoS",
]
PAYLOAD_BYTES = {label: size for size, label in enumerate([*TYPES, "benign", "outside the timetable"])}


def write_day(folder, prefix):
    """A chunk for each attack, with packets in its first and last second. A payload's size tells its true label."""
    date, victim, hours, timetable = DAYS[prefix]

    def at(clock):
        return timegm((*date, int(clock) // 100 + hours, int(clock) % 100, 0))

    for chunk, (kind, first, last) in enumerate(entry.split() for entry in timetable.split(", ")):
        ports = range(1000 + 200 * chunk, 1050 + 200 * chunk)
        packets = [(at(first), ATTACKER, victim, port, kind) for port in ports]
        packets += [(at(first), "192.168.50.6", victim, p + i, "benign") for p in ports for i in (0, 50, 100)]
        packets += [(at(last) + 59, victim, ATTACKER, port, kind) for port in ports]
        packets += [(at(last) + 60, ATTACKER, victim, port + 50, "outside the timetable") for port in ports]
        write_capture(folder / f"{prefix}_0{chunk or ''}", [(*p[:4], PAYLOAD_BYTES[p[4]]) for p in packets])


@pytest.fixture
def root(tmp_path):
    write_day(tmp_path / "PCAPs" / "03-11", "SAT-03-11-2018")
    write_day(tmp_path / "PCAPs" / "01-12" / "PCAP-01-12_0-0249", "SAT-01-12-2018")
    return tmp_path


def test_the_timetable_labels_thirteen_clients(root):
    data = CICDDoS2019(str(root)).load(seed=0)
    udp_lengths = data.x[:, 0, [feature.name for feature in data.features].index("udp_length")]
    assert (udp_lengths - 8).tolist() == [PAYLOAD_BYTES[data.label.names[code]] for code in data.label.codes]
    assert data.client.names == tuple(f"client-{number}" for number in range(1, 14))
    held = counts(data)
    assert set(held["client-5"]) == {"NTP", "SSDP", "benign"}
    assert set(held["client-13"]) == {"WebDDoS", "MSSQL", "TFTP", "UDP", "benign"}
    assert all(labels["benign"] * 2 == sum(labels.values()) for labels in held.values())
    assert {data.label.names[code] for code in data.label.codes} == {*TYPES, "benign"}
    assert data.origin.names == tuple(DAYS)
    assert not data.simulated
    warnings = "\n".join(data.warnings)
    assert "807 of the chunks SAT-01-12-2018_0, SAT-01-12-2018_01 ... SAT-01-12-2018_0818 are missing" in warnings
    assert "first SAT-01-12-2018_012" in warnings
    assert "from 844,748 to" in warnings
    assert "benign has 2,850 of 422,374" in warnings
    assert "Portmap has 100 of 364" in warnings  # so both ends of the period count
    assert "SYN has 200 of 18,396" in warnings


def test_a_cut_off_last_chunk_and_other_letter_case_are_read(root):
    last = next(root.rglob("SAT-01-12-2018_011"))
    last.with_name("sat-01-12-2018_011.PCAP").write_bytes(last.read_bytes()[:-5])
    last.unlink()
    data = CICDDoS2019(str(root / "PCAPs")).load(seed=0)
    assert counts(data)["client-10"]["TFTP"] > 0
    assert sum("sat-01-12-2018_011.PCAP" in warning for warning in data.warnings) == 1


def test_the_quotas_are_table_1s():
    wanted = quotas(TABLE_1)
    printed = [3824, 5522, 143510, 143325, 872, 4730, 10998, 20481, 18032, 33266, 24044, 5065, 8705]
    assert [quota["benign"] for quota in wanted] == printed
    assert Counter(wanted[5][kind] for kind in TYPES) == {364: 11, 363: 2}


def test_a_missing_day_is_listed(root):
    with pytest.raises(UserError, match=r"wanted:\n  SAT-01-12-2018_0, .*_0818\nDownload"):
        CICDDoS2019(str(root / "PCAPs" / "03-11")).load(seed=0)


@pytest.mark.parametrize("path", [None, "", "absent"])
def test_no_folder_lists_both_days(root, monkeypatch, path):
    monkeypatch.chdir(root)
    with pytest.raises(UserError, match=r"--data\.path.*\n.*SAT-03-11-2018_0145\n.*SAT-01-12-2018_0818"):
        CICDDoS2019(path).load(seed=0)


def test_a_chunk_that_is_there_twice_is_an_error(root):
    (root / "SAT-03-11-2018_02").touch()
    with pytest.raises(UserError, match="same chunk"):
        CICDDoS2019(str(root)).load(seed=0)


def test_no_period_begins_before_its_csv_file_or_runs_into_the_next(real_data):
    periods = {kind: (start + ":00", end + ":00") for kind, start, end in cicddos2019.DAYS[1].timetable}
    files = {kind: f"DrDoS_{kind}" for kind in ("NTP", "DNS", "LDAP", "MSSQL", "NetBIOS", "UDP")}
    for kind, name in (files | {"UDP-Lag": "UDPLag", "SYN": "Syn"}).items():
        rows = pd.read_csv(real_data / "tables" / "cicddos2019" / "csv_heads" / f"{name}.csv", nrows=300)
        first = rows[" Timestamp"][rows[" Label"] != "BENIGN"].min()[11:19]
        assert first <= periods[kind][0]
        assert all(end <= first for start, end in periods.values() if start < periods[kind][0])
