"""Which windows begin with an answer. A victim's answers to a flood look like a flood themselves."""

from collections import deque

import numpy as np

from fedlightning.traffic.capture.packets import ICMP, ICMPV6, SECOND_NS, TCP, TCP_FLAGS

# An `ANSWER` is a SYN-ACK, a reset, an echo reply or an ICMP error. It is `SOLICITED` if its SYN was seen earlier.
REQUEST, ANSWER, SOLICITED = 0, 1, 2
ANSWERING_NS = 180 * SECOND_NS  # Linux repeats a SYN-ACK for a minute, and other stacks for longer
_ICMP_ANSWERS, _ICMPV6_ANSWERS = (0, 3, 11), (129, 1, 3)  # echo reply, unreachable, time exceeded
_SYN, _ACK, _RST = (TCP_FLAGS[name] for name in ("syn", "ack", "rst"))
_MAX_SYNS = 1 << 21


def is_answer(packets: np.ndarray) -> np.ndarray:
    flags, protocol = packets["tcp_flags"], packets["protocol"]
    found = (flags & (_SYN | _ACK) == _SYN | _ACK) | (flags & _RST > 0)
    for number, types in ((ICMP, _ICMP_ANSWERS), (ICMPV6, _ICMPV6_ANSWERS)):
        if (chosen := (protocol == number) & (packets["fragment_offset"] == 0)).any():
            found |= chosen & np.isin(packets["icmp_type"], types)
    return found


class Handshakes:
    """The recent SYNs of one capture."""

    def __init__(self) -> None:
        self._syns: deque[tuple[np.ndarray, np.ndarray]] = deque()  # each one's flow and side, and its time

    def solicited(self, rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """Take the next `WINDOW` rows. Gives the indices of those, among the `asked`, that answer an earlier SYN."""
        opens = (rows["protocol"] == TCP) & (rows["tcp_flags"] & (_SYN | _ACK) == _SYN)
        if opens.any():
            times, count = rows["first_ns"][opens], sum(len(keys) for keys, _ in self._syns)
            while self._syns and (count > _MAX_SYNS or abs(times[0] - self._syns[0][1][-1]) > 2 * ANSWERING_NS):
                count -= len(self._syns.popleft()[0])
            self._syns.append(((rows["flow"] ^ rows["side"])[opens], times))
        answers = np.flatnonzero(asked)
        if not len(answers) or not self._syns:
            return answers[:0]
        keys, times = map(np.concatenate, zip(*self._syns, strict=True))
        wanted, which = np.unique(rows["flow"][answers] ^ (1 - rows["side"][answers]), return_inverse=True)
        places = np.minimum(np.searchsorted(wanted, keys), len(wanted) - 1)
        hit, first_syn_ns = wanted[places] == keys, np.full(len(wanted), np.iinfo(np.int64).max)
        np.minimum.at(first_syn_ns, places[hit], times[hit])
        return answers[first_syn_ns[which] < rows["first_ns"][answers]]
