"""Which windows begin with an answer. A victim's answers to a flood look like a flood themselves."""

from typing import Any

import numpy as np

from fedlightning.detection.verdicts import Verdicts
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, SECOND_NS, TCP, TCP_FLAGS

# An `ANSWER` is a SYN-ACK, a reset, an echo reply or an ICMP error. It is `SOLICITED` if its SYN was seen.
REQUEST, ANSWER, SOLICITED = 0, 1, 2
ANSWERING_NS = 180 * SECOND_NS  # Linux repeats a SYN-ACK for a minute, and other stacks for longer
FIN, SYN, ACK, RST = (TCP_FLAGS[name] for name in ("fin", "syn", "ack", "rst"))
_ICMP_ANSWERS, _ICMPV6_ANSWERS = (0, 3, 11), (129, 1, 3)  # echo reply, unreachable, time exceeded
_SYN_PLACES = 1 << 20


def is_answer(protocol: np.ndarray, flags: np.ndarray, icmp_type: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """By these fields of packets."""
    found = (flags & (SYN | ACK) == SYN | ACK) | (flags & RST > 0)
    for number, types in ((ICMP, _ICMP_ANSWERS), (ICMPV6, _ICMPV6_ANSWERS)):
        if (chosen := protocol == number).any():
            found |= chosen & (offset == 0) & np.isin(icmp_type, types)
    return found


def opens_connection(windows: Any) -> np.ndarray:
    """Which windows begin with a SYN."""
    return windows["tcp_flags"] & (SYN | ACK) == SYN


def talks(windows: Verdicts) -> np.ndarray:
    """In which windows both ends have sent data over TCP."""
    return windows["sends"] & windows["gets"] & (windows["protocol"] == TCP)


class Handshakes:
    """The recent SYNs of one capture, in a table of fixed size where a new one may push out another."""

    def __init__(self) -> None:
        self._keys, self._times_ns = np.zeros(_SYN_PLACES, np.uint64), np.zeros(_SYN_PLACES, np.int64)

    def solicited(self, windows: Verdicts, asked: np.ndarray) -> np.ndarray:
        """Take the next windows. Gives the indices of those, among the `asked`, that answer a recent SYN."""
        opens = np.flatnonzero(opens_connection(windows))
        if len(opens):
            keys = windows["sender"][opens]
            places = (keys & np.uint64(_SYN_PLACES - 1)).view(np.int64)
            self._keys[places], self._times_ns[places] = keys, windows["first_ns"][opens]
        answers = np.flatnonzero(asked)
        keys = windows["sender"][answers] ^ np.uint64(1)
        places = (keys & np.uint64(_SYN_PLACES - 1)).view(np.int64)
        delay_ns = windows.column("first_ns", answers) - self._times_ns[places]
        return answers[(self._keys[places] == keys) & (abs(delay_ns) <= 2 * ANSWERING_NS)]
