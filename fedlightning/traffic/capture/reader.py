"""One capture, from files or any binary stream → batches of `PACKET` records, with every packet accounted for."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from fedlightning.display import printable
from fedlightning.errors import UserError
from fedlightning.traffic.capture.compression import CUT_OFF, BrokenStream, plain_chunks
from fedlightning.traffic.capture.containers import NotACapture, read_frames
from fedlightning.traffic.capture.decode import decode
from fedlightning.traffic.capture.links import LINK_NAMES
from fedlightning.traffic.capture.packets import PACKET, UNREADABLE, Skip
from fedlightning.traffic.capture.tracking import Tracker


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

    def __init__(self) -> None:
        self.tally = Tally()
        self.damage: list[str] = []
        self._tracker = Tracker()
        self._broken: list[str] = []

    def read_files(self, paths: Iterable[Path]) -> Iterator[np.ndarray]:
        for path in paths:
            with _opened(path) as stream:
                yield from self.read(stream, printable(path))

    def read(self, stream: IO[bytes], name: str) -> Iterator[np.ndarray]:
        """Read a pcap or pcapng stream to its end, without seeking. `name` is for messages."""
        before = self.tally.packets
        try:
            for data, frames in read_frames(plain_chunks(stream)):
                packets = decode(data, frames)
                self._tracker.track(packets)
                self.tally.outcomes.update({Skip(code): count for code, count in count_values(packets["skip"]).items()})
                self.tally.link_types.update(count_values(frames["link_type"]))
                self.tally.steps_back = self._tracker.steps_back
                yield packets
        except BrokenStream as problem:
            whole = self.tally.packets - before
            self._broken.append(f"{name} {problem} after {whole:,} whole packets; those are kept.")
            if str(problem) != CUT_OFF:
                self.damage.append(self._broken[-1])
                yield np.empty(0, PACKET)
        except NotACapture as problem:
            raise UserError(
                f"{name} {problem}. Give a pcap or pcapng file, plain or packed with gzip, bzip2, xz, zstd or lz4; "
                "Wireshark's `editcap -F pcapng` converts other capture formats."
            ) from None

    @property
    def one_way(self) -> bool:
        return self.tally.used > 1 and not self._tracker.two_way

    def warnings(self, name: str) -> list[str]:
        """What a person should know about the capture of this name, once it has been read."""
        lines = list(self._broken)
        if unknown := sorted(self.tally.link_types.keys() - LINK_NAMES.keys()):
            lines.append(
                f"{name}: packets of link type {', '.join(map(str, unknown))} cannot be read and are skipped. "
                f"These can: {', '.join(dict.fromkeys(LINK_NAMES.values()))}."
            )
        if overflow := self.tally.outcomes[Skip.TOO_MANY_FLOWS]:
            lines.append(
                f"{name}: {overflow:,} packets are skipped because their slot held too many flows. "
                "A smaller window.slot_seconds keeps them."
            )
        if self.one_way:
            lines.append(f"{name} is one-way: no flow has a reply, which a model may take for the sign of an attack.")
        return lines


def count_values(values: np.ndarray) -> dict[int, int]:
    """How often each of these small non-negative integers occurs."""
    counts = np.bincount(values)
    return {int(value): int(counts[value]) for value in np.flatnonzero(counts)}


def in_time_order(paths: Sequence[Path]) -> list[Path]:
    """A rotation's files by first timestamp. Equal ones go by name, with numbers compared as numbers."""
    if len(paths) == 1:
        return list(paths)
    return sorted(paths, key=lambda path: (first_time_ns(path) or 0, _natural_key(str(path))))


def first_time_ns(path: Path) -> int | None:
    """The time of the file's first packet; None if it has none, or is no capture."""
    with _opened(path) as stream, suppress(BrokenStream, NotACapture):
        for _, frames in read_frames(plain_chunks(stream)):
            return int(frames[0]["time_ns"])
    return None


def _natural_key(text: str) -> list[str | int]:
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
