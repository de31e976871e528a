"""Notices: a new client of one of the site's services, or a Modbus function that a client has not used before."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fedlightning.detection.answers import REQUEST
from fedlightning.detection.baseline import Baseline, functions_in
from fedlightning.detection.conversations import Conversations, conversation_keys
from fedlightning.detection.services import IS_INDUSTRIAL, port_of, service_name
from fedlightning.detection.verdicts import Verdicts
from fedlightning.traffic.capture.groups import Groups, is_among
from fedlightning.traffic.capture.packets import NO_PORT, SECOND_NS, TCP, iso_time
from fedlightning.traffic.capture.transport import MODBUS_WRITES

Notice = dict[str, Any]
BUDGETS = {"high": 100, "medium": 20, "low": 5}  # notices an hour, by severity
OPEN_CLIENTS = 10  # a service with this many is open to all, unless it is industrial
_HOUR_NS, _MAX_TOLD, _SHOWN = 3600 * SECOND_NS, 100_000, 20
_WRITES, _PLAIN_READS = sum(1 << function for function in MODBUS_WRITES), 0b11110
_FUNCTIONS = "functions_low", "functions_high"


class _Use(NamedTuple):
    """A window that may be news. Its Modbus functions, and the baseline's for its conversation, are a bit each."""

    key: int
    slot: int
    stamp_ns: int
    vlan: int
    service: int
    by_new_client: bool
    industrial: bool
    client: str
    server: str
    functions: int
    usual_functions: int


class Notices:
    """Tells each piece of news once, and no more in an hour than the `BUDGETS`.

    Attributes:
        told: for each new conversation and each with new functions, a bit for every Modbus function that it has used.
        spent: by severity, the hour and the number of its notices.
    """

    def __init__(self) -> None:
        self.told: dict[int, int] = {}
        self.spent: dict[str, tuple[int, int]] = {}

    def observe(
        self, conversations: Conversations, places: np.ndarray, accused: np.ndarray, baseline: Baseline
    ) -> Iterator[tuple[int, Notice]]:
        """Take whole slots, in their order, and their places in the baseline. Gives each notice with its slot."""
        together: dict[tuple[int, str, str, str, int], list[_Use]] = defaultdict(list)
        for use in self._unknown_uses(conversations, places, accused, baseline):
            before = self.told.get(use.key, 0) | use.usual_functions
            news = _news(use.by_new_client and use.key not in self.told, use.industrial, use.functions, before)
            self.told[use.key] = before | use.functions
            for kind, severity, functions in news:
                together[use.slot, kind, severity, use.client, use.service].append(use._replace(functions=functions))
        for key in list(islice(self.told, max(len(self.told) - _MAX_TOLD, 0))):
            del self.told[key]
        for (slot, kind, severity, _, _), uses in together.items():
            if notice := self._within_budget(_notice(kind, severity, uses), uses[0].stamp_ns):
                yield slot, notice

    def _unknown_uses(
        self, conversations: Conversations, places: np.ndarray, accused: np.ndarray, baseline: Baseline
    ) -> Iterator[_Use]:
        """The first window of each new client, and of each set of functions that the baseline lacks."""
        every = conversations.towards_server
        modbus = (every["functions_low"] | every["functions_high"]) > 0
        chosen = np.flatnonzero(modbus | ((places < 0) & ~accused))
        windows, places, modbus = every.take(chosen), places[chosen], modbus[chosen]
        service, low, high = conversations.service[chosen], windows["functions_low"], windows["functions_high"]
        usual_low, usual_high = (np.append(baseline.entries[name], np.uint64(0))[places] for name in _FUNCTIONS)
        new_function = (low & ~usual_low) | (high & ~usual_high) > 0

        industrial = modbus | IS_INDUSTRIAL[port_of(service)]
        closed = industrial | (baseline.clients(windows["dst"], service) < OPEN_CLIENTS)
        new_client = (places < 0) & closed & _is_use(windows) & (modbus | baseline.reaches_site(windows))
        ends = windows.turned(conversations.either_way[chosen] & (windows["src"] > windows["dst"]))
        keys = conversation_keys(ends["src"], ends["dst"], service)
        if new_client.any():
            new_client &= ~is_among(keys, np.fromiter(self.told, np.uint64))

        rows = np.flatnonzero(new_client | new_function)
        rows = rows[Groups((keys ^ low ^ high)[rows]).first]
        firsts = windows.take(rows)
        columns = keys[rows], firsts["slot"], firsts["first_ns"] - firsts["shift_ns"], firsts["vlan"], service[rows]
        return map(
            _Use,
            *(column.tolist() for column in (*columns, new_client[rows], industrial[rows])),
            windows.addresses("src", rows),
            windows.addresses("dst", rows),
            _as_bits(low[rows], high[rows]),
            _as_bits(usual_low[rows], usual_high[rows]),
        )

    def _within_budget(self, notice: Notice, stamp_ns: int) -> Notice | None:
        """The first notice beyond the budget says that the rest of the hour's are dropped."""
        severity, hour = notice["severity"], stamp_ns // _HOUR_NS
        last_hour, count = self.spent.get(severity, (hour, 0))
        count = count + 1 if last_hour == hour else 1
        self.spent[severity] = hour, count
        if count == BUDGETS[severity] + 1:
            more = f"That makes over {BUDGETS[severity]} notices of {severity} severity, so this hour's others are"
            return notice | {"notice": "too_many", "message": f"{notice['message']} {more} dropped. Calibrate again."}
        return notice if count <= BUDGETS[severity] else None


def _as_bits(low: np.ndarray, high: np.ndarray) -> list[int]:
    return [upper << 64 | lower for lower, upper in zip(low.tolist(), high.tolist(), strict=True)]


def _is_use(windows: Verdicts) -> np.ndarray:
    """Whether the client uses the service, and does not just knock: data pass, in an exchange or a stream.

    A single ping is a knock, although it carries data.
    """
    knocks = (windows["dst_port"] == NO_PORT) & (windows["packets"] <= 2)
    exchange = windows["sends"] & windows["gets"] & ~knocks
    stream = (windows["sends"] | (windows["gets"] & (windows["protocol"] == TCP))) & (windows["packets"] >= 3)
    return exchange | (stream & ((windows["role"] == REQUEST) | (windows["protocol"] == TCP)))


def _news(is_new: bool, industrial: bool, used: int, before: int) -> list[tuple[str, str, int]]:
    """The kind, severity and functions of each notice that a window gives."""
    found = [("new_client", "medium" if industrial else "low", used)] if is_new else []
    if used & _WRITES and not before & _WRITES:
        found.append(("first_write", "high", used & _WRITES))
    elif used & ~before & ~_PLAIN_READS and not is_new:
        found.append(("new_function", "medium", used & ~before & ~_PLAIN_READS))
    return found


def _notice(kind: str, severity: str, uses: list[_Use]) -> Notice:
    """One notice for what a client began in one slot, at one server or several."""
    client, name = uses[0].client, service_name(uses[0].service)
    servers = list(dict.fromkeys(use.server for use in uses))
    functions = sorted({function for use in uses for function in functions_in(use.functions, 0)})
    where = servers[0] if len(servers) == 1 else f"{servers[0]} and {len(servers) - 1} more"
    listed = ", ".join(map(str, functions))
    messages = {
        "new_client": f"{client} is a new client of {name} on {where}.",
        "first_write": f"{client} writes to {where} for the first time (Modbus function {listed}).",
        "new_function": f"{client} uses Modbus function {listed} on {where} for the first time.",
    }
    protocol, _, port = name.partition("/")
    return {
        "event": "notice",
        "notice": kind,
        "severity": severity,
        "time": iso_time(uses[0].stamp_ns),
        "source": client,
        "destination": servers[0],
        "destinations": servers[:_SHOWN],
        "protocol": protocol,
        "port": int(port) if port else None,
        "vlan": uses[0].vlan or None,
        "modbus_functions": functions,
        "message": messages[kind],
    }
