import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.traffic.capture.packets import NO_PORT, Skip, is_group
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
def test_a_frame_is_read_as_tcp_once_its_ports_are_captured(name):
    link_type, data = wire.every_wrapping()[name]
    needed = data.index(tcp()[1]) + 4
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


def test_the_fields_before_a_short_snap_length_are_used():
    (syn,) = decoded(frame(tcp(flags=wire.SYN, payload=bytes(7))), snap=48)
    assert fields(syn, "skip", "dst_port", "tcp_flags", "tcp_payload_length", "tcp_window") == (0, 502, wire.SYN, 7, 0)
    datagram, ping = decoded(frame(udp(payload=bytes(90))), frame(wire.icmp()), snap=38)
    assert fields(datagram, "skip", "dst_port", "udp_length") == (Skip.NONE, 9999, 98)
    assert fields(ping, "skip", "icmp_type") == (Skip.NONE, 8)


def to_every_host(carried):
    return b"\xff" * 6 + ethernet(carried)[6:]


def to(address):
    return ipv4(udp(), dst=address)


@pytest.mark.parametrize(
    ("link_type", "data", "expected"),
    [
        (1, ethernet(to("10.0.0.255")), False),
        (1, to_every_host(to("10.0.0.255")), True),
        (1, to_every_host(to("10.0.0.63")), True),
        (1, to_every_host(to("10.0.0.5")), False),
        (1, frame(wire.vxlan(to_every_host(to("10.0.0.255")))), True),
        (1, to_every_host(ipv4(wire.gre(to("10.0.0.255")))), False),
        (113, struct.pack(">HHH8xH", 0, 1, 6, 0x0800) + to("10.0.0.255")[1], False),
        (113, struct.pack(">HHH8xH", 1, 1, 6, 0x0800) + to("10.0.0.255")[1], True),
        (276, struct.pack(">HHIHBB8x", 0x0800, 0, 1, 1, 1, 6) + to("10.0.0.255")[1], True),
        (101, to("10.0.0.255")[1], False),
        (101, to("255.255.255.255")[1], True),
        (101, to("239.1.1.1")[1], True),
        (101, ipv6(udp(), dst="ff02::1")[1], True),
    ],
    ids=lambda value: "frame" if isinstance(value, bytes) else None,
)
def test_the_frame_says_whether_an_address_is_a_subnets_broadcast(link_type, data, expected):
    assert is_group(decoded(data, link_type=link_type)).tolist() == [expected]


def test_ip_behind_an_unknown_header_is_unreadable_and_not_harmless():
    hidden = wire.tag(ipv4(tcp()), 0x1234, bytes(10))
    frames = [hidden, (0x88E5, b"\xaa" * 60), (0x1234, bytes(60)), (0x88B8, hidden[1])]
    assert decoded(*map(ethernet, frames))["skip"].tolist() == [Skip.UNKNOWN_ENCAPSULATION] * 2 + [Skip.NOT_IP] * 2


def test_other_traffic_to_the_tzsp_port_stays_udp():
    packets = decoded(frame(udp(5, 37008, bytes(80))), frame(udp(5, 37008, b"\1\0\0\1" + bytes(80))))
    assert [fields(packet, "skip", "dst_port") for packet in packets] == [(Skip.NONE, 37008)] * 2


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
        (frame()[:37], Skip.TRUNCATED),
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
