"""What a capture holds: the summary behind `inspect`, as records, text and JSON, and its table of packets."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.display import printable
from fedlightning.errors import UserError
from fedlightning.runs.formats import INSPECTION_FORMAT
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.csv_text import Part, csv_text, end_parts, quoted
from fedlightning.traffic.capture.finding import find_captures, rotation_name
from fedlightning.traffic.capture.links import LINK_NAMES
from fedlightning.traffic.capture.listing import ENDS, as_cell, csv_rows
from fedlightning.traffic.capture.packets import (
    NO_PORT,
    PACKET,
    SECOND_NS,
    Skip,
    address_text,
    iso_time,
    protocol_name,
    timestamps_ns,
)
from fedlightning.traffic.capture.reader import CaptureReader, account, count_values, in_time_order
from fedlightning.traffic.capture.transport import MODBUS_PORTS, port_mask

TOP_SHOWN = 10
TOP_TRACKED = 1 << 14
CSV_COLUMNS = ("frame", *ENDS, "ip_length", "capture")

_SRC, _DST = ("ip_version", "src_high", "src_low"), ("ip_version", "dst_high", "dst_low")


@dataclass(frozen=True)
class Talkers:
    """The packets from one address to another."""

    src: str
    dst: str
    packets: int


@dataclass(frozen=True)
class Summary:
    """One capture. `link_types` counts every packet; the fields from `start` on describe the used ones.

    Attributes:
        skipped: packets by reason; with `used` they add up to `packets`.
        steps_back: how often the clock stepped back by more than a second.
        start: the earliest time, in ISO 8601 and UTC; `end` is the latest. None without a used packet.
        ports: the busiest services, such as "tcp/502", going by the lower port of each packet.
        modbus: the packets that start with a Modbus message.
        talkers: the busiest pairs of addresses.
        receivers: the busiest destinations, where a flood from spoofed addresses shows.
    """

    name: str
    files: tuple[str, ...]
    packets: int
    used: int
    skipped: dict[str, int]
    link_types: dict[str, int]
    steps_back: int
    start: str | None
    end: str | None
    span_seconds: float | None
    protocols: dict[str, int]
    ports: dict[str, int]
    modbus: int
    talkers: tuple[Talkers, ...]
    receivers: dict[str, int]
    one_way: bool
    warnings: tuple[str, ...]


def inspect(
    captures: Sequence[str | Path],
    rotated: bool = False,
    packets_csv: Path | None = None,
    modbus_ports: Sequence[int] = MODBUS_PORTS,
) -> list[Summary]:
    """Summarise pcap or pcapng files.

    Args:
        captures: Files, each a capture of its own, or folders of rotated ones.
        rotated: Read the files, ordered by first timestamp, as one capture.
        packets_csv: Write a row for each used packet to this file.
        modbus_ports: The TCP ports whose segments are read as Modbus.
    """
    port_mask(modbus_ports, "--modbus_ports")
    if rotated and len({Path(capture).resolve() for capture in captures}) < len(captures):
        raise UserError("A file of the rotated capture is given twice. Name each once.")
    groups = [in_time_order(capture.files) for capture in find_captures(captures, rotated)]
    if packets_csv is None:
        return [_summarise(files, modbus_ports, None) for files in groups]
    inputs = [file for files in groups for file in files]
    with csv_rows(Path(packets_csv), CSV_COLUMNS, inputs, "--packets") as write_rows:
        return [_summarise(files, modbus_ports, write_rows) for files in groups]


def render_json(summaries: Sequence[Summary]) -> str:
    """One object: the totals over all captures, and each one's summary under `captures`."""
    totals = {
        "format": INSPECTION_FORMAT,
        "packets": sum(summary.packets for summary in summaries),
        "used": sum(summary.used for summary in summaries),
        "skipped": sum((Counter(summary.skipped) for summary in summaries), Counter[str]()),
    }
    return json.dumps(totals | {"captures": [asdict(summary) for summary in summaries]}, indent=2)


def render_text(summaries: Sequence[Summary]) -> str:
    """A block of lines for each capture, without its `warnings`, which belong on stderr."""
    return "\n\n".join(map(_text, summaries))


def _text(summary: Summary) -> str:
    def listed(counts: dict[str, int]) -> list[str]:
        return [", ".join(f"{name} ({count:,})" for name, count in counts.items())] if counts else []

    rows = {
        "span": [f"{summary.start} to {summary.end} ({summary.span_seconds:,.3f} s)"] if summary.start else [],
        "link types": listed(summary.link_types),
        "protocols": listed(summary.protocols),
        "ports": listed(summary.ports),
        "modbus": [f"{summary.modbus:,} packets"] if summary.modbus else [],
        "talkers": [f"{pair.src} > {pair.dst} ({pair.packets:,})" for pair in summary.talkers],
        "receivers": [f"{address} ({count:,})" for address, count in summary.receivers.items()],
    }
    lines = [summary.name, f"  {account(summary.used, summary.skipped, summary.steps_back)}"]
    for title, values in rows.items():
        lines += [f"  {'' if index else title:<12}{value}" for index, value in enumerate(values)]
    return "\n".join(lines)


def _summarise(files: list[Path], modbus_ports: Sequence[int], write_rows: Callable[[Any], None] | None) -> Summary:
    name = rotation_name(printable(files[0]), len(files))
    reader = CaptureReader(modbus_ports)
    talkers, receivers = _Busiest(_SRC + _DST), _Busiest(_DST)
    protocols, ports = Counter[int](), Counter[int]()
    times_ns: list[int] = []
    frames = modbus = 0
    for batch in reader.read_files(files):
        frames += len(batch)
        usable = batch["skip"] == Skip.NONE
        if not usable.any():
            continue
        packets = batch.compress(usable)
        talkers.add(packets)
        receivers.add(packets)
        protocols.update(count_values(packets["protocol"]))
        ports.update(_count_services(packets))
        modbus += int(np.count_nonzero(packets["modbus_length"]))
        stamps_ns = timestamps_ns(packets)
        times_ns += [int(stamps_ns.min()), int(stamps_ns.max())]
        times_ns = [min(times_ns), max(times_ns)]
        if write_rows:
            write_rows(_packet_rows(packets, frames - len(batch) + 1 + np.flatnonzero(usable), name))

    link_types = Counter[str]()
    for link_type, count in reader.tally.link_types.most_common():
        link_types[LINK_NAMES.get(link_type, f"link type {link_type}")] += count
    return Summary(
        name=name,
        files=tuple(map(str, files)),
        packets=reader.tally.packets,
        used=reader.tally.used,
        skipped=reader.tally.skipped,
        link_types=dict(link_types),
        steps_back=reader.tally.steps_back,
        start=iso_time(times_ns[0]) if times_ns else None,
        end=iso_time(times_ns[1]) if times_ns else None,
        span_seconds=(times_ns[1] - times_ns[0]) / SECOND_NS if times_ns else None,
        protocols={protocol_name(number): count for number, count in protocols.most_common()},
        ports={f"{protocol_name(key & 0xFF)}/{key >> 8}": count for key, count in ports.most_common(TOP_SHOWN)},
        modbus=modbus,
        talkers=tuple(Talkers(_address(one, _SRC), _address(one, _DST), count) for one, count in talkers.top()),
        receivers={_address(one, _DST): count for one, count in receivers.top()},
        one_way=reader.one_way,
        warnings=tuple(reader.warnings(name)),
    )


def _count_services(packets: np.ndarray) -> dict[int, int]:
    """Packets by `port << 8 | protocol`."""
    port = np.minimum(packets["src_port"], packets["dst_port"])
    keys, counts = np.unique((port << 8 | packets["protocol"])[port != NO_PORT], return_counts=True)
    return dict(zip(keys.tolist(), counts.tolist(), strict=True))


class _Busiest:
    """Counts packets by some of their fields. Beyond `TOP_TRACKED` values the rarest are forgotten, to bound memory."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        self._fields, self._keys = fields, np.empty(0, np.uint64)
        self._examples, self._counts = np.empty(0, PACKET), np.empty(0, np.int64)

    def add(self, packets: np.ndarray) -> None:
        new_keys = reduce(mix, (packets[name] for name in self._fields), np.zeros(len(packets), np.uint64))
        keys, which = np.unique(np.concatenate([self._keys, new_keys]), return_inverse=True)
        counts = np.bincount(which, np.concatenate([self._counts, np.ones(len(packets))])).astype(np.int64)
        busiest, example = np.argsort(-counts, kind="stable")[:TOP_TRACKED], np.empty(len(keys), np.int64)
        example[which] = np.arange(len(which))
        places, known = example[busiest], len(self._keys)
        examples = packets.take(np.maximum(places - known, 0))
        examples[places < known] = self._examples.take(places[places < known])
        self._keys, self._examples, self._counts = keys[busiest], examples, counts[busiest]

    def top(self) -> Iterator[tuple[np.void, int]]:
        """A packet of each of the busiest values, with its count."""
        return zip(self._examples[:TOP_SHOWN], self._counts[:TOP_SHOWN].tolist(), strict=True)


def _address(packet: np.void, fields: tuple[str, ...]) -> str:
    return address_text(*(int(packet[name]) for name in fields))


def _packet_rows(packets: np.ndarray, frames: np.ndarray, name: str) -> bytes:
    parts = [Part(frames), *end_parts(packets, "time_ns"), Part(packets["ip_length"]), Part(0, [quoted(as_cell(name))])]
    return csv_text(parts, len(packets))
