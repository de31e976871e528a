import pytest

from fedlightning.traffic.capture.packets import NO_PORT, Skip
from tests.traffic import wire
from tests.traffic.wire import MILLISECOND, SECOND, T0, A, B, C, decoded, ethernet, frame, ipv4, ipv6, tcp, udp, vlan

USED, COPY = Skip.NONE, Skip.DUPLICATE


def outcomes(*records):
    return wire.read(wire.pcap([(T0 + time, data) for time, data in records]))[0]["skip"].tolist()


def test_one_copy_within_a_millisecond_is_skipped():
    assert outcomes((0, frame()), (5, frame(udp())), (MILLISECOND, frame())) == [USED, USED, COPY]
    assert outcomes((0, frame()), (MILLISECOND + 1, frame())) == [USED, USED]


def test_a_flood_of_identical_packets_survives():
    assert outcomes(*((time, frame()) for time in range(100))) == [USED, COPY] * 50


def test_copies_are_judged_by_the_whole_inner_packet():
    first, other = (frame(udp(payload=bytes(1400) + last)) for last in (b"a", b"b"))
    mirrored = [frame(wire.erspan2(data, sequence=n), ident=n) for n, data in enumerate([first, other, first])]
    assert outcomes(*enumerate(mirrored)) == [USED, USED, COPY]


def test_a_flow_is_a_bidirectional_5_tuple_within_its_vlans_and_tunnel():
    def both_ways(wrap):
        return [wrap(ipv4(tcp(1, 2), A, B)), wrap(ipv4(tcp(2, 1), B, A))]

    wrappings = [
        ethernet,
        lambda ip: ethernet(vlan(ip, 5)),
        lambda ip: ethernet(vlan(ip, 6)),
        lambda ip: ethernet(vlan(vlan(ip, 5), 6)),
        lambda ip: ethernet(vlan(vlan(ip, 6), 5)),
        lambda ip: frame(wire.vxlan(ethernet(ip), 5)),
        lambda ip: frame(wire.vxlan(ethernet(ip), 6)),
        lambda ip: frame(wire.gre(ip, key=7)),
        lambda ip: frame(wire.erspan2(ethernet(ip), session=8)),
        lambda ip: frame(wire.erspan3(ethernet(ip), session=9)),
    ]
    packets = decoded(*(data for wrap in wrappings for data in both_ways(wrap)))
    assert (packets["flow"][::2] == packets["flow"][1::2]).all()
    assert (packets["side"][::2] != packets["side"][1::2]).all()
    others = decoded(frame(tcp(2, 1)), frame(udp(1, 2)), frame(tcp(1, 2), src=C), frame(tcp(1, 3)))
    assert len({*packets["flow"], *others["flow"]}) == len(wrappings) + 4


def test_priorities_and_mpls_labels_do_not_split_a_flow():
    ip = ipv4(tcp())
    packets = decoded(ethernet(ip), ethernet(vlan(ip, 0, priority=6)), ethernet(wire.mpls(ip[1], 77)))
    assert len(set(packets["flow"])) == 1


@pytest.mark.parametrize(
    "piece",
    [
        lambda carried, ident, offset: frame(carried, ident=ident, offset=offset, flags=offset == 0),
        lambda carried, ident, offset: ethernet(ipv6(wire.fragment6(carried, ident, offset, more=offset == 0))),
    ],
)
def test_a_later_fragment_takes_its_first_fragments_ports(piece):
    rest = (17, b"\xff" * 16)
    packets = decoded(piece(rest, 1, 16), piece(udp(53, 9, bytes(8)), 1, 0), piece(rest, 1, 32), piece(rest, 2, 16))
    assert packets["src_port"].tolist() == [NO_PORT, 53, 53, NO_PORT]
    assert packets["udp_length"].tolist() == [0, 16, 0, 0]
    assert packets["flow"][1] == packets["flow"][2] != packets["flow"][3]


def test_a_first_fragment_is_forgotten_after_30_seconds():
    first, later = frame(udp(53), flags=1), frame((17, bytes(8)), offset=8)
    packets, _ = wire.read(wire.pcap([(T0, first), (T0 + 30 * SECOND, later), (T0 + 31 * SECOND, later)]))
    assert packets["src_port"].tolist() == [53, 53, NO_PORT]


def test_a_fragmented_tunnel_packet_counts_once():
    protocol, whole = wire.erspan2(frame(tcp(payload=bytes(1460))))
    packets = decoded(frame((protocol, whole[:1480]), flags=1), frame((protocol, whole[1480:]), offset=1480))
    assert packets["skip"].tolist() == [USED, Skip.TUNNEL_FRAGMENT]
    assert (packets["ip_length"][0], packets["ip_flags"][0]) == (1500, 0)


def test_a_capture_without_any_reply_is_one_way():
    requests = [frame(tcp(1, 2)), frame(tcp(1, 2)), frame(tcp(3, 1), src=B, dst=A)]
    assert "tap.pcap is one-way" in wire.read(wire.pcap(wire.spaced(requests)))[1].warnings("tap.pcap")[0]
    answered = [*requests, frame(tcp(2, 1), src=B, dst=A), frame(udp())]
    assert wire.read(wire.pcap(wire.spaced(answered)))[1].warnings("tap.pcap") == []
