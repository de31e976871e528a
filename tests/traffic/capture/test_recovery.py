"""Reading goes on after a restart of the capturing program, and after damage."""

import itertools
import random
import struct
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.errors import UserError
from fedlightning.traffic.capture.reader import CaptureReader
from tests.traffic import wire
from tests.traffic.capture.test_containers import PACKERS, RECORDS

PORTS = list(range(1000, 1030))
WRITERS = [
    wire.pcap,
    partial(wire.pcap, order=">", magic=0xA1B2C3D4),
    partial(wire.pcap, magic=0xA1B2CD34),
    lambda records: wire.pcap([(time, frame[14:]) for time, frame in records], link_type=101),
    wire.pcapng,
    partial(wire.pcapng, order=">"),
]
CHUNKS = st.sampled_from([1, 50, 1 << 20])


def ports(packets):
    return packets["src_port"].tolist()


@pytest.mark.parametrize("chunk", [3, 1 << 20])
def test_a_restart_in_any_format_loses_nothing_and_is_no_fault(chunk):
    for first, second in itertools.product(WRITERS, repeat=2):
        packets, reader = wire.read(first(RECORDS[:9]) + second([]) + second(RECORDS[9:]), chunk)
        assert ports(packets) == PORTS
        assert not any("whole packets" in line for line in reader.warnings("x"))


@given(st.sampled_from(WRITERS), st.sampled_from(WRITERS), st.integers(1, 50), CHUNKS)
def test_a_restart_within_a_record_loses_that_record_only_and_is_no_damage(first, second, missing, chunk):
    packets, reader = wire.read(first(RECORDS[:10])[:-missing] + second(RECORDS[10:]), chunk)
    assert (ports(packets)[:9], ports(packets)[-20:]) == (PORTS[:9], PORTS[10:])
    assert len(packets) <= 31
    assert reader.damage == []
    assert "is cut off" in reader.warnings("x")[0]


@given(st.sampled_from(WRITERS), st.integers(0, 2**32), st.sampled_from([1, 4, 16, 1000]), CHUNKS)
def test_junk_between_records_is_reported_once_and_passed(write, seed, size, chunk):
    cut, data = len(write(RECORDS[:10])), write(RECORDS)
    packets, reader = wire.read(data[:cut] + random.Random(seed).randbytes(size) + data[cut:], chunk)
    assert ports(packets) == PORTS
    assert len(reader.damage) == 1


@pytest.mark.parametrize(("write", "length_at"), [(wire.pcap, 8), (wire.pcapng, 4)])
@pytest.mark.parametrize("length", [12, 5000, 100_000, 1 << 23, 2**32 - 1])
def test_a_wrong_length_does_not_swallow_the_rest(write, length_at, length):
    data = bytearray(write(RECORDS))
    struct.pack_into("<I", data, len(write(RECORDS[:10])) + length_at, length)
    packets, reader = wire.read(bytes(data))
    assert [port for port in ports(packets) if port > 0] == PORTS[:10] + PORTS[11:]
    assert len(reader.damage) == 1


@pytest.mark.parametrize("write", WRITERS)
def test_four_lost_bytes_do_not_shift_every_later_record(write):
    cut, data = len(write(RECORDS[:10])), write(RECORDS)
    packets, reader = wire.read(data[: cut - 8] + data[cut - 4 :])
    assert ports(packets)[-19:] == PORTS[11:]
    assert len(reader.damage) == 1


@pytest.mark.parametrize("pack", PACKERS)
def test_after_damaged_compression_the_next_member_is_read(pack):
    damaged = bytearray(pack(wire.pcap(RECORDS[10:20])))
    damaged[4:24] = b"\xff" * 20
    packets, reader = wire.read(pack(wire.pcap(RECORDS[:10])) + bytes(damaged) + pack(wire.pcap(RECORDS[20:])))
    assert ports(packets) == PORTS[:10] + PORTS[20:]
    assert len(reader.damage) == 1


def test_a_rotation_is_read_past_a_file_that_is_no_capture(tmp_path):
    contents = [b"junk" * 9, wire.pcap(RECORDS[:9]), b"", wire.pcap(RECORDS[9:])]
    paths = [tmp_path / str(number) for number in range(4)]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    reader = CaptureReader()
    assert [port for batch in reader.read_files(paths) for port in ports(batch)] == PORTS
    assert reader.damage == [f"{paths[0]} is not a pcap or pcapng capture, and is left out."]
    with pytest.raises(UserError, match="is empty"):
        list(CaptureReader().read_files(paths[::2]))
