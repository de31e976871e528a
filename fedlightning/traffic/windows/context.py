"""Counts of the other traffic in a window's slot. Without them, a spoofed SYN looks like an honest one."""

import numpy as np

from fedlightning.dataset import Feature
from fedlightning.traffic.capture.compiled import kernel, mix
from fedlightning.traffic.capture.groups import Groups
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, MILLISECOND_NS, TCP, TCP_FLAGS, UDP, is_group

BOTH_WAYS, _SYN = 0b11, TCP_FLAGS["syn"]
BUSY_FLOWS, BUSY_PACKETS = 30, 140  # below both, nothing counts as a flood by its volume
_SHARES = ("flow_answered", "flow_talks", "destination_unanswered", "destination_is_group", "pair_answered")
_COUNTS = (
    *("flow_packets", "flow_packet_bytes", "flow_ms"),
    *("destination_flows", "destination_sources", "destination_packets", "destination_bytes"),
    *("kin_flows", "kin_sources", "kin_packets", "kin_ms"),
    *("pair_flows", "pair_ms"),
)
CONTEXT = (*map(Feature, _SHARES), *(Feature(name, "log") for name in _COUNTS), Feature("busy"))


def slot_context(rows: np.ndarray) -> np.ndarray:
    """float32 [windows, `CONTEXT`], from the `WINDOW` rows of whole slots."""
    return SlotContext(rows)[:]


class SlotContext:
    """As `slot_context`, but a window's row is only put together when it is indexed. Most of a flood's never are.

    A window's destination is the receiver of its first packet. Its kin are the flows to that destination that are of
    the same kind, so that a poll is not taken for a part of the flood around it. Its pair are its two hosts.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows
        src, to, kin_key, pair_key = keys = np.empty((4, len(rows)), np.uint64)
        packets, size, unanswered, upwards = counts = np.empty((4, len(rows)))
        first_ns, self._upwards = np.empty(len(rows), np.int64), np.empty(len(rows), bool)
        _read_rows(rows, keys, counts, first_ns, self._upwards)
        destination, kin, pair = self._groups = Groups(to), Groups(kin_key), Groups(pair_key)
        senders = Groups(mix(kin_key, src)).first  # a window of each source of each kin
        self._of_destination = {
            "destination_flows": destination.sums(),
            "destination_sources": destination.count_distinct(src, among=senders),
            "destination_packets": destination.sums(packets),
            "destination_bytes": destination.sums(size),
            "destination_unanswered": destination.sums(unanswered) / destination.sums(),
        }
        self._of_kin = {
            "kin_flows": kin.sums(),
            "kin_sources": np.bincount(kin.which[senders], minlength=len(kin)),
            "kin_packets": kin.sums(packets),
            "kin_ms": (kin.highest(first_ns) - kin.lowest(first_ns)) / MILLISECOND_NS,
        }
        self._of_pair = {
            "pair_flows": pair.sums(),
            "pair_ms": (pair.highest(first_ns) - pair.lowest(first_ns)) / MILLISECOND_NS,
            "pair_upwards": pair.sums(upwards) / pair.sums(packets),
        }

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        chosen = np.arange(len(self._rows))[index]
        rows, found = self._rows.take(chosen), dict[str, np.ndarray]()
        for groups, figures in zip(self._groups, (self._of_destination, self._of_kin, self._of_pair), strict=True):
            found |= {name: values[groups.which[chosen]] for name, values in figures.items()}
        packets, many = rows["packets"], np.maximum(found["destination_flows"], found["pair_flows"]) >= BUSY_FLOWS
        found |= {
            "flow_answered": rows["replies"] / packets,
            "flow_talks": rows["payloads"] == BOTH_WAYS,
            "flow_packets": packets,
            "flow_packet_bytes": rows["bytes"] / packets,
            "flow_ms": np.maximum(rows["last_ns"] - rows["first_ns"], 0) / MILLISECOND_NS,
            "destination_is_group": is_group(rows),
            "busy": many | (found["kin_packets"] >= BUSY_PACKETS),
            "pair_answered": np.where(self._upwards[chosen], 1 - found["pair_upwards"], found["pair_upwards"]),
        }
        return np.stack([found[feature.name] for feature in CONTEXT], axis=1, dtype=np.float32)


@kernel
def _read_rows(
    rows: np.ndarray, keys: np.ndarray, counts: np.ndarray, first_ns: np.ndarray, upwards: np.ndarray
) -> None:
    """Fill in what `SlotContext` groups by and adds up. Upwards is from a pair's lower hash to its higher."""
    for number in range(len(rows)):
        row = rows[number]
        slot = mix(row["slot"], row["ip_version"] == 0)  # frames without IP are no one's context
        src, dst, protocol = row["src"], mix(row["dst_high"], row["dst_low"]), row["protocol"]
        family = ICMP if protocol == ICMPV6 else protocol if protocol in (TCP, UDP, ICMP) else 0
        kind = (
            family << 3
            | (row["tcp_flags"] & _SYN > 0) << 2
            | (row["replies"] > 0) << 1
            | (row["payloads"] == BOTH_WAYS)
        )
        keys[0, number], keys[1, number] = src, mix(slot, dst)
        keys[2, number], keys[3, number] = mix(keys[1, number], kind), mix(mix(slot, min(src, dst)), max(src, dst))
        first_ns[number], upwards[number] = row["first_ns"], src < dst
        counts[0, number], counts[1, number], counts[2, number] = row["packets"], row["bytes"], row["replies"] == 0
        counts[3, number] = row["packets"] - row["replies"] if src < dst else row["replies"]
