"""Notices: a new client of one of the site's services, or a Modbus function that a client has not used before."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedlightning.detection.answers import REQUEST
from fedlightning.detection.baseline import Baseline, functions_in
from fedlightning.detection.conversations import Conversations, conversation_keys
from fedlightning.detection.services import IS_INDUSTRIAL, port_of, service_name
from fedlightning.detection.verdicts import Verdicts
from fedlightning.traffic.capture.groups import Groups, is_among
from fedlightning.traffic.capture.packets import SECOND_NS, TCP, iso_time
from fedlightning.traffic.capture.transport import MODBUS_WRITES

Notice = dict[str, Any]
BUDGETS = {"high": 100, "medium": 20, "low": 5}  # notices an hour, by severity
OPEN_CLIENTS = 10  # a service with this many is open to all, unless it is industrial
_HOUR_NS, _MAX_TOLD, _SHOWN = 3600 * SECOND_NS, 100_000, 20
_WRITES, _PLAIN_READS = sum(1 << function for function in MODBUS_WRITES), 0b11110
_READ = ("slot", "first_ns", "shift_ns", "functions_low", "functions_high", "vlan")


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
        windows = conversations.towards_server
        modbus = (windows["functions_low"] | windows["functions_high"]) > 0
        chosen = np.flatnonzero(modbus | ((places < 0) & ~accused))
        windows, places, service, modbus = (
            windows.take(chosen),
            places[chosen],
            conversations.service[chosen],
            modbus[chosen],
        )
        usual_low, usual_high = (np.append(baseline.entries[name], np.uint64(0))[places] for name in _READ[3:5])
        new_function = (windows["functions_low"] & ~usual_low) | (windows["functions_high"] & ~usual_high) > 0
        industrial = modbus | IS_INDUSTRIAL[port_of(service)]
        closed = industrial | (baseline.clients(windows["dst"], service) < OPEN_CLIENTS)
        new_client = (places < 0) & closed & _is_use(windows) & (modbus | baseline.reaches_site(windows))
        swap = conversations.either_way[chosen] & (windows["src"] > windows["dst"])
        ends = windows.turned(swap)
        keys = conversation_keys(ends["src"], ends["dst"], service)
        if new_client.any():
            new_client &= ~is_among(keys, np.fromiter(self.told, np.uint64))

        news = np.flatnonzero(new_client | new_function)
        news = news[Groups(keys[news] ^ windows["functions_low"][news] ^ windows["functions_high"][news]).first]
        found: dict[tuple[int, str, str, str, int], list[Notice]] = defaultdict(list)
        columns = [windows.column(name, news).tolist() for name in _READ]
        ends_text = windows.addresses("src", news), windows.addresses("dst", news)
        for index, client, server, slot, first_ns, shift_ns, low, high, vlan in zip(
            news, *ends_text, *columns, strict=True
        ):
            key, used = int(keys[index]), high << 64 | low
            before = self.told.get(key, 0) | int(usual_high[index]) << 64 | int(usual_low[index])
            kinds = _news(bool(new_client[index]) and key not in self.told, bool(industrial[index]), used, before)
            self.told[key] = before | used
            for kind, severity, functions in kinds:
                facts = {"stamp_ns": first_ns - shift_ns, "server": server, "vlan": vlan, "functions": functions}
                found[slot, kind, severity, client, int(service[index])].append(facts)
        for key in list(self.told)[:-_MAX_TOLD] if len(self.told) > _MAX_TOLD else ():
            del self.told[key]
        for (slot, *what), facts_of_each in found.items():
            if notice := self._within_budget(_notice(*what, facts_of_each), facts_of_each[0]["stamp_ns"]):  # type: ignore[call-arg, arg-type]
                yield slot, notice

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


def _is_use(windows: Verdicts) -> np.ndarray:
    """Whether the client uses the service, and does not just knock: data pass, in an exchange or a stream."""
    exchange = windows["sends"] & windows["gets"]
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


def _notice(kind: str, severity: str, client: str, service: int, facts: list[Notice]) -> Notice:
    """One notice for what a client began in one slot, at one server or several."""
    servers, name = list(dict.fromkeys(each["server"] for each in facts)), service_name(service)
    functions = sorted({function for each in facts for function in functions_in(each["functions"], 0)})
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
        "time": iso_time(facts[0]["stamp_ns"]),
        "source": client,
        "destination": servers[0],
        "destinations": servers[:_SHOWN],
        "protocol": protocol,
        "port": int(port) if port else None,
        "vlan": facts[0]["vlan"] or None,
        "modbus_functions": functions,
        "message": messages[kind],
    }
