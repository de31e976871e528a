"""The table of scored windows that monitors pass to each other."""

from collections.abc import Callable, Iterable
from enum import IntEnum

import numpy as np

from fedlightning.traffic.capture.packets import address_text, timestamps_ns

Index = np.ndarray | slice
EVERY = slice(None)


class Cause(IntEnum):
    """Why a window counts as a part of an attack."""

    MODEL = 0
    REQUESTS = 1  # this and the next three: beyond the baseline
    CONNECTIONS = 2
    UNANSWERED = 3
    HELD = 4
    SUBNET = 5
    SCAN = 6
    STORM = 7


# `src` sent the window's first packet. `WINDOW` and `PACKET` explain the columns that have no comment.
VERDICT = np.dtype(
    [
        *((name, np.int64) for name in ("shift_ns", "slot", "first_ns", "last_ns", "packets", "replies", "bytes")),
        *((name, np.uint64) for name in ("src", "dst")),  # hashes of the addresses
        *((name, np.uint64) for name in ("src_high", "src_low", "dst_high", "dst_low")),
        *((name, np.uint64) for name in ("functions_low", "functions_high")),
        *((name, np.int32) for name in ("label", "src_port", "dst_port", "messages", "reply_messages")),
        *((name, np.uint16) for name in ("vlan", "tcp_flags")),
        *((name, np.uint8) for name in ("ip_version", "protocol", "flags_seen")),
        ("sender", np.uint64),  # a hash of the flow and its first sender. The other end's differs in the last bit.
        ("score", np.float64),
        ("role", np.uint8),  # of the first packet: `REQUEST`, `ANSWER` or `SOLICITED`
        ("sends", np.bool_),  # whether `src` has sent data, and whether `dst` has
        ("gets", np.bool_),
        ("to_group", np.bool_),
        ("fragment", np.bool_),
        # Monitors fill in the rest.
        ("known", np.bool_),  # whether the baseline has its conversation, at about this rate
        ("cause", np.uint8),
        ("due", np.int64),  # the slot in which it was found to be a part of an attack
        ("case", np.uint64),  # equal for all windows of one incident
    ],
    align=True,
)
_PAIRS = [(f"src{part}", f"dst{part}") for part in ("", "_high", "_low", "_port")]
_PAIRS += [("sends", "gets"), ("messages", "reply_messages")]
_OPPOSITE = dict(_PAIRS) | {other: one for one, other in _PAIRS}


class Verdicts:
    """Columns of `VERDICT`, which never change, and are only gathered when they are asked for.

    A flood has hundreds of thousands of windows in a slot, of which most monitors read a few columns. Copying whole
    records from one to the next would take most of the time.
    """

    def __init__(self, length: int, fetch: Callable[[str, Index], np.ndarray], **columns: np.ndarray) -> None:
        self._length, self._fetch, self._columns = length, fetch, columns

    @classmethod
    def of(cls, records: np.ndarray) -> "Verdicts":
        return cls(len(records), lambda name, index: records[name][index])

    @staticmethod
    def joined(tables: Iterable["Verdicts"]) -> "Verdicts":
        parts = [table for table in tables if len(table)]
        if len(parts) <= 1:
            return parts[0] if parts else NO_VERDICTS
        starts = np.cumsum([0, *map(len, parts)])

        def fetch(name: str, index: Index) -> np.ndarray:
            if isinstance(index, slice) or starts[-1] <= 16 * len(index):
                return np.concatenate([part[name] for part in parts])[index]
            owners, found = np.searchsorted(starts, index, "right") - 1, np.empty(len(index), VERDICT[name])
            for number, part in enumerate(parts):
                found[owners == number] = part.column(name, index[owners == number] - starts[number])
            return found

        return Verdicts(int(starts[-1]), fetch)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = np.ascontiguousarray(self._fetch(name, EVERY))
        return self._columns[name]

    def column(self, name: str, index: Index) -> np.ndarray:
        """Some rows of a column."""
        return self._columns[name][index] if name in self._columns else self._fetch(name, index)

    def take(self, rows: np.ndarray) -> "Verdicts":
        return Verdicts(len(rows), lambda name, index: self.column(name, rows[index])) if len(rows) else NO_VERDICTS

    def compress(self, chosen: np.ndarray) -> "Verdicts":
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def newest(self, count: int) -> "Verdicts":
        return self if len(self) <= count else self.take(np.arange(len(self) - count, len(self)))

    def sorted_by(self, name: str) -> "Verdicts":
        values = self[name]
        return self if (values[1:] >= values[:-1]).all() else self.take(np.argsort(values, kind="stable"))

    def replace(self, **columns: np.ndarray | int | float) -> "Verdicts":
        filled = {
            name: np.broadcast_to(np.asarray(values, VERDICT[name]), len(self)) for name, values in columns.items()
        }
        return Verdicts(
            len(self), lambda name, index: self[name] if index is EVERY else self.column(name, index), **filled
        )

    def turned(self, chosen: np.ndarray) -> "Verdicts":
        """With the ends of the chosen windows swapped."""

        def fetch(name: str, index: Index) -> np.ndarray:
            values = self.column(name, index)
            if name == "replies":
                return np.where(chosen[index], self.column("packets", index) - values, values)
            return np.where(chosen[index], self.column(_OPPOSITE[name], index), values) if name in _OPPOSITE else values

        return Verdicts(len(self), fetch) if chosen.any() else self

    def kept(self) -> "Verdicts":
        """A copy that holds on to no other table, for keeping beyond a batch."""
        if not len(self):
            return NO_VERDICTS
        columns = {name: self[name] for name in VERDICT.names or ()}
        return Verdicts(len(self), lambda name, index: columns[name][index], **columns)

    def addresses(self, end: str, rows: Iterable[int]) -> list[str]:
        """The `src` or `dst` of these rows, as text."""
        index = np.fromiter(rows, np.int64)
        parts = (self.column(name, index).tolist() for name in ("ip_version", f"{end}_high", f"{end}_low"))
        return list(map(address_text, *parts))

    def stamps_ns(self, name: str) -> np.ndarray:
        """`first_ns` or `last_ns`, as the file gives them."""
        return timestamps_ns(self, name)


NO_VERDICTS = Verdicts.of(np.empty(0, VERDICT))
