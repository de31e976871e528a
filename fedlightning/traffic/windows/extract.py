"""A labelled capture → sampled flow windows, through the cache."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedlightning.dataset import BENIGN, Dataset, Feature, Names, Split
from fedlightning.display import printable
from fedlightning.errors import UserError
from fedlightning.runs.cache import cached_dataset
from fedlightning.traffic.capture.packets import SECOND_NS, Skip
from fedlightning.traffic.capture.reader import CaptureReader, in_time_order
from fedlightning.traffic.capture.transport import MODBUS_PORTS, port_mask
from fedlightning.traffic.windows.features import FEATURES, WITH_CONTEXT
from fedlightning.traffic.windows.flows import IGNORED, FlowTable
from fedlightning.traffic.windows.rules import IGNORE, Rule, first_match
from fedlightning.traffic.windows.sampling import Sampler

MAX_WINDOW_PACKETS = 1000
MIN_SLOT_SECONDS, MAX_SLOT_SECONDS = 0.001, 86_400


@dataclass(frozen=True)
class Capture:
    """One recording and how to label its packets.

    Attributes:
        files: one file, or the files of a rotation in any order.
        label: for the packets that no rule matches.
        rules: the first that matches a packet labels it.
        name: what people see; left out, the first file's name.
    """

    files: tuple[Path, ...]
    label: str
    rules: tuple[Rule, ...] = ()
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", printable(self.name or self.files[0].name))

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that its windows can have, by code."""
        named = dict.fromkeys([BENIGN, *(rule.label for rule in self.rules), self.label])
        return tuple(label for label in named if label != IGNORE)

    @property
    def codes(self) -> np.ndarray:
        """The label code of each result of `first_match`."""
        outcomes = [*(rule.label for rule in self.rules), self.label]
        return np.array([IGNORED if label == IGNORE else self.labels.index(label) for label in outcomes], np.int32)


@dataclass(frozen=True)
class WindowSettings:
    """How flows are cut into windows.

    Args:
        packets: A window holds a flow's first packets in a slot, at most this many.
        slot_seconds: The length of a slot.
        context: Add protocol and TCP flags as bits, and counts of what else reaches the window's destination.
        modbus_ports: The TCP ports whose segments are read as Modbus.
    """

    packets: int = 10
    slot_seconds: float = 10.0
    context: bool = False
    modbus_ports: tuple[int, ...] = MODBUS_PORTS

    def __post_init__(self) -> None:
        port_mask(self.modbus_ports, "window.modbus_ports")
        object.__setattr__(self, "modbus_ports", tuple(self.modbus_ports))  # JSON gives a list
        if not 1 <= self.packets <= MAX_WINDOW_PACKETS:
            raise UserError(f"window.packets is {self.packets}; give a number from 1 to {MAX_WINDOW_PACKETS}.")
        if not MIN_SLOT_SECONDS <= self.slot_seconds <= MAX_SLOT_SECONDS:
            raise UserError(
                f"window.slot_seconds is {self.slot_seconds}; give {MIN_SLOT_SECONDS} to {MAX_SLOT_SECONDS} seconds."
            )

    @property
    def features(self) -> tuple[Feature, ...]:
        return WITH_CONTEXT if self.context else FEATURES

    @property
    def slot_ns(self) -> int:
        return round(self.slot_seconds * SECOND_NS)

    def flow_table(self) -> FlowTable:
        return FlowTable(self.packets, self.slot_ns, context=self.context)


@dataclass(frozen=True)
class Caps:
    """The most windows that are sampled from one capture. null keeps all.

    Args:
        attack: Windows of each attack type.
        benign: Benign windows.
        flow: Windows of one flow that have the same label.
    """

    attack: int | None = 500
    benign: int | None = 1000
    flow: int | None = 50

    def __post_init__(self) -> None:
        for name, cap in vars(self).items():
            if cap is not None and cap < 1:
                raise UserError(f"caps.{name} is {cap}; give 1 or more, or null to keep every window.")


def extract(capture: Capture, window: WindowSettings, caps: Caps, seed: int) -> Dataset:
    """The capture's sampled windows, in the order of their first packets. `client` and `origin` are its name."""
    for path in capture.files:
        if not path.is_file():
            raise UserError(f"{printable(path)} is not a file. Give the path of a pcap or pcapng capture.")
    settings = ["capture", capture, window, caps, seed]
    return cached_dataset(settings, capture.files, lambda: _read_windows(capture, window, caps, seed))


def missed_rules(capture: Capture, extracted: Dataset) -> set[int]:
    """The indices of the capture's rules that labelled no packet, given what `extract` made of it."""
    return {index for index in range(len(capture.rules)) if _hits_line(capture, index, 0) in extracted.details}


def _read_windows(capture: Capture, window: WindowSettings, caps: Caps, seed: int) -> Dataset:
    labels, codes = capture.labels, capture.codes
    hits = np.zeros(len(codes), np.int64)

    reader, table, shape = (
        CaptureReader(window.modbus_ports),
        window.flow_table(),
        (window.packets, len(window.features)),
    )
    label_caps = [caps.benign if label == BENIGN else caps.attack for label in labels]
    sampler = Sampler([cap or math.inf for cap in label_caps], caps.flow or math.inf, shape, seed)
    for packets in reader.read_files(in_time_order(capture.files)):
        matched = first_match(capture.rules, packets)
        hits += np.bincount(matched[packets["skip"] == Skip.NONE], minlength=len(hits))
        sampler.offer(table.add(packets, codes[matched]))
    sampler.offer(table.flush())
    reader.tally.move_to_skipped(Skip.TOO_MANY_FLOWS, table.overflow)

    windows, x = sampler.sample()
    kept = np.bincount(windows["label"], minlength=len(labels))
    details = [f"{capture.name}: {reader.tally}"]
    if capture.rules:
        details += [_hits_line(capture, index, count) for index, count in enumerate(hits.tolist())]
    details += [
        f"{capture.name}: {label}: {found:,} windows found, {count:,} kept"
        for label, found, count in zip(labels, sampler.found, kept, strict=True)
        if found
    ]
    dataset = as_dataset(windows, x, labels, capture.name, window)
    return replace(dataset, details=tuple(details), warnings=tuple(reader.warnings(capture.name)))


def as_dataset(rows: np.ndarray, x: np.ndarray, labels: tuple[str, ...], name: str, window: WindowSettings) -> Dataset:
    """`WINDOW` rows and their features, as samples whose client and origin have this name."""
    return Dataset(
        x=x,
        features=window.features,
        label=Names(np.ascontiguousarray(rows["label"]), labels),
        client=Names.repeat(name, len(x)),
        origin=Names.repeat(name, len(x)),
        length=rows["held"].astype(np.int16),
        group=rows["flow"].astype(np.int64),
        split=np.full(len(x), Split.UNDECIDED, np.int8),
        time=rows["first_ns"] / SECOND_NS,
    )


def _hits_line(capture: Capture, index: int, hits: int) -> str:
    rule = f"rule {index + 1} ({capture.rules[index]})" if index < len(capture.rules) else f"no rule ({capture.label})"
    return f"{capture.name}: {rule}: {hits:,} packets"
