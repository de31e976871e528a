"""A labelled capture → sampled flow windows, through the cache."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedlightning.cache import cached_dataset
from fedlightning.dataset import BENIGN, Dataset, Names, Split
from fedlightning.display import printable
from fedlightning.errors import UserError
from fedlightning.traffic.features import FEATURES
from fedlightning.traffic.packets import SECOND_NS, Skip
from fedlightning.traffic.reader import CaptureReader, in_time_order
from fedlightning.traffic.rules import IGNORE, Rule, first_match
from fedlightning.traffic.sampling import Sampler
from fedlightning.traffic.windows import IGNORED, FlowTable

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


@dataclass(frozen=True)
class WindowSettings:
    """How flows are cut into windows.

    Args:
        packets: A window holds a flow's first packets in a slot, at most this many.
        slot_seconds: The length of a slot.
    """

    packets: int = 10
    slot_seconds: float = 10.0

    def __post_init__(self) -> None:
        if not 1 <= self.packets <= MAX_WINDOW_PACKETS:
            raise UserError(f"window.packets is {self.packets}; give a number from 1 to {MAX_WINDOW_PACKETS}.")
        if not MIN_SLOT_SECONDS <= self.slot_seconds <= MAX_SLOT_SECONDS:
            raise UserError(
                f"window.slot_seconds is {self.slot_seconds}; give {MIN_SLOT_SECONDS} to {MAX_SLOT_SECONDS} seconds."
            )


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
    outcomes = [*(rule.label for rule in capture.rules), capture.label]
    labels = tuple(label for label in dict.fromkeys([BENIGN, *outcomes]) if label != IGNORE)
    codes = np.array([IGNORED if label == IGNORE else labels.index(label) for label in outcomes], np.int32)
    hits = np.zeros(len(outcomes), np.int64)

    reader = CaptureReader()
    table = FlowTable(window.packets, round(window.slot_seconds * SECOND_NS))
    label_caps = [caps.benign if label == BENIGN else caps.attack for label in labels]
    sampler = Sampler([cap or math.inf for cap in label_caps], caps.flow or math.inf, window.packets, seed)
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
    return Dataset(
        x=x,
        features=FEATURES,
        label=Names(np.ascontiguousarray(windows["label"]), labels),
        client=Names.repeat(capture.name, len(x)),
        origin=Names.repeat(capture.name, len(x)),
        length=np.minimum(windows["packets"], window.packets).astype(np.int16),
        group=windows["flow"].astype(np.int64),
        split=np.full(len(x), Split.UNDECIDED, np.int8),
        details=tuple(details),
        warnings=tuple(reader.warnings(capture.name)),
    )


def _hits_line(capture: Capture, index: int, hits: int) -> str:
    rule = f"rule {index + 1} ({capture.rules[index]})" if index < len(capture.rules) else f"no rule ({capture.label})"
    return f"{capture.name}: {rule}: {hits:,} packets"
