import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.traffic.capture.packets import NO_PORT, Skip
from tests.traffic import wire
from tests.traffic.wire import decoded, ethernet, frame, ipv4, ipv6, modbus, tcp, udp


def fields(packet, *names):
    return tuple(int(packet[name]) for name in names)


@pytest.mark.parametrize("name", wire.every_wrapping())
def test_every_wrapping_gives_the_innermost_packet(name):
    link_type, data = wire.every_wrapping()[name]
    (packet,) = decoded(data, link_type=link_type)
    assert fields(packet, "skip", "ip_version", "src_low", "dst_low") == (Skip.NONE, 4, 0x0A000001, 0x0A000002)
    assert fields(packet, "protocol", "src_port", "dst_port", "ip_length", "modbus_function") == (6, 40000, 502, 52, 3)


@pytest.mark.parametrize("name", wire.every_wrapping())
def test_a_frame_cut_before_the_tcp_window_is_never_read_as_tcp(name):
    link_type, data = wire.every_wrapping()[name]
    needed = data.index(tcp()[1]) + 16
    packets = decoded(*(data[:size] for size in range(1, needed + 1)), link_type=link_type)
    assert ((packets["skip"] == Skip.NONE) & (packets["protocol"] == 6)).tolist() == [False] * (needed - 1) + [True]


@given(*(st.integers(0, 2**bits - 1) for bits in (16, 16, 32, 32, 12, 16)), st.integers(0, 10), st.integers(0, 99))
def test_tcp_fields(src_port, dst_port, seq, ack, flags, window, option_words, size):
    segment = tcp(src_port, dst_port, seq, ack, flags, window, b"\1" * 4 * option_words, b"\xff" * size)
    for packet in decoded(frame(segment, options=b"\1" * 8) + bytes(6), ethernet(ipv6(wire.options6(segment)))):
        assert fields(packet, "src_port", "dst_port", "tcp_flags", "tcp_window") == (src_port, dst_port, flags, window)
        assert fields(packet, "tcp_sequence", "tcp_acknowledgement") == (seq, ack)
        assert fields(packet, "tcp_header_length", "tcp_payload_length") == (20 + 4 * option_words, size)


def test_lengths_come_from_the_headers_under_a_short_snap_length():
    packets = decoded(frame(tcp(payload=bytes(900))), frame(tcp(payload=bytes(70_000)), length=0), snap=54)
    assert packets["ip_length"].tolist() == [940, 70_040]
    assert packets["tcp_payload_length"].tolist() == [900, 70_000]


def test_an_authentication_header_counts_in_words_of_four_bytes():
    (packet,) = decoded(ethernet(ipv6((51, bytes([17, 4]) + bytes(22) + udp(5, 6)[1]))))
    assert fields(packet, "protocol", "src_port", "dst_port", "udp_length") == (17, 5, 6, 8)


def test_an_icmp_error_is_not_the_packet_that_it_quotes():
    (packet,) = decoded(frame(wire.icmp(3, 1, ipv4(udp())[1])))
    assert fields(packet, "protocol", "icmp_type", "icmp_code", "src_port", "udp_length") == (1, 3, 1, NO_PORT, 0)


@pytest.mark.parametrize(
    ("segment", "expected"),
    [
        (tcp(payload=modbus(513, 255, 16) + modbus()), (6, 513, 255, 16)),
        (tcp(502, 40000, payload=modbus(1, 2, 0x83, b"\2")), (3, 1, 2, 0x83)),
        (tcp(payload=b"GET / HTTP/1.1\r\n\r\n"), (0, 0, 0, 0)),
        (tcp(payload=bytes(12)), (0, 0, 0, 0)),
        (tcp(payload=modbus(protocol=1)), (0, 0, 0, 0)),
        (tcp(payload=modbus(function=0)), (0, 0, 0, 0)),
        (tcp(payload=modbus(data=bytes(253))), (0, 0, 0, 0)),
        (tcp(payload=modbus()[:7]), (0, 0, 0, 0)),
        (tcp(dst_port=80, payload=modbus()), (0, 0, 0, 0)),
        (udp(dst_port=502, payload=modbus()), (0, 0, 0, 0)),
    ],
)
def test_modbus_needs_its_port_and_a_valid_header(segment, expected):
    (packet,) = decoded(frame(segment) + b"\3" * 8)
    assert fields(packet, "modbus_length", "modbus_transaction", "modbus_unit", "modbus_function") == expected


def nested(depth):
    carried = ipv4(udp())
    for _ in range(depth):
        carried = ipv4(wire.gre(carried))
    return ethernet(carried)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (ethernet((0x0806, bytes(28))), Skip.NOT_IP),
        (frame(wire.erspan2(ethernet((0x88B8, bytes(50))))), Skip.NOT_IP),
        (frame()[:10], Skip.TRUNCATED),
        (frame()[:30], Skip.TRUNCATED),
        (frame()[:40], Skip.TRUNCATED),
        (frame(length=19), Skip.MALFORMED),
        (frame((6, bytes(8))), Skip.MALFORMED),
        (ethernet((0x0800, ipv6(udp())[1])), Skip.MALFORMED),
        (ethernet(ipv6((60, bytes(4)))), Skip.MALFORMED),
        (nested(4), Skip.NONE),
        (nested(5), Skip.TUNNEL_TOO_DEEP),
    ],
)
def test_reasons(data, reason):
    assert decoded(data)["skip"].tolist() == [reason]


def test_a_flood_that_hits_the_vxlan_port_stays_udp():
    (packet,) = decoded(frame(udp(5, 4789, b"X" * 100)))
    assert fields(packet, "skip", "protocol", "dst_port") == (Skip.NONE, 17, 4789)


def test_an_unknown_link_type_is_counted_and_named():
    _, reader = wire.read(wire.pcap(wire.spaced([frame()] * 3), link_type=127))
    assert str(reader.tally) == "3 packets = 0 used + 3 skipped (3 unknown_link_type)"
    assert "link type 127 cannot be read" in reader.warnings("radio.pcap")[0]
