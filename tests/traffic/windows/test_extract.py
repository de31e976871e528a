import gzip
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import captures as benchmark
from fedlightning.errors import UserError
from fedlightning.traffic.capture.inspection import inspect
from fedlightning.traffic.windows import extract as module
from fedlightning.traffic.windows.extract import Caps, Capture, WindowSettings, extract, missed_rules
from fedlightning.traffic.windows.rules import Rule
from tests.traffic import wire
from tests.traffic.windows import reference
from tests.traffic.wire import MILLISECOND, SECOND, T0

UNCAPPED = Caps(None, None, None)
RULES = (Rule("ignore", protocol=1), Rule("udp_flood", protocol=17))


def windows_of(folder, files, caps=UNCAPPED, rules=RULES, seed=0):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return extract(Capture(tuple(folder / name for name in files), "benign", rules), WindowSettings(), caps, seed)


def content(dataset):
    return dataset.x.tolist(), dataset.label.codes.tolist(), dataset.length.tolist(), dataset.group.tolist()


def test_a_small_capture_in_full(tmp_path):
    request = wire.frame(wire.tcp(seq=2**32 - 2, ack=70, payload=wire.modbus()), flags=2)
    reply = wire.frame(wire.tcp(502, 40000, seq=70, ack=10, window=5), src=wire.B, dst=wire.A)
    others = [wire.frame(wire.icmp()), wire.frame(wire.udp()), wire.ethernet((0x0806, bytes(28)))]
    dataset = windows_of(tmp_path, {"a.pcap": wire.pcap(wire.spaced([request, reply, *others]))})
    assert dataset.x.shape == (2, 10, 20) and dataset.x.dtype == np.float32
    assert dataset.x[0, 0].tolist() == [0, 0, 52, 2, 0, 6, 12, 20, 16, 1000, 0, 0, 0, 0, 0, 6, 7, 0, 1, 3]
    assert dataset.x[0, 1].tolist() == [2, 1, 40, 0, 0, 6, 0, 20, 16, 5, 0, 12, 0, 0, 0, 0, 0, 0, 0, 0]
    assert not dataset.x[0, 2:].any()
    assert dataset.length.tolist() == [2, 1]
    assert (dataset.label.names, dataset.label.codes.tolist()) == (("benign", "udp_flood"), [0, 1])
    assert dataset.details == (
        "a.pcap: 5 packets = 4 used + 1 skipped (1 not_ip)",
        "a.pcap: rule 1 (ignore, protocol icmp): 1 packets",
        "a.pcap: rule 2 (udp_flood, protocol udp): 1 packets",
        "a.pcap: no rule (benign): 2 packets",
        "a.pcap: benign: 1 windows found, 1 kept",
        "a.pcap: udp_flood: 1 windows found, 1 kept",
    )
    assert dataset.warnings == ()


@given(reference.traffic(steps=(MILLISECOND + 1, SECOND, 7 * SECOND)), st.lists(st.integers(0, 160), max_size=3))
def test_doubling_and_rotating_change_nothing(tmp_path_factory, traffic, cuts):
    folder, caps = tmp_path_factory.mktemp("rotation"), Caps(3, 4, 2)
    records = [(time, packet.frame()) for time, packet in traffic]
    doubled = [record for record in records for _ in range(2)]
    parts = [doubled[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    files = {
        f"part{8 + n}": gzip.compress(wire.pcapng(part)) if n % 2 else wire.pcap(part) for n, part in enumerate(parts)
    }
    whole = windows_of(folder, {"whole": wire.pcap(records)}, caps)
    assert content(windows_of(folder, dict(reversed(files.items())), caps)) == content(whole)


def test_rotated_files_go_by_time_and_share_fragments(tmp_path):
    first, later = wire.frame(wire.udp(53), flags=1), wire.frame((17, bytes(8)), offset=8)
    dataset = windows_of(tmp_path, {"a": wire.pcap([(T0 + 5, later)]), "b": wire.pcap([(T0, first)])})
    assert dataset.length.tolist() == [2]


def test_caps_hold_per_label_and_flow_and_the_seed_draws_the_sample(tmp_path):
    floods = [wire.frame(wire.udp(port, target)) for target in (1, 2) for port in range(100, 140)]
    polls = [(T0 + 10 * SECOND * slot, wire.frame(wire.tcp(port))) for slot in range(1, 30) for port in (7, 8)]
    files = {"a": wire.pcap(wire.spaced(floods) + polls)}
    rules = (Rule("one", port=1), Rule("two", port=2))
    first, again, other = (windows_of(tmp_path, files, Caps(5, 50, 20), rules, seed) for seed in (1, 1, 2))
    assert np.bincount(first.label.codes).tolist() == [40, 5, 5]
    assert content(first) == content(again)
    assert set(first.group) != set(other.group)
    assert np.bincount(windows_of(tmp_path, files, Caps(None, 7, 20), rules).label.codes).tolist() == [7, 40, 40]


def test_the_cache_serves_until_the_file_changes(tmp_path, monkeypatch):
    path = tmp_path / "a"
    arguments = Capture((path,), "benign"), WindowSettings(), Caps(), 0
    path.write_bytes(wire.pcap([(T0, wire.frame(wire.tcp(window=1)))]))
    first = extract(*arguments)
    with monkeypatch.context() as patch:
        patch.delattr(module, "CaptureReader")
        assert content(extract(*arguments)) == content(first)
    path.write_bytes(wire.pcap([(T0, wire.frame(wire.udp()))]))
    assert content(extract(*arguments)) != content(first)


def test_a_rule_that_misses_is_no_error_here(tmp_path):
    dataset = windows_of(tmp_path, {"a": wire.pcap([(T0, wire.frame(wire.icmp()))])})
    assert dataset.x.shape == (0, 10, 20)
    assert missed_rules(Capture((tmp_path / "a",), "benign", RULES), dataset) == {1}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WindowSettings(packets=0), "window.packets is 0"),
        (lambda: WindowSettings(slot_seconds=float("nan")), "window.slot_seconds is nan"),
        (lambda: Caps(flow=0), "caps.flow is 0"),
    ],
)
def test_impossible_settings_are_named(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"gone\.pcap is not a file"):
        extract(Capture((tmp_path / "gone.pcap",), "benign"), WindowSettings(), Caps(), 0)


def test_memory_does_not_grow_with_a_flood_of_new_flows(tmp_path):
    peaks = []
    for packets in 1000, 150_000, 600_000:  # the first loads the machine code
        benchmark.write_capture(tmp_path / "flood", benchmark.flood, packets)
        tracemalloc.start()
        dataset = extract(Capture((tmp_path / "flood",), "attack"), WindowSettings(slot_seconds=1), Caps(), 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert dataset.details[-1] == f"flood: attack: {packets:,} windows found, 500 kept"
    assert peaks[2] < 1.25 * peaks[1]


def test_modbus_is_read_on_the_ports_that_are_set(tmp_path):
    path = tmp_path / "gateway.pcap"
    path.write_bytes(
        wire.pcap(wire.spaced(wire.frame(wire.tcp(dst_port=port, payload=wire.modbus())) for port in (502, 5020)))
    )
    for window, functions in (WindowSettings(), [3, 0]), (WindowSettings(modbus_ports=[5020]), [0, 3]):
        assert extract(Capture((path,), "benign"), window, Caps(), 0).x[:, 0, -1].tolist() == functions
    assert [inspect([path], modbus_ports=ports)[0].modbus for ports in ([502], [502, 5020])] == [1, 2]
    for wrong in [0], [65536], ["502"], 502:
        with pytest.raises(UserError, match=r"window\.modbus_ports is"):
            WindowSettings(modbus_ports=wrong)
