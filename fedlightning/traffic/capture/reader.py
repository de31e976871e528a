"""One capture, from files or any binary stream → batches of `PACKET` records, with every packet accounted for."""

import re
import select
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from fedlightning.compression import CUT_OFF, read_chunks, unpack
from fedlightning.display import printable
from fedlightning.errors import UserError
from fedlightning.traffic.capture.containers import EmptyFile, Frames, NotACapture, read_frames
from fedlightning.traffic.capture.decode import decode
from fedlightning.traffic.capture.frames import NO_PACKET
from fedlightning.traffic.capture.links import LINK_NAMES
from fedlightning.traffic.capture.packets import PACKET, UNREADABLE, Skip
from fedlightning.traffic.capture.timeline import Timeline
from fedlightning.traffic.capture.tracking import Tracker
from fedlightning.traffic.capture.transport import MODBUS_PORTS, port_mask

IDLE_SECONDS = 0.5  # how long a pipe's last packets wait for more, which would show whether their time is right
FAULTS_SHOWN = 5


@dataclass
class Tally:
    """A capture's packets by what became of them, and by link type."""

    outcomes: Counter[Skip] = field(default_factory=Counter)
    link_types: Counter[int] = field(default_factory=Counter)
    steps_back: int = 0

    @property
    def packets(self) -> int:
        return self.outcomes.total()

    @property
    def used(self) -> int:
        return self.outcomes[Skip.NONE]

    @property
    def unreadable(self) -> int:
        """Packets skipped for one of the `UNREADABLE` reasons."""
        return sum(self.outcomes[reason] for reason in UNREADABLE)

    @property
    def skipped(self) -> dict[str, int]:
        return {skip.name.lower(): count for skip, count in sorted(self.outcomes.items()) if skip and count}

    def move_to_skipped(self, reason: Skip, packets: int) -> None:
        self.outcomes.update({Skip.NONE: -packets, reason: packets})

    def __str__(self) -> str:
        return account(self.used, self.skipped, self.steps_back)


def account(used: int, skipped: dict[str, int], steps_back: int) -> str:
    """Such as "12 packets = 9 used + 3 skipped (2 not_ip, 1 duplicate)"."""
    total = sum(skipped.values())
    text = f"{used + total:,} packets = {used:,} used + {total:,} skipped"
    if skipped:
        text += f" ({', '.join(f'{count:,} {reason}' for reason, count in skipped.items())})"
    return text + (f"; steps back of the clock: {steps_back:,}" if steps_back else "")


class CaptureReader:
    """Reads the parts of one capture in turn. A batch has a record for every frame; `skip` is 0 in those to use.

    Attributes:
        tally: the packets so far. Its `used` and `unreadable` may be read from another thread.
        damage: a sentence for each damaged place so far, such as a bad record or corrupt compression. It only grows,
            and a batch, perhaps an empty one, follows each entry at once. A file that is cut off is not damaged.
    """

    def __init__(self, modbus_ports: Sequence[int] = MODBUS_PORTS, timeline: bool = True) -> None:
        """With `timeline` false, a packet's time is its timestamp, whatever the capture's clocks do."""
        self._is_modbus = port_mask(modbus_ports, "modbus_ports")
        self._timeline = Timeline() if timeline else None
        self.tally = Tally()
        self.damage: list[str] = []
        self._tracker = Tracker()
        self._faults: list[str] = []

    def read_files(self, paths: Iterable[Path]) -> Iterator[np.ndarray]:
        """Read the files of a rotation. One that is no capture counts as damage, unless none of them is a capture."""
        paths, refused = list(paths), 0
        for path in paths:
            name = printable(path)
            try:
                with _opened(path) as stream:
                    yield from self._read(stream, name)
            except NotACapture as problem:
                refused += 1
                if refused == len(paths):
                    raise _refusal(name, problem) from None
                yield from self._report(f"{name} {problem}, and is left out.", not isinstance(problem, EmptyFile))

    def read(self, stream: IO[bytes], name: str, start: int = 0, end: int | None = None) -> Iterator[np.ndarray]:
        """Read a pcap or pcapng stream, without seeking: all its frames, or some. `name` is for messages."""
        try:
            yield from self._read(stream, name, start, end)
        except NotACapture as problem:
            raise _refusal(name, problem) from None

    def _read(self, stream: IO[bytes], name: str, start: int = 0, end: int | None = None) -> Iterator[np.ndarray]:
        before, last_fault, passed = self.tally.link_types.total(), None, 0
        for found in read_frames(unpack(read_chunks(stream))):
            if isinstance(found, Frames):
                records = found.records[max(start - passed, 0) : None if end is None else end - passed]
                passed += len(found.records)
                if len(records):
                    self.tally.link_types.update(_count_link_types(records))
                    yield from self._complete(decode(found.data, records, self._is_modbus), flush=False)
                if end is not None and passed >= end:
                    break
                if self._timeline and self._timeline.is_waiting and _falls_idle(stream):
                    yield from self._complete(np.empty(0, PACKET), flush=True)
                last_fault = None
            elif passed >= start and (
                last_fault is None or (last_fault == CUT_OFF and found != CUT_OFF)
            ):  # once a place
                last_fault, whole = found, self.tally.link_types.total() - before
                kept = "those are kept" if found == CUT_OFF else "what can be read before and after is kept"
                yield from self._report(f"{name} {found.text} after {whole:,} whole packets; {kept}.", found != CUT_OFF)
        yield from self._complete(np.empty(0, PACKET), flush=True)

    def _complete(self, packets: np.ndarray, flush: bool) -> Iterator[np.ndarray]:
        if self._timeline:
            packets = self._timeline.place(packets, flush)
            self.tally.steps_back = self._timeline.steps_back
        if len(packets):
            self._tracker.track(packets)
            outcomes = count_values(packets["skip"])
            self.tally.outcomes.update({Skip(code): outcomes[code] for code in outcomes if code != Skip.NO_PACKET})
            yield packets

    def _report(self, sentence: str, is_damage: bool) -> Iterator[np.ndarray]:
        self._faults.append(sentence)
        if is_damage:
            self.damage.append(sentence)
            yield np.empty(0, PACKET)

    @property
    def one_way(self) -> bool:
        return self.tally.used > 1 and not self._tracker.two_way

    def warnings(self, name: str) -> list[str]:
        """What a person should know about the capture of this name, once it has been read."""
        lines = self._faults[:FAULTS_SHOWN]
        if len(self._faults) > FAULTS_SHOWN:
            lines.append(f"{name} is damaged or cut off in {len(self._faults) - FAULTS_SHOWN:,} more places.")
        if unknown := sorted(self.tally.link_types.keys() - LINK_NAMES.keys()):
            lines.append(
                f"{name}: packets of link type {', '.join(map(str, unknown))} cannot be read and are skipped. "
                f"These can: {', '.join(dict.fromkeys(LINK_NAMES.values()))}."
            )
        if hidden := self.tally.outcomes[Skip.UNKNOWN_ENCAPSULATION]:
            lines.append(f"{name}: {hidden:,} packets under MACsec or an unknown header are skipped.")
        if overflow := self.tally.outcomes[Skip.TOO_MANY_FLOWS]:
            lines.append(
                f"{name}: {overflow:,} packets are skipped because their slot held too many flows. "
                "A smaller window.slot_seconds keeps them."
            )
        if self.one_way:
            lines.append(f"{name} is one-way: no flow has a reply, which a model may take for the sign of an attack.")
        return lines


def _falls_idle(stream: IO[bytes]) -> bool:
    """Whether this is a pipe on which nothing arrives for `IDLE_SECONDS`, or a stream that says so itself."""
    if hasattr(stream, "falls_idle"):
        return bool(stream.falls_idle())
    try:
        return not stream.seekable() and not select.select([stream], [], [], IDLE_SECONDS)[0]
    except (AttributeError, OSError, ValueError):  # a stream in memory, or a pipe on Windows
        return False


def _refusal(name: str, problem: NotACapture) -> UserError:
    return UserError(
        f"{name} {problem}. Give a pcap or pcapng file, plain or packed with gzip, bzip2, xz, zstd or lz4; "
        "Wireshark's `editcap -F pcapng` converts other capture formats."
    )


def _count_link_types(frames: np.ndarray) -> dict[int, int]:
    link_types = np.ascontiguousarray(frames["link_type"])
    if link_types.min() == link_types.max() != NO_PACKET:  # the usual case, and much quicker than counting
        return {int(link_types[0]): len(link_types)}
    return count_values(link_types[link_types != NO_PACKET])


def count_values(values: np.ndarray) -> dict[int, int]:
    """How often each of these small non-negative integers occurs."""
    counts = np.bincount(values)
    return {int(value): int(counts[value]) for value in np.flatnonzero(counts)}


def in_time_order(paths: Sequence[Path]) -> list[Path]:
    """A rotation's files by first timestamp. Equal ones go by name, with numbers compared as numbers."""
    if len(paths) == 1:
        return list(paths)
    return sorted(paths, key=lambda path: (first_time_ns(path) or 0, natural_key(str(path))))


def first_time_ns(path: Path) -> int | None:
    found = first_packet(path)
    return found[0] if found else None


def first_packet(path: Path) -> tuple[int, bytes] | None:
    """The time and the bytes of the file's first packet; None if it has none, or is no capture."""
    with _opened(path) as stream, suppress(NotACapture):
        for found in read_frames(unpack(read_chunks(stream))):
            if isinstance(found, Frames) and (is_packet := found.records["link_type"] != NO_PACKET).any():
                frame = found.records[is_packet.argmax()]
                return int(frame["time_ns"]), found.data[frame["start"] :][: frame["captured_bytes"]].tobytes()
    return None


def natural_key(text: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.is_dir():
        raise UserError(f"{printable(path)} is a folder. Name the captures in it, such as with *.pcap.")
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise UserError(f"Cannot read {printable(path)}: {error.strerror}. Check the path and permissions.") from None
