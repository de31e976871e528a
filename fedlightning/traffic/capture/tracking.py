"""Per-capture state: duplicates, the ports of fragments, and whether any flow has a reply."""

from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel, mix
from fedlightning.traffic.capture.packets import SECOND_NS, Skip

DUPLICATE_NS = SECOND_NS // 1000
FRAGMENT_NS = 30 * SECOND_NS  # as long as Linux waits for a datagram's fragments

# Recent packets are remembered by hash in fixed tables, where a new entry pushes out the oldest of its bucket.
BUCKETS, BUCKET_SIZE = 1 << 13, 8
NOT_FOUND = -1
ENTRY = np.dtype(
    [
        ("time_ns", np.int64),
        ("src_port", np.int32),
        ("dst_port", np.int32),
        ("protocol", np.uint8),
        ("tunnel", np.bool_),
    ],
    align=True,
)
# The keys, each bucket's place of its newest, and the entries. Most packets only look through a bucket's keys.
Table = tuple[np.ndarray, np.ndarray, np.ndarray]
STATE = np.dtype([("two_way", np.bool_)])


class Tracker:
    """The state of one capture. Its results do not depend on how the packets are cut into batches."""

    def __init__(self) -> None:
        self._state = np.zeros(1, STATE)
        self._originals, self._first_fragments = (
            (
                np.zeros(BUCKETS * BUCKET_SIZE, np.uint64),
                np.zeros(BUCKETS, np.uint8),
                np.zeros(BUCKETS * BUCKET_SIZE, ENTRY),
            )
            for _ in range(2)
        )
        self._senders = np.zeros(BUCKETS * BUCKET_SIZE, np.uint64)

    def track(self, packets: np.ndarray) -> None:
        """Complete the next decoded packets in place."""
        _track(packets, self._state, self._originals, self._first_fragments, self._senders)

    @property
    def two_way(self) -> bool:
        """Whether any flow has had packets from both of its ends."""
        return bool(self._state["two_way"][0])


@kernel
def _track(
    packets: np.ndarray, states: np.ndarray, originals: Table, first_fragments: Table, senders: np.ndarray
) -> None:
    state = states[0]
    for index in range(len(packets)):
        packet = packets[index]
        if packet["skip"] == Skip.NONE and _is_copy(packet, originals):
            packet["skip"] = Skip.DUPLICATE
        if packet["skip"] == Skip.NONE and packet["datagram"] | packet["carrier"]:
            _join_fragments(packet, first_fragments)
        if packet["skip"] != Skip.NONE:
            continue
        _name_flow(packet)
        if not state["two_way"]:
            place = np.int64(packet["flow"]) & len(senders) - 1
            state["two_way"] = senders[place] == packet["flow"] ^ np.uint64(1 - packet["side"])
            senders[place] = packet["flow"] ^ np.uint64(packet["side"])


@inner
def _is_copy(packet: Any, originals: Table) -> bool:
    place = _find(originals, packet["content"], packet["time_ns"], DUPLICATE_NS)
    if place == NOT_FOUND:
        _remember(originals, packet["content"], packet, False)
        return False
    originals[0][place] = 0  # each original excuses one copy, so a flood of identical packets survives
    return True


@inner
def _join_fragments(packet: Any, first_fragments: Table) -> None:
    if packet["carrier"]:
        _remember(first_fragments, packet["carrier"], packet, True)
    if packet["fragment_offset"]:
        place = _find(first_fragments, packet["datagram"], packet["time_ns"], FRAGMENT_NS)
        if place == NOT_FOUND:
            return
        first = first_fragments[2][place]
        if first["tunnel"]:  # the rest of an inner packet that has been used already
            packet["skip"] = Skip.TUNNEL_FRAGMENT
        packet["src_port"], packet["dst_port"] = first["src_port"], first["dst_port"]
        packet["protocol"] = first["protocol"]
    elif packet["datagram"]:
        _remember(first_fragments, packet["datagram"], packet, False)


@inner
def _name_flow(packet: Any) -> None:
    src = mix(mix(mix(packet["scope"], packet["src_high"]), packet["src_low"]), np.int64(packet["src_port"]))
    dst = mix(mix(mix(packet["scope"], packet["dst_high"]), packet["dst_low"]), np.int64(packet["dst_port"]))
    packet["side"] = src > dst
    ends = mix(dst, src) if src > dst else mix(src, dst)
    packet["flow"] = mix(ends, np.int64(packet["ip_version"]) << 8 | packet["protocol"])


@inner
def _find(table: Table, key: Any, time_ns: int, within_ns: int) -> int:
    """The place of the newest entry with this key and about this time."""
    (keys, newest, entries), bucket = table, np.int64(key) & BUCKETS - 1
    for age in range(BUCKET_SIZE):
        place = bucket * BUCKET_SIZE + (newest[bucket] - age & BUCKET_SIZE - 1)
        if keys[place] == key and -within_ns <= time_ns - entries[place]["time_ns"] <= within_ns:
            return int(place)
    return NOT_FOUND


@inner
def _remember(table: Table, key: Any, packet: Any, tunnel: bool) -> None:
    (keys, newest, entries), bucket = table, np.int64(key) & BUCKETS - 1
    newest[bucket] = newest[bucket] + 1 & BUCKET_SIZE - 1
    place = bucket * BUCKET_SIZE + newest[bucket]
    keys[place], entry = key, entries[place]
    entry["time_ns"], entry["tunnel"] = packet["time_ns"], tunnel
    entry["src_port"], entry["dst_port"], entry["protocol"] = packet["src_port"], packet["dst_port"], packet["protocol"]
