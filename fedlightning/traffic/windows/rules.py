"""Rules that label packets by address, protocol, port and time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from ipaddress import IPv4Network, IPv6Network
from typing import Literal

import numpy as np

from fedlightning.traffic.capture.packets import EPOCH, protocol_name, timestamps_ns

IGNORE = "ignore"

Network = IPv4Network | IPv6Network


@dataclass(frozen=True)
class Rule:
    """A label for the packets that meet every condition given.

    Attributes:
        label: `benign`, `ignore` or an attack type.
        source: the sender is in one of these networks.
        destination: the receiver is in one of these networks.
        between: one end is in the first network and the other in the second.
        protocol: the IP protocol number; `packets.PROTOCOLS` has the usual ones by name.
        port: the TCP or UDP port of either end.
        start: the first instant that matches, with a time zone.
        end: the first instant that no longer matches, with a time zone.
    """

    label: str
    source: tuple[Network, ...] = ()
    destination: tuple[Network, ...] = ()
    between: tuple[Network, Network] | None = None
    protocol: int | None = None
    port: int | None = None
    start: datetime | None = None
    end: datetime | None = None

    def matches(self, packets: np.ndarray) -> np.ndarray:
        """A mask over `PACKET` records."""
        mask = np.ones(len(packets), bool)
        if self.start is not None:
            mask &= timestamps_ns(packets) >= _epoch_ns(self.start)
        if self.end is not None:
            mask &= timestamps_ns(packets) < _epoch_ns(self.end)
        if self.protocol is not None:
            mask &= packets["protocol"] == self.protocol
        if self.port is not None:
            mask &= (packets["src_port"] == self.port) | (packets["dst_port"] == self.port)
        if not mask.any():  # most rules of a timetable end here
            return mask
        if self.source:
            mask &= _within(packets, "src", self.source)
        if self.destination:
            mask &= _within(packets, "dst", self.destination)
        if self.between is not None:
            one, other = self.between[:1], self.between[1:]
            forth = _within(packets, "src", one) & _within(packets, "dst", other)
            mask &= forth | _within(packets, "src", other) & _within(packets, "dst", one)
        return mask

    def __str__(self) -> str:
        conditions = {
            "from": " or ".join(map(_network_text, self.source)),
            "to": " or ".join(map(_network_text, self.destination)),
            "between": " and ".join(map(_network_text, self.between or ())),
            "protocol": "" if self.protocol is None else protocol_name(self.protocol),
            "port": "" if self.port is None else str(self.port),
            "start": self.start.isoformat() if self.start else "",
            "end": self.end.isoformat() if self.end else "",
        }
        return ", ".join([self.label, *(f"{key} {value}" for key, value in conditions.items() if value)])


def first_match(rules: Sequence[Rule], packets: np.ndarray) -> np.ndarray:
    """The index of each packet's first matching rule, or `len(rules)` where none matches."""
    matched = np.full(len(packets), len(rules))
    for index in reversed(range(len(rules))):
        matched[rules[index].matches(packets)] = index
    return matched


def _within(packets: np.ndarray, end: Literal["src", "dst"], networks: Sequence[Network]) -> np.ndarray:
    mask = np.zeros(len(packets), bool)
    for network in networks:
        high, low = divmod(int(network.network_address), 1 << 64)
        high_mask, low_mask = divmod(int(network.netmask), 1 << 64)
        inside = (packets["ip_version"] == network.version) & (packets[f"{end}_low"] & low_mask == low)
        if high_mask:
            inside &= packets[f"{end}_high"] & high_mask == high
        mask |= inside
    return mask


def _epoch_ns(instant: datetime) -> int:
    return (instant - EPOCH) // timedelta(microseconds=1) * 1000


def _network_text(network: Network) -> str:
    return str(network.network_address if network.num_addresses == 1 else network)
