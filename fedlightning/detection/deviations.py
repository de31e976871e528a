"""Floods that only a baseline shows: slow ones, answered ones, and connections that are held open."""

import numpy as np

from fedlightning.detection.baseline import MARGIN, Baseline
from fedlightning.detection.conversations import REQUESTS, Conversations, rates
from fedlightning.detection.evidence import QUIET_NS, SLOW_NS, SLOW_QUIET_NS, Evidence, slots_in
from fedlightning.detection.services import IS_INDUSTRIAL, IS_WEB, port_of
from fedlightning.detection.verdicts import NO_VERDICTS, Cause, Verdicts
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, RecentSums
from fedlightning.traffic.capture.packets import TCP

# How far beyond `MARGIN` times its normal peak each measure must go. Requests are a rate, the others within `SLOW_NS`.
REQUEST_RATE, OTHER_REQUEST_RATE = 20, 200  # the first on industrial and web ports
WEB_CONNECTIONS, OTHER_CONNECTIONS = 12, 250  # some pollers connect anew for each poll
UNANSWERED_PACKETS, HELD_CONNECTIONS = 60, 15
KNOWN_LENIENCE = 5  # a known client may go this many times as far in all but requests: it retries when a server is down
_CONNECTIONS_AT_ONCE = 200  # fewer must be spread over more than `QUIET_NS`, as one web page opens dozens
_CAUSES = np.array([Cause.REQUESTS, Cause.CONNECTIONS, Cause.UNANSWERED, Cause.HELD], np.uint8)
_REQUESTS, _CONNECTIONS, _UNANSWERED, _HELD = range(len(_CAUSES))


class Deviations:
    """Holds one capture's traffic against the baseline.

    A known client is held to its own peaks, and a stranger to those of the service's busiest client. All strangers
    together are held to those of all its clients or, in what goes unanswered, of all the host's conversations.
    """

    def __init__(self, slot_ns: int) -> None:
        self.evidence, self._slot_ns = Evidence(slot_ns, SLOW_NS, SLOW_QUIET_NS), slot_ns
        self._alone, self._together = (RecentSums(slots_in(SLOW_NS, slot_ns)) for _ in range(2))
        self._lasting = min(slots_in(QUIET_NS, slot_ns) + 1, slots_in(SLOW_NS, slot_ns))

    def sift(self, windows: Verdicts, baseline: Baseline) -> tuple[Verdicts, np.ndarray]:
        """Take whole slots, in their order. Gives a flood's windows, and which of the given are among them."""
        accused = np.zeros(len(windows), bool)
        if not len(windows):
            return NO_VERDICTS, accused
        conversations = Conversations(windows, self._slot_ns)
        places, service, slot = baseline.places(conversations), conversations.service, windows["slot"]
        stranger, server = places < 0, conversations.towards_server["dst"]
        unanswered = conversations.counts[1] > 0  # these count against their receiver, be it the server or not
        aimed = windows.turned(conversations.from_server & ~unanswered)
        pool = np.where(unanswered, windows["dst"], mix(server, service))
        busiest, together = (peaks[:, REQUESTS:] for peaks in baseline.service_peaks(server, service))
        together[:, _UNANSWERED] = baseline.unanswered(windows["dst"])
        busiest[:, _UNANSWERED] = together[:, _UNANSWERED]

        limits = _limits(conversations, stranger)
        usual = np.where(stranger[:, None], busiest, baseline.peaks(places)[:, REQUESTS:])
        excess = self._excess(self._alone, conversations.keys, conversations, np.ones(len(slot), bool), usual, limits)
        if stranger.any():
            pooled = self._excess(self._together, pool, conversations, stranger, together, limits)
            excess[stranger] = np.maximum(excess, pooled)[stranger]
        contributes = np.stack([conversations.requests, *conversations.counts], 1) > 0
        worst, case = np.where(contributes, excess, 0).max(1), np.where(stranger, pool, conversations.keys)
        idle = stranger & (aimed["protocol"] == TCP) & ~aimed["gets"]  # as a connection that is held open goes on
        cause = np.where(idle & ~unanswered & (excess.max(1) <= 0), Cause.HELD, _CAUSES[excess.argmax(1)])

        suspect = (stranger | (worst > 0)) & baseline.reaches_site(aimed)
        if (excess[:, _REQUESTS] >= 1).any():
            suspect &= ~_beside_heavy_flows(conversations, case, excess[:, _REQUESTS] >= 1)
        suspects = aimed.replace(case=case, cause=cause).compress(suspect)
        found, counted = self.evidence.add(suspects, (worst >= 1)[suspect], ((worst > 0) | idle)[suspect])
        accused[np.flatnonzero(suspect)[counted]] = True
        return found.replace(case=found["dst"]), accused

    def _excess(
        self,
        recent: RecentSums,
        keys: np.ndarray,
        conversations: Conversations,
        counted: np.ndarray,
        usual: np.ndarray,
        limits: np.ndarray,
    ) -> np.ndarray:
        """[windows, `_CAUSES`]: how far the counted windows of each key go beyond the usual, where 1 is a flood."""
        windows, counts = conversations.windows, [each * counted for each in conversations.counts]
        cells, connects = Groups(mix(keys, windows["slot"])), np.zeros(len(keys), bool)
        connects[cells.first] = cells.sums(counts[0]) > 0
        *sums, slots = recent.add(keys, windows["slot"], *counts, connects)
        measured = np.stack([rates(windows, cells, conversations.requests * counted, self._slot_ns), *sums], 1)
        beyond = measured - MARGIN * usual
        brief = (slots < self._lasting) & (beyond[:, _CONNECTIONS] < _CONNECTIONS_AT_ONCE)
        excess = beyond / limits
        excess[brief, _CONNECTIONS] = np.minimum(excess[brief, _CONNECTIONS], 0.99)
        return excess


def _limits(conversations: Conversations, stranger: np.ndarray) -> np.ndarray:
    port, lenience = port_of(conversations.service), np.where(stranger, 1, KNOWN_LENIENCE)
    delicate = IS_WEB[port] | IS_INDUSTRIAL[port] | (conversations.windows["functions_low"] > 0)
    counts = np.where(IS_WEB[port], WEB_CONNECTIONS, OTHER_CONNECTIONS), UNANSWERED_PACKETS, HELD_CONNECTIONS
    return np.stack([np.where(delicate, REQUEST_RATE, OTHER_REQUEST_RATE), *(each * lenience for each in counts)], 1)


def _beside_heavy_flows(conversations: Conversations, case: np.ndarray, too_fast: np.ndarray) -> np.ndarray:
    """Where a few connections carry nearly all of too many requests, the others: a client's polling goes on."""
    cells, requests = Groups(mix(case, conversations.windows["slot"])), conversations.requests
    heavy = requests >= cells.highest(requests)[cells.which] / 5
    return (cells.total(too_fast) > 0) & ~heavy & (cells.total(requests * heavy) >= 0.8 * cells.total(requests))
