"""What is normal at one site: who talks to whom, on which service and how fast. `baseline.json` stores it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.detection.conversations import MEASURES, PACKETS, UNANSWERED, Conversations, conversation_keys
from fedlightning.detection.networks import Network
from fedlightning.detection.services import IS_INDUSTRIAL, is_private, port_of, service_code, service_name, subnets
from fedlightning.detection.verdicts import VERDICT, Verdicts
from fedlightning.errors import UserError, require
from fedlightning.runs.folder import write_whole
from fedlightning.runs.formats import BASELINE_FORMAT, require_format
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups, find, is_among

BASELINE = "baseline.json"
MAX_CONVERSATIONS = 50_000
_MAX_FILE_BYTES = 64 << 20
# Traffic is normal up to this many times its peak, and so many packets a second more. Frames keep a steadier pace.
MARGIN, _SPARE_RATE = 3, 12.5
_FRAME_MARGIN, _SPARE_FRAME_RATE = 1.5, 5
_SITE_BITS = 24
_ENDS = ("ip_version", "src", "src_high", "src_low", "dst", "dst_high", "dst_low")
# One conversation, from its client (`src`) to its server.
ENTRY = np.dtype(
    [
        *((name, VERDICT[name]) for name in (*_ENDS, "functions_low", "functions_high")),
        ("service", np.int64),
        ("peaks", np.float64, len(MEASURES)),
    ]
)


def entries_of(windows: Verdicts, service: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """An `ENTRY` for each window, whose `src` is the client."""
    entries = np.empty(len(windows), ENTRY)
    for name in (*_ENDS, "functions_low", "functions_high"):
        entries[name] = windows[name]
    entries["src_high"][entries["ip_version"] == 0] = entries["dst_high"][entries["ip_version"] == 0] = 0
    entries["service"], entries["peaks"] = service, peaks
    return entries


def merged(*parts: np.ndarray) -> np.ndarray:
    """One `ENTRY` for each conversation, with its highest peaks and all its functions."""
    every = np.concatenate([np.empty(0, ENTRY), *parts])
    groups = Groups(conversation_keys(every["src"], every["dst"], every["service"]))
    entries = every.take(groups.first)
    for measure in range(len(MEASURES)):
        entries["peaks"][:, measure] = groups.highest(every["peaks"][:, measure])
    for name in ("functions_low", "functions_high"):
        asking = np.flatnonzero(every[name])
        np.bitwise_or.at(entries[name], groups.which[asking], every[name][asking])
    return entries


def most_important(entries: np.ndarray) -> np.ndarray:
    """At most `MAX_CONVERSATIONS`: the industrial ones, then those with private servers, the busiest of each first."""
    if len(entries) <= MAX_CONVERSATIONS:
        return entries
    industrial = (
        IS_INDUSTRIAL[port_of(entries["service"])] | (entries["functions_low"] > 0) | (entries["ip_version"] == 0)
    )
    order = np.lexsort((entries["peaks"][:, PACKETS], is_private(Verdicts.of(entries), "dst"), industrial))
    return entries.take(order[-MAX_CONVERSATIONS:])


class Baseline:
    """Looks up what is normal.

    Attributes:
        entries: an `ENTRY` for each known conversation.
    """

    def __init__(self, entries: np.ndarray) -> None:
        self.entries, table = entries, Verdicts.of(entries)
        self._keys = conversation_keys(table["src"], table["dst"], table["service"])
        self._peaks = np.vstack([entries["peaks"], np.zeros(len(MEASURES))])  # the last row stands for a stranger
        services = Groups(mix(table["dst"], table["service"]))
        self._services, self._clients = services.keys, np.append(services.sums(), 0)
        self._busiest, self._together = (
            np.vstack([np.stack([gather(column) for column in entries["peaks"].T], 1), self._peaks[-1]])
            for gather in (services.highest, services.sums)
        )
        hosts = Groups(np.append(table["src"], table["dst"]))
        self._hosts, self._unanswered = hosts.keys, np.append(hosts.sums(np.tile(self._peaks[:-1, UNANSWERED], 2)), 0)
        self._site = _public_site_subnets(table)

    def places(self, conversations: Conversations) -> np.ndarray:
        """Each window's place in `entries`, or -1."""
        return find(conversations.keys, self._keys)

    def is_normal(self, conversations: Conversations, places: np.ndarray) -> np.ndarray:
        """Whether each window's conversation is known, and keeps to about its usual rate."""
        if not (places >= 0).any():
            return places >= 0
        peak, windows = self._peaks[places, PACKETS], conversations.windows
        limit = np.where(
            windows["ip_version"] > 0, MARGIN * peak + _SPARE_RATE, _FRAME_MARGIN * peak + _SPARE_FRAME_RATE
        )
        return (places >= 0) & (conversations.rate(windows["packets"]) <= limit)

    def peaks(self, places: np.ndarray) -> np.ndarray:
        return self._peaks[places]

    def service_peaks(self, server: np.ndarray, service: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[windows, `MEASURES`] of each service's busiest client, and of all its clients together."""
        places = find(mix(server, service), self._services)
        return self._busiest[places], self._together[places]

    def clients(self, server: np.ndarray, service: np.ndarray) -> np.ndarray:
        return self._clients[find(mix(server, service), self._services)]

    def unanswered(self, hosts: np.ndarray) -> np.ndarray:
        """The unanswered packets of all of each host's conversations."""
        return self._unanswered[find(hosts, self._hosts)]

    def reaches_site(self, windows: Verdicts) -> np.ndarray:
        """Whether each window goes to one of the site's own hosts, and not out to the internet."""
        found = is_private(windows, "dst")
        if len(self._site) and not found.all():
            found |= is_among(subnets(windows, "dst", _SITE_BITS), self._site)
        return found & ~windows["to_group"] & (windows["ip_version"] > 0)

    def write(self, folder: Path) -> None:
        """One conversation a line, in the order of their servers."""
        order = np.lexsort([self.entries[name] for name in ("src_low", "service", "dst_low", "dst_high", "ip_version")])
        lines = ",\n".join(map(json.dumps, _as_stored(self.entries.take(order))))
        write_whole(folder / BASELINE, f'{{"format": {BASELINE_FORMAT}, "conversations": [\n{lines}\n]}}\n'.encode())

    @classmethod
    def read(cls, folder: Path) -> "Baseline | None":
        path, remedy = folder / BASELINE, "Mend it, or delete it and calibrate again."
        if not path.exists():
            return None
        too_large = f"{path} is too large: a baseline holds up to {MAX_CONVERSATIONS:,} conversations. {remedy}"
        require(path.stat().st_size <= _MAX_FILE_BYTES, too_large)
        try:
            stored = json.loads(path.read_bytes())
            require_format(path, stored["format"], BASELINE_FORMAT)
            require(len(stored["conversations"]) <= MAX_CONVERSATIONS, too_large)
            return cls(merged(_from_stored(stored["conversations"])))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged: {_problem(error)}. {remedy}") from error


def _public_site_subnets(table: Verdicts) -> np.ndarray:
    """The public subnets that are the site's own: those with an industrial service and, where both ends of a
    conversation are public, that which has more conversations."""
    client, server = subnets(table, "src", _SITE_BITS), subnets(table, "dst", _SITE_BITS)
    public = ~is_private(table, "src") & ~is_private(table, "dst") & (table["ip_version"] > 0)
    as_client, as_server = Groups(np.append(client, server)).sizes.reshape(2, -1)
    industrial = (IS_INDUSTRIAL[port_of(table["service"])] | (table["functions_low"] > 0)) & ~is_private(table, "dst")
    own = [client[public & (as_client >= as_server)], server[industrial | (public & (as_server >= as_client))]]
    return Groups(np.concatenate(own)).keys


def functions_in(low: int, high: int) -> list[int]:
    bits = high << 64 | low
    return [function for function in range(bits.bit_length()) if bits >> function & 1]


def _as_stored(entries: np.ndarray) -> Iterator[dict[str, Any]]:
    table, every = Verdicts.of(entries), range(len(entries))
    columns = (entries[name].tolist() for name in ("service", "functions_low", "functions_high"))
    ends, peaks = (table.addresses("src", every), table.addresses("dst", every)), np.ceil(entries["peaks"] * 10) / 10
    for client, server, measured, service, *functions in zip(*ends, peaks.tolist(), *columns, strict=True):
        stored: dict[str, Any] = {"client": client, "server": server, "service": service_name(service)}
        stored |= {name: value for name, value in zip(MEASURES, measured, strict=True) if value}
        yield stored | ({"modbus_functions": functions_in(*functions)} if any(functions) else {})


def _from_stored(conversations: list[dict[str, Any]]) -> np.ndarray:
    networks: dict[str, Network] = {}
    rows = []
    for number, stored in enumerate(conversations, 1):
        try:
            rows.append(_row(stored, networks))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"conversation {number}: {_problem(error)}") from error
    entries = np.array(rows, ENTRY)
    for end in ("src", "dst"):
        entries[end] = mix(entries[f"{end}_high"], entries[f"{end}_low"])
    return entries


def _row(stored: dict[str, Any], networks: dict[str, Network]) -> tuple[Any, ...]:
    """An `ENTRY` without its hashes. `networks` keeps the addresses that have been parsed."""
    if unknown := stored.keys() - {"client", "server", "service", "modbus_functions", *MEASURES}:
        raise ValueError(f"{min(unknown)} is no key of a conversation")
    client, server = (
        networks.get(text) or networks.setdefault(text, Network.parse(text))
        for text in (stored["client"], stored["server"])
    )
    peaks, functions = [stored.get(name, 0) for name in MEASURES], set(stored.get("modbus_functions", ()))
    if wrong := [each for each in (*peaks, *functions) if not isinstance(each, int | float)]:
        raise ValueError(f"{json.dumps(wrong[0])} is no number")
    if client.free_bits or server.free_bits or client.version != server.version:
        raise ValueError(f"{client} and {server} must be two single addresses of one kind")
    if not all(0 <= peak < 1e12 for peak in peaks) or not functions <= set(range(1, 128)):
        raise ValueError(f"a number of {client} and {server} is out of range")
    high, low = divmod(sum(1 << int(function) for function in functions), 1 << 64)
    service = service_code(stored["service"])
    return (client.version, 0, *client.halves, 0, *server.halves, low, high, service, peaks)


def _problem(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)
