"""Floods that are spread over a subnet, so thinly that no single host's share looks like one."""

import numpy as np

from fedlightning.detection.answers import ACK, REQUEST, SOLICITED, SYN, opens_connection
from fedlightning.detection.evidence import QUIET_NS, Evidence, slots_in
from fedlightning.detection.services import subnets
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, RecentSums
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, TCP

SUBNET_BITS = 16
# Within `QUIET_NS`, so many flows that come to nothing are a flood; fewer, if a baseline knows the usual ones.
FLOWS, FLOWS_OF_STRANGERS = 1000, 300
_LEAST_HOSTS, _LARGEST_SHARE = 8, 0.2
_KEEPING_FLOWS, _FEW_PACKETS, _PINGS_A_FLOW = 20, 10, 5


class SubnetFloods:
    """Finds them in one capture."""

    def __init__(self, slot_ns: int) -> None:
        self.evidence, self._recent = Evidence(slot_ns), RecentSums(slots_in(QUIET_NS, slot_ns))

    def sift(
        self, windows: Verdicts, flagged: np.ndarray, has_baseline: bool
    ) -> tuple[Verdicts, np.ndarray, np.ndarray]:
        """Take whole slots, in their order.

        Gives such a flood's windows, which of the given are among them, and which are spread as they would be.
        """
        flooded, suspect = np.zeros(len(windows), bool), np.zeros(len(windows), bool)
        usual = windows["known"] | windows["to_group"] | (windows["role"] == SOLICITED)
        places = np.flatnonzero((flagged | _comes_to_nothing(windows)) & ~usual)
        hosts = Groups(mix(windows["dst"][places], windows["slot"][places]))
        if len(hosts) < _LEAST_HOSTS:
            return NO_VERDICTS, flooded, suspect
        firsts = windows.take(places[hosts.first])
        case, flows = subnets(firsts, "dst", SUBNET_BITS), hosts.sums()
        cells = Groups(mix(case, firsts["slot"]))
        minor = flows <= _LARGEST_SHARE * cells.total(flows)  # a host that gets more has a flood of its own
        spread = minor & (cells.total(minor) >= _LEAST_HOSTS) & (cells.total(flows * minor) >= _KEEPING_FLOWS)
        chosen = spread[hosts.which]
        places = places[chosen]
        suspects = windows.take(places).replace(cause=Cause.SUBNET, case=case[hosts.which[chosen]])
        (recent,) = self._recent.add(suspects["case"], suspects["slot"], _as_flows(suspects))
        limit = FLOWS_OF_STRANGERS if has_baseline else FLOWS
        found, counted = self.evidence.add(suspects, recent >= limit, recent >= limit / 4)
        flooded[places[counted]] = suspect[places] = True
        return found, flooded, suspect


def _comes_to_nothing(windows: Verdicts) -> np.ndarray:
    """A few packets that get no answer, a connection that carries no data, or pings."""
    protocol, unanswered, asks = windows["protocol"], windows["replies"] == 0, windows["role"] == REQUEST
    reflected = windows["tcp_flags"] & (SYN | ACK) == SYN | ACK
    in_tcp = ~windows["sends"] & ~windows["gets"] & (opens_connection(windows) | (unanswered & (asks | reflected)))
    few = windows["packets"] <= _FEW_PACKETS
    return np.where(protocol == TCP, in_tcp & few, asks & ((unanswered & few) | _is_icmp(windows)))


def _as_flows(windows: Verdicts) -> np.ndarray:
    """ICMP has no ports, so all of one sender's pings of a host are one window. It counts for more than one flow."""
    if not (pings := _is_icmp(windows)).any():
        return np.ones(len(windows))
    return np.where(pings, np.maximum((windows["packets"] - windows["replies"]) / _PINGS_A_FLOW, 1), 1)


def _is_icmp(windows: Verdicts) -> np.ndarray:
    return (windows["protocol"] == ICMP) | (windows["protocol"] == ICMPV6)
