"""Labelled packets → windows: the packets of one flow in one slot of the epoch's grid."""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlightning.traffic.compiled import inner, kernel, mix
from fedlightning.traffic.packets import PACKET, Skip
from fedlightning.traffic.tracking import LATE_NS

MAX_FLOWS_PER_SLOT = 1 << 20
IGNORED, BENIGN_CODE = -1, 0  # a higher label code is an attack type
NO_ROW = -1

WINDOW = np.dtype(
    [
        ("key", np.uint64),  # hash of flow, slot and era
        ("flow", np.uint64),
        ("slot", np.int64),
        ("era", np.int64),
        ("number", np.int64),  # windows count from 0 in the order of their first packets
        ("packets", np.int64),  # all of them, held or not
        ("label", np.int32),  # that of the first attack packet, if there is one
    ],
    align=True,
)
PLACE = np.dtype([("row", np.int32), ("position", np.int32)])
_SLOT = np.dtype([(name, np.int64) for name in ("slot", "era", "flows")])
_SETTINGS = ("window_packets", "slot_ns", "max_flows", "salt")
_STATE = np.dtype([(name, np.int64) for name in (*_SETTINGS, "open", "opened", "overflow", "era", "clock_ns")])


@dataclass(frozen=True)
class Windows:
    """Finished windows with their first packets.

    Attributes:
        rows: a `WINDOW` each.
        packets: `PACKET` records, in the order of their arrival.
        places: a `PLACE` for each packet: its window's index in `rows`, and its position in that window.
    """

    rows: np.ndarray
    packets: np.ndarray
    places: np.ndarray

    def where(self, mask: np.ndarray) -> "Windows":
        # `compress` copies whole records, several times faster than indexing, which goes field by field.
        held = mask[self.places["row"]]
        places = self.places.compress(held)
        places["row"] = (np.cumsum(mask) - 1)[places["row"]]
        return Windows(self.rows.compress(mask), self.packets.compress(held), places)


_NO_WINDOWS = Windows(np.empty(0, WINDOW), np.empty(0, PACKET), np.empty(0, PLACE))


class FlowTable:
    """The open windows of one capture. The windows it gives do not depend on how packets are cut into batches."""

    def __init__(self, window_packets: int, slot_ns: int, max_flows_per_slot: int = MAX_FLOWS_PER_SLOT) -> None:
        self._states = np.zeros(1, _STATE)
        self._state = self._states[0]
        # The salt moves windows within the index only, so that no traffic can be crafted to pile up there.
        for name, value in zip(
            _SETTINGS, (window_packets, slot_ns, max_flows_per_slot, secrets.randbits(63)), strict=True
        ):
            self._state[name] = value
        self._slots = np.zeros(LATE_NS // slot_ns + 2, _SLOT)  # a ring of the slots that a packet can still join
        self._horizon = (0, 0)  # era and slot of the oldest window that may be open
        self._keep(_NO_WINDOWS)

    @property
    def overflow(self) -> int:
        """Packets that opened no window because their slot was full."""
        return int(self._state["overflow"])

    def add(self, packets: np.ndarray, labels: np.ndarray) -> Windows:
        """Take a reader's batch with an int32 label code for each packet; give the windows that are finished now."""
        if self._state["open"] + len(packets) > len(self._rows):
            self._reindex(self._rows[: self._state["open"]], room=len(packets))
        places = np.empty(len(packets), PLACE)
        _place_packets(packets, labels, places, self._rows, self._index, self._slots, self._states)
        held = places["row"] != NO_ROW
        if held.any():
            self._packets.append(packets.compress(held))
            self._places.append(places.compress(held))

        era, slot = int(self._state["era"]), int((self._state["clock_ns"] - LATE_NS) // self._state["slot_ns"])
        if (era, slot) == self._horizon:
            return _NO_WINDOWS
        self._horizon = era, slot
        windows = self._open_windows()
        finished = (windows.rows["era"] < era) | (windows.rows["slot"] < slot)
        self._keep(windows.where(~finished))
        return windows.where(finished)

    def flush(self) -> Windows:
        """Finish every open window, at the capture's end."""
        windows = self._open_windows()
        self._keep(_NO_WINDOWS)
        return windows

    def _open_windows(self) -> Windows:
        return Windows(self._rows[: self._state["open"]], join(self._packets), join(self._places))

    def _keep(self, windows: Windows) -> None:
        self._packets, self._places = [windows.packets], [windows.places]
        self._reindex(windows.rows, room=0)

    def _reindex(self, rows: np.ndarray, room: int) -> None:
        capacity = 1 << (2 * len(rows) + room).bit_length()
        self._rows, self._index = np.empty(capacity, WINDOW), np.full(2 * capacity, NO_ROW, np.int32)
        self._state["open"] = len(rows)
        _fill(rows, self._rows, self._index, self._states)


def join(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate arrays of one record type as plain bytes, which is several times faster than field by field."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


@inner
def _probe(index: np.ndarray, rows: np.ndarray, key: Any, salt: int) -> int:
    """Where the index has, or would have, the window of this key. The index is never more than half full."""
    last = len(index) - 1
    at = int(np.int64(mix(key, salt))) & last
    while index[at] != NO_ROW and rows[index[at]]["key"] != key:
        at = at + 1 & last
    return at


@kernel
def _fill(source: np.ndarray, rows: np.ndarray, index: np.ndarray, states: np.ndarray) -> None:
    for row in range(len(source)):
        rows[row] = source[row]
        index[_probe(index, rows, source[row]["key"], states[0]["salt"])] = row


@kernel
def _place_packets(
    packets: np.ndarray,
    labels: np.ndarray,
    places: np.ndarray,
    rows: np.ndarray,
    index: np.ndarray,
    slots: np.ndarray,
    states: np.ndarray,
) -> None:
    state = states[0]
    for number in range(len(packets)):
        packet, place = packets[number], places[number]
        place["row"] = NO_ROW
        if packet["skip"] != Skip.NONE:
            continue
        if packet["era"] != state["era"] or packet["time_ns"] > state["clock_ns"]:
            state["era"], state["clock_ns"] = packet["era"], packet["time_ns"]
        if labels[number] == IGNORED:
            continue
        row = _find_or_open(packet, rows, index, slots, state)
        if row == NO_ROW:
            state["overflow"] += 1
            continue
        window = rows[row]
        if window["packets"] < state["window_packets"]:
            place["row"], place["position"] = row, window["packets"]
        window["packets"] += 1
        if window["label"] == BENIGN_CODE:
            window["label"] = labels[number]


@inner
def _find_or_open(packet: Any, rows: np.ndarray, index: np.ndarray, slots: np.ndarray, state: Any) -> int:
    """The row of the packet's window; `NO_ROW` if it has none and its slot is full."""
    slot, era = packet["time_ns"] // state["slot_ns"], packet["era"]
    key = mix(mix(packet["flow"], slot), era)
    at = _probe(index, rows, key, state["salt"])
    if index[at] == NO_ROW:
        filling = slots[slot % len(slots)]
        if filling["slot"] != slot or filling["era"] != era:
            filling["slot"], filling["era"], filling["flows"] = slot, era, 0
        if filling["flows"] == state["max_flows"]:
            return NO_ROW
        filling["flows"] += 1
        index[at] = state["open"]
        window = rows[state["open"]]
        window["key"], window["flow"], window["slot"], window["era"] = key, packet["flow"], slot, era
        window["number"], window["packets"], window["label"] = state["opened"], 0, BENIGN_CODE
        state["open"] += 1
        state["opened"] += 1
    return int(np.int64(index[at]))
