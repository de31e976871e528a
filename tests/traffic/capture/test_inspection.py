import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import captures as benchmark
from fedlightning.errors import UserError
from fedlightning.traffic.capture.inspection import Talkers, inspect, render_json, render_text
from tests.traffic import wire
from tests.traffic.wire import A6, B6, T0, A, B, ethernet, frame

RECORDS = [
    (T0 + 1, frame()),
    (T0 + 2, frame()),
    (T0 + 3, ethernet((0x0806, bytes(28)))),
    (T0 + 4, frame(wire.vxlan(frame(wire.icmp())), src="192.0.2.1")),
    (T0 + 5, ethernet(wire.ipv6(wire.udp(53, 5353)))),
    (T0 + 1_500_000_001, frame(wire.tcp(502, 40000), src=B, dst=A)),
]


@pytest.fixture
def capture(tmp_path):
    (tmp_path / "a.pcap").write_bytes(wire.pcap(RECORDS))
    return tmp_path / "a.pcap"


def test_the_summary(capture):
    (summary,) = inspect([capture])
    assert (summary.packets, summary.used, summary.skipped) == (6, 4, {"not_ip": 1, "duplicate": 1})
    assert (summary.start, summary.span_seconds) == ("2023-11-14T22:13:20+00:00", 1.5)
    assert summary.link_types == {"Ethernet": 6}
    assert summary.protocols == {"tcp": 2, "icmp": 1, "udp": 1}
    assert summary.ports == {"tcp/502": 2, "udp/53": 1}
    assert summary.talkers[0] == Talkers(A, B, 2)
    assert summary.receivers == {B: 2, A: 1, B6: 1}
    assert (summary.one_way, summary.warnings) == (False, ())


def test_text_and_json_also_of_a_capture_without_packets(capture, tmp_path):
    (tmp_path / "none.pcap").write_bytes(wire.pcap([]))
    summaries = inspect([capture, str(capture), tmp_path / "none.pcap"])
    report = json.loads(render_json(summaries))
    assert (report["packets"], report["used"], report["skipped"]) == (12, 8, {"not_ip": 2, "duplicate": 2})
    assert [(one["used"], one["span_seconds"]) for one in report["captures"]] == [(4, 1.5), (4, 1.5), (0, None)]
    assert "6 packets = 4 used + 2 skipped (1 not_ip, 1 duplicate)" in render_text(summaries)
    assert f"talkers     {A} > {B} (2)" in render_text(summaries)


def test_the_csv_numbers_frames_through_a_rotation(tmp_path):
    (tmp_path / "early").write_bytes(wire.pcap(RECORDS[:1]))
    (tmp_path / "after").write_bytes(wire.pcapng(RECORDS[1:]))
    inspect([tmp_path / "after", tmp_path / "early"], rotated=True, packets_csv=tmp_path / "out.csv")
    assert [",".join(row[:8]) for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())] == [
        "frame,time,src,dst,protocol,src_port,dst_port,ip_length",
        f"1,1700000000.000000001,{A},{B},6,40000,502,40",
        f"4,1700000000.000000004,{A},{B},1,,,28",
        f"5,1700000000.000000005,{A6},{B6},17,53,5353,48",
        f"6,1700000001.500000001,{B},{A},6,502,40000,40",
    ]


def test_a_files_name_stays_text(capture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summaries = inspect([capture.rename("=1+1,\x1b[2J")], packets_csv=Path("out.csv"))
    assert "\x1b" not in render_text(summaries)
    assert {row["capture"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())} == {r"./=1+1,\x1b[2J"}


def test_no_capture_is_overwritten(capture, tmp_path):
    (tmp_path / "link").symlink_to(capture)
    (tmp_path / "other.pcap").write_bytes(capture.read_bytes())
    for target in capture, tmp_path / "link", tmp_path / "other.pcap":
        with pytest.raises(UserError, match="is not overwritten"):
            inspect([capture], packets_csv=target)
        assert target.read_bytes() == wire.pcap(RECORDS)


def test_mistakes_are_named(capture, tmp_path):
    for arguments, message in [
        (([],), "No capture"),
        (([tmp_path / "gone"],), "Cannot read .*gone"),
        (([capture, capture], True), "given twice"),
        (([capture], False, tmp_path / "gone" / "out.csv"), "Cannot write .*out.csv"),
    ]:
        with pytest.raises(UserError, match=message):
            inspect(*arguments)


def test_a_spoofed_flood_shows_its_victim(tmp_path):
    benchmark.write_capture(tmp_path / "flood", benchmark.flood, 60_000)
    (summary,) = inspect([tmp_path / "flood"])
    assert (summary.receivers, summary.ports, summary.one_way) == ({A: 60_000}, {"tcp/502": 60_000}, True)


def test_inspecting_imports_no_deep_learning_library(capture):
    code = "import sys; from fedlightning import inspect; inspect(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, capture], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "lightning"} & set(modules.split())
