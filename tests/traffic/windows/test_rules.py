from datetime import datetime
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.traffic.windows.rules import Rule, first_match
from tests.traffic import wire
from tests.traffic.wire import A, B, C, ethernet, frame, ipv6, tcp, udp


@pytest.fixture(scope="module")
def packets():
    replies = frame(tcp(502, 40000), src=B, dst=A)
    return wire.decoded(frame(tcp()), replies, frame(udp(53), src=C), frame(wire.icmp()), ethernet(ipv6(udp())))


def networks(*texts):
    return tuple(map(ip_network, texts))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"source": networks(A)}, [0, 3]),
        ({"source": networks(B, "10.0.1.0/24")}, [1, 2]),
        ({"destination": networks("0.0.0.0/0")}, [0, 1, 2, 3]),
        ({"destination": networks("::/0")}, [4]),
        ({"between": networks(B, A)}, [0, 1, 3]),
        ({"between": networks("10.0.0.0/24", "10.0.0.0/24")}, [0, 1, 3]),
        ({"port": 502}, [0, 1]),
        ({"port": 0}, []),
        ({"protocol": 17, "destination": networks(B)}, [2]),
        ({"start": datetime.fromisoformat("2023-11-14T22:13:20.004Z")}, [2, 3, 4]),
        ({"end": datetime.fromisoformat("2023-11-14T19:13:20.004-03:00")}, [0, 1]),
        (
            {"start": datetime.fromisoformat("0001-01-01T00:00Z"), "end": datetime.fromisoformat("9999-01-01T00:00Z")},
            [0, 1, 2, 3, 4],
        ),
    ],
)
def test_conditions(packets, conditions, expected):
    assert Rule("attack", **conditions).matches(packets).nonzero()[0].tolist() == expected


def test_the_first_match_wins(packets):
    rules = [Rule("a", protocol=1), Rule("b", source=networks(A)), Rule("c", port=502)]
    assert first_match(rules, packets).tolist() == [1, 2, 3, 0, 3]


@given(st.ip_addresses(), st.data())
def test_networks_hold_what_ipaddress_says_they_hold(address, data):
    bits = address.max_prefixlen
    network = ip_network((address, data.draw(st.integers(0, bits))), strict=False)
    neighbours = [address, *(type(address)(int(address) ^ 1 << bit) for bit in range(bits))]
    ip = wire.ipv4 if address.version == 4 else ipv6
    packets = wire.decoded(*(ethernet(ip(udp(), src=str(neighbour))) for neighbour in neighbours))
    expected = [ip_address(neighbour) in network for neighbour in neighbours]
    assert Rule("attack", source=(network,)).matches(packets).tolist() == expected
