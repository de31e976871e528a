import bz2
import gzip
import lzma
import struct
from fractions import Fraction

import lz4.frame
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.errors import UserError
from fedlightning.traffic.capture.packets import Skip, timestamps_ns
from tests.traffic import wire
from tests.traffic.wire import SECOND, T0

RECORDS = [(T0 + 1_234_000 * n, wire.frame(wire.udp(1000 + n, payload=bytes(n)))) for n in range(30)]
PACKERS = [gzip.compress, bz2.compress, lzma.compress, zstandard.compress, lz4.frame.compress]
FILES = {
    "pcap, microseconds": wire.pcap(RECORDS, magic=0xA1B2C3D4),
    "pcap, big-endian": wire.pcap(RECORDS, order=">", magic=0xA1B2C3D4),
    "pcap, nanoseconds": wire.pcap(RECORDS),
    "pcap, nanoseconds, big-endian": wire.pcap(RECORDS, order=">"),
    "pcap, modified": wire.pcap(RECORDS, magic=0xA1B2CD34),
    "pcap, checksum bits in the link type": wire.pcap(RECORDS, link_type=0x24000001),
    "pcapng": wire.pcapng(RECORDS),
    "pcapng, sections of either byte order": wire.pcapng(RECORDS[:9], ">") + wire.pcapng(RECORDS[9:]),
}


def assert_holds(packets, records):
    assert timestamps_ns(packets).tolist() == [time for time, _ in records]
    assert packets["src_port"].tolist() == list(range(1000, 1000 + len(records)))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("chunk", [1, 7, 100, 1 << 20])
def test_every_container_in_chunks_of_any_size(name, chunk):
    packets, reader = wire.read(FILES[name], chunk)
    assert_holds(packets, RECORDS)
    assert not any("whole packets" in line for line in reader.warnings("x"))


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("chunk", [1, 1 << 20])
def test_compression_is_known_by_content_and_may_have_several_members(pack, chunk):
    data = FILES["pcapng"]
    packets, reader = wire.read(pack(data[:501]) + pack(data[501:]), chunk)
    assert_holds(packets, RECORDS)
    assert not any("whole packets" in line for line in reader.warnings("x"))


@pytest.mark.parametrize("pack", PACKERS)
def test_a_cut_off_archive_keeps_what_unpacks_even_if_that_ends_with_a_whole_packet(pack):
    start = wire.pcap(RECORDS[:20])
    packets, reader = wire.read(pack(start) + pack(wire.pcap(RECORDS)[len(start) :])[:11])
    assert_holds(packets, RECORDS[:20])
    assert reader.warnings("x")[0] == "test.pcap is cut off after 20 whole packets; those are kept."


def test_a_failed_checksum_is_reported():
    packed = bytearray(gzip.compress(FILES["pcapng"]))
    packed[-6] ^= 1
    assert "damaged compressed data" in wire.read(bytes(packed))[1].warnings("x")[0]


@given(st.sampled_from([wire.pcap, wire.pcapng]), st.integers(0, 29), st.integers(1, 57), st.integers(1, 300))
def test_a_cut_off_file_keeps_its_whole_packets_and_warns_once(write, whole, more_bytes, chunk):
    packets, reader = wire.read(write(RECORDS)[: len(write(RECORDS[:whole])) + more_bytes], chunk)
    assert_holds(packets, RECORDS[:whole])
    expected = f"test.pcap is cut off after {whole} whole packets; those are kept."
    assert [line for line in reader.warnings("x") if "one-way" not in line] == [expected]


@pytest.mark.parametrize(
    ("write", "damage"),
    [
        (wire.pcap, bytes(4096)),
        (wire.pcap, struct.pack("<4I", 1, 0, 2**20 + 1, 60)),
        (wire.pcapng, bytes(4096)),
        (wire.pcapng, struct.pack("<III", 6, 2**31, 0)),
        (wire.pcapng, wire.packet_block(0, bytes(60))[:-1] + b"\1"),
        (wire.pcapng, wire.packet_block(0, bytes(60), index=1)),
        (wire.pcapng, wire.block(6, struct.pack("<5I", 0, 0, 0, 99, 99))),
        (wire.pcapng, wire.block(1, b"")),
        (wire.pcapng, wire.interface(resolution=100)),
        (wire.pcapng, wire.interface() * 4096),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_damage_at_the_end_is_reported_once(write, damage):
    packets, reader = wire.read(write(RECORDS[:5]) + damage)
    assert_holds(packets, RECORDS[:5])
    assert reader.damage == ["test.pcap is damaged after 5 whole packets; what can be read before and after is kept."]
    assert reader.warnings("x")[0] == reader.damage[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"ab", "not a pcap"),
        (b"time,src,dst\n", "not a pcap"),
        (gzip.compress(b"text", mtime=0), "not a pcap"),
    ],
)
def test_other_files_are_refused(data, message):
    with pytest.raises(UserError, match=f"test.pcap .*{message}"):
        wire.read(data)


@given(
    st.sampled_from([0, 3, 6, 9, 0x80, 0x8A, 0xA0]), st.integers(-1000, 1000), st.integers(1000, 2**32 - 1), st.data()
)
def test_each_interface_has_its_own_clock(resolution, offset, seconds, data):
    per_second = 2 ** (resolution - 0x80) if resolution >= 0x80 else 10**resolution
    ticks = seconds * per_second + data.draw(st.integers(0, per_second - 1))
    file = wire.section() + wire.interface() + wire.interface(101, resolution, offset)
    file += wire.packet_block(ticks, wire.ipv4(wire.udp())[1], index=1) + wire.packet_block(5, wire.frame())
    packets, _ = wire.read(file)
    assert timestamps_ns(packets).tolist() == [int(Fraction(ticks, per_second) * SECOND) + offset * SECOND, 5000]
    assert packets["protocol"].tolist() == [17, 6]


@pytest.mark.parametrize(("resolution", "ticks"), [(12, 2_500_000_000_999), (0x80 + 40, 5 << 39)])
def test_clocks_finer_than_nanoseconds(resolution, ticks):
    file = wire.section() + wire.interface(resolution=resolution) + wire.packet_block(ticks, wire.frame())
    assert wire.read(file)[0]["time_ns"].tolist() == [2_500_000_000]


def test_a_time_out_of_range_skips_its_packet_only():
    file = wire.pcapng([(2**64 - 1, wire.frame()), (T0, wire.frame())])
    assert wire.read(file)[0]["skip"].tolist() == [Skip.BAD_TIME, Skip.NONE]


@pytest.mark.parametrize("chunk", [5, 1000])
def test_simple_old_and_unknown_blocks(chunk):
    (_, first), (_, second), (_, third) = RECORDS[:3]
    file = wire.pcapng(RECORDS[:1]) + wire.block(0xBAD, b"custom")
    file += wire.block(3, struct.pack("<I", len(second)) + second)
    file += wire.block(2, struct.pack("<HH4I", 0, 9, *divmod(T0 + 1, 2**32), len(third), len(third)) + third)
    packets, reader = wire.read(file, chunk)
    assert (packets["skip"][1], reader.tally.packets) == (Skip.NO_PACKET, 3)
    assert_holds(packets[[0, 2, 3]], [(T0, first), (T0, second), (T0 + 1, third)])


def test_damage_is_known_while_reading_and_a_cut_off_end_is_none():
    reader = wire.CaptureReader()
    batches = reader.read(wire.Trickle(wire.pcap(RECORDS) + bytes(64), 1 << 20), "test.pcap")
    assert [(len(batch), len(reader.damage)) for batch in batches] == [(30, 0), (0, 1)]
    assert wire.read(wire.pcap(RECORDS)[:-1])[1].damage == []


def test_unreadable_packets_are_counted_apart_from_harmless_ones():
    arp, cut = wire.ethernet((0x0806, bytes(28))), wire.frame()[:20]
    tally = wire.read(wire.pcap(wire.spaced([arp, cut, cut, wire.frame()])))[1].tally
    assert (tally.packets, tally.used, tally.unreadable) == (4, 1, 2)
