"""Labelled packets → windows: the packets of one flow in one slot of the epoch's grid."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel, mix
from fedlightning.traffic.capture.packets import PACKET, TCP, Skip
from fedlightning.traffic.capture.timeline import LATE_NS
from fedlightning.traffic.windows.context import SlotContext

MAX_FLOWS_PER_SLOT = 1 << 20
IGNORED, BENIGN_CODE = -1, 0  # a higher label code is an attack type
NO_ROW = -1
MESSAGE_BYTES = 1000  # an IP packet with data that is shorter than this is a message, and no part of a bulk transfer

WINDOW = np.dtype(
    [
        ("key", np.uint64),  # hash of flow and slot
        ("flow", np.uint64),
        ("slot", np.int64),
        ("number", np.int64),  # windows count from 0 in the order of their first packets
        ("src", np.uint64),  # hash of the first packet's sender
        ("dst_high", np.uint64),
        ("dst_low", np.uint64),
        ("first_ns", np.int64),
        ("last_ns", np.int64),
        ("shift_ns", np.int64),  # the first packet's
        ("packets", np.int64),  # all of them, held or not, and the ignored too
        ("replies", np.int64),  # those from the other end
        ("bytes", np.int64),
        ("functions_low", np.uint64),  # a bit for each Modbus function that was requested: 0 to 63, and 64 to 127
        ("functions_high", np.uint64),
        ("messages", np.int32),  # from the first packet's sender
        ("reply_messages", np.int32),
        ("held", np.int32),
        ("label", np.int32),  # that of the first attack packet, if there is one
        ("tcp_flags", np.uint16),  # this and the next four are the first packet's
        ("ip_version", np.uint8),
        ("protocol", np.uint8),
        ("side", np.uint8),
        ("broadcast", np.bool_),
        ("payloads", np.uint8),  # a bit for each side that has sent data
        ("flags_seen", np.uint8),  # the TCP flags of all its packets
    ],
    align=True,
)
# A packet's window in `rows`, its position in that window, and its record in `pool`.
PLACE = np.dtype([("row", np.int32), ("position", np.int32), ("packet", np.int64)])
_SLOT = np.dtype([(name, np.int64) for name in ("slot", "flows")])
_SETTINGS = ("window_packets", "slot_ns", "max_flows", "salt", "takes_frames")
_CLOCK = ("clock_ns", "shift_ns")
_STATE = np.dtype([(name, np.int64) for name in (*_SETTINGS, "open", "held", "opened", "overflow", *_CLOCK)])


@dataclass(frozen=True)
class Windows:
    """Windows with their first packets.

    Attributes:
        rows: a `WINDOW` each, in the order of their first packets.
        places: a `PLACE` for each of those packets, in the order of their arrival.
        pool: the `PACKET` records that `places` points to, among others. Most windows of a flood are never sampled,
            so their packets are not copied.
        context: [windows, `CONTEXT`], if the table was asked for it.
    """

    rows: np.ndarray
    places: np.ndarray
    pool: np.ndarray
    context: np.ndarray | SlotContext | None = None

    def packets(self) -> np.ndarray:
        """A `PACKET` for each place."""
        # `take` and `compress` copy whole records, several times faster than indexing, which goes field by field.
        return self.pool.take(self.places["packet"])

    def where(self, mask: np.ndarray) -> "Windows":
        places = self.places.compress(mask[self.places["row"]])
        places["row"] = (np.cumsum(mask) - 1)[places["row"]]
        return Windows(
            self.rows.compress(mask), places, self.pool, None if self.context is None else self.context[mask]
        )

    def first_places(self) -> np.ndarray:
        """For each window, where in `places` its first packet is."""
        first, places = np.empty(len(self.rows), np.int64), np.flatnonzero(self.places["position"] == 0)
        first[self.places["row"][places]] = places
        return first

    def first_packets(self) -> np.ndarray:
        return self.pool.take(self.places["packet"][self.first_places()])

    def parts(self, size: int) -> Iterator["Windows"]:
        """So many windows at a time."""
        places = self.places.take(np.argsort(self.places["row"] // size, kind="stable"))
        for start in range(0, len(self.rows), size):
            rows = self.rows[start : start + size]
            part_places, places = np.split(places, [rows["held"].sum()])
            part_places["row"] -= start
            yield Windows(
                rows, part_places, self.pool, None if self.context is None else self.context[start : start + size]
            )


_NO_WINDOWS = Windows(np.empty(0, WINDOW), np.empty(0, PLACE), np.empty(0, PACKET))


class FlowTable:
    """The open windows of one capture. The windows it gives do not depend on how packets are cut into batches."""

    def __init__(
        self, window_packets: int, slot_ns: int, max_flows_per_slot: int = MAX_FLOWS_PER_SLOT, context: bool = False
    ) -> None:
        self._context, self._states = context, np.zeros(1, _STATE)
        self._state = state = self._states[0]
        state["window_packets"], state["slot_ns"], state["max_flows"] = window_packets, slot_ns, max_flows_per_slot
        state["salt"] = secrets.randbits(63)  # moves windows within the index only, so no flood can aim at one spot
        self._slots = np.zeros(LATE_NS // slot_ns + 2, _SLOT)  # a ring of the slots that a packet can still join
        self._horizon = 0  # the slot of the oldest window that may be open
        self._batch_packets = 0
        self._store(_NO_WINDOWS, room=0)

    @property
    def overflow(self) -> int:
        """Packets that opened no window because their slot was full."""
        return int(self._state["overflow"])

    @property
    def clock_ns(self) -> int:
        """The time of the newest packet."""
        return int(self._state["clock_ns"])

    @property
    def shift_ns(self) -> int:
        """`clock_ns` minus that packet's timestamp."""
        return int(self._state["shift_ns"])

    @property
    def open_windows(self) -> int:
        return int(self._state["open"])

    def take_frames(self) -> None:
        """From now on, frames without IP form windows too, which hold their first frame alone."""
        self._state["takes_frames"] = True

    def add(self, packets: np.ndarray, labels: np.ndarray) -> Windows:
        """Take a reader's batch with an int32 label code for each packet; give the windows that are finished now."""
        self.take(packets, labels)
        return self.finished()

    def take(self, packets: np.ndarray, labels: np.ndarray) -> None:
        state = self._state
        if state["open"] + len(packets) > len(self._space.rows) or state["held"] + len(packets) > len(self._space.pool):
            self._store(self._open_windows(), room=2 * len(packets))
        space = self._space
        _add_packets(packets, labels, space.rows, space.places, space.pool, self._index, self._slots, self._states)
        self._batch_packets = len(packets)

    def finished(self) -> Windows:
        """Remove the windows that no packet can join any more."""
        state = self._state
        slot = int((state["clock_ns"] - LATE_NS) // state["slot_ns"])
        if slot == self._horizon:
            return _NO_WINDOWS
        self._horizon = slot
        windows = self._open_windows()
        finished = windows.rows["slot"] < slot
        if not finished.any():
            return _NO_WINDOWS
        self._store(windows.where(~finished), room=self._batch_packets)
        return self._finish(windows.where(finished))

    def flush(self) -> Windows:
        """Finish every open window, at the capture's end."""
        windows = self._open_windows()
        self._store(_NO_WINDOWS, room=0)
        return self._finish(windows)

    def _finish(self, windows: Windows) -> Windows:
        """Ignored packets give no window, but count towards the others' context."""
        if self._context:
            windows = replace(windows, context=SlotContext(windows.rows))
        return windows if windows.rows["held"].all() else windows.where(windows.rows["held"] > 0)

    def _open_windows(self) -> Windows:
        space = self._space
        return Windows(space.rows[: self._state["open"]], space.places[: self._state["held"]], space.pool)

    def _store(self, windows: Windows, room: int) -> None:
        """Move these windows to new arrays that fit twice the present load, and `room` more windows and packets."""
        rows, held = (2 * int(self._state[count]) + room for count in ("open", "held"))
        self._space = space = Windows(np.empty(rows, WINDOW), np.empty(held, PLACE), np.empty(held, PACKET))
        self._index = np.full(1 << (rows + rows // 2).bit_length(), NO_ROW, np.int32)
        self._state["open"], self._state["held"] = len(windows.rows), len(windows.places)
        _move_rows(windows.rows, space.rows, self._index, self._states)
        _move_packets(windows.places, windows.pool, space.places, space.pool)


@inner
def _probe(index: np.ndarray, rows: np.ndarray, key: Any, salt: int) -> int:
    """Where the index has, or would have, the window of this key. The index is never full."""
    last = len(index) - 1
    at = int(np.int64(mix(key, salt))) & last
    while index[at] != NO_ROW and rows[index[at]]["key"] != key:
        at = at + 1 & last
    return at


@kernel
def _move_rows(source: np.ndarray, rows: np.ndarray, index: np.ndarray, states: np.ndarray) -> None:
    for row in range(len(source)):
        rows[row] = source[row]
        index[_probe(index, rows, source[row]["key"], states[0]["salt"])] = row


@kernel
def _move_packets(source: np.ndarray, source_pool: np.ndarray, places: np.ndarray, pool: np.ndarray) -> None:
    for held in range(len(source)):
        places[held], pool[held] = source[held], source_pool[source[held]["packet"]]
        places[held]["packet"] = held


@kernel
def _add_packets(
    packets: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    pool: np.ndarray,
    index: np.ndarray,
    slots: np.ndarray,
    states: np.ndarray,
) -> None:
    state = states[0]
    for number in range(len(packets)):
        packet = packets[number]
        if packet["skip"] != Skip.NONE and not (packet["skip"] == Skip.NOT_IP and state["takes_frames"]):
            continue
        if packet["time_ns"] > state["clock_ns"]:
            state["clock_ns"], state["shift_ns"] = packet["time_ns"], packet["shift_ns"]
        row = _find_or_open(packet, rows, index, slots, state)
        if row == NO_ROW:
            state["overflow"] += 1
            continue
        window = rows[row]
        _count(window, packet)
        if labels[number] == IGNORED:
            continue
        if window["held"] == 0:
            window["number"] = state["opened"]
            state["opened"] += 1
        if window["held"] < (state["window_packets"] if packet["ip_version"] else 1):
            place, pool[state["held"]] = places[state["held"]], packet
            place["row"], place["position"], place["packet"] = row, window["held"], state["held"]
            state["held"] += 1
            window["held"] += 1
        if window["label"] == BENIGN_CODE:
            window["label"] = labels[number]


@inner
def _count(window: Any, packet: Any) -> None:
    window["packets"] += 1
    window["replies"] += packet["side"] != window["side"]
    window["bytes"] += packet["ip_length"]
    window["last_ns"] = packet["time_ns"]
    if packet["protocol"] != TCP or packet["tcp_payload_length"]:
        window["payloads"] |= 1 << packet["side"]
        if packet["ip_length"] < MESSAGE_BYTES and packet["side"] == window["side"]:
            window["messages"] += 1
        elif packet["ip_length"] < MESSAGE_BYTES:
            window["reply_messages"] += 1
    window["flags_seen"] |= packet["tcp_flags"]
    if packet["modbus_request"] >= 64:
        window["functions_high"] |= np.uint64(1) << np.uint64(packet["modbus_request"] - 64)
    elif packet["modbus_request"]:
        window["functions_low"] |= np.uint64(1) << np.uint64(packet["modbus_request"])


@inner
def _find_or_open(packet: Any, rows: np.ndarray, index: np.ndarray, slots: np.ndarray, state: Any) -> int:
    """The row of the packet's window; `NO_ROW` if it has none and its slot is full."""
    slot = packet["time_ns"] // state["slot_ns"]
    key = mix(mix(packet["flow"], slot), 0)  # samples are drawn by this key, so stored runs depend on its exact form
    at = _probe(index, rows, key, state["salt"])
    if index[at] == NO_ROW:
        filling = slots[slot % len(slots)]
        if filling["slot"] != slot:
            filling["slot"], filling["flows"] = slot, 0
        if filling["flows"] == state["max_flows"]:
            return NO_ROW
        filling["flows"] += 1
        index[at] = state["open"]
        window = rows[state["open"]]
        window["key"], window["flow"], window["slot"], window["shift_ns"] = (
            key,
            packet["flow"],
            slot,
            packet["shift_ns"],
        )
        window["src"] = mix(packet["src_high"], packet["src_low"])
        window["dst_high"], window["dst_low"] = packet["dst_high"], packet["dst_low"]
        window["ip_version"], window["broadcast"] = packet["ip_version"], packet["broadcast"]
        window["first_ns"], window["side"], window["label"] = packet["time_ns"], packet["side"], BENIGN_CODE
        window["protocol"], window["tcp_flags"] = packet["protocol"], packet["tcp_flags"]
        window["packets"] = window["replies"] = window["bytes"] = window["held"] = window["payloads"] = 0
        window["messages"] = window["reply_messages"] = window["flags_seen"] = 0
        window["functions_low"] = window["functions_high"] = 0
        state["open"] += 1
    return int(np.int64(index[at]))
