"""Counts of the other traffic in a window's slot. Without them, a spoofed SYN looks like an honest one."""

import numpy as np

from fedlightning.dataset import Feature
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, MILLISECOND_NS, TCP, TCP_FLAGS, UDP, is_group
from fedlightning.traffic.windows.groups import Groups

BOTH_WAYS = 0b11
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
    """float32 [windows, `CONTEXT`], from the `WINDOW` rows of whole slots.

    A window's destination is the receiver of its first packet. Its kin are the flows to that destination that are of
    the same kind, so that a poll is not taken for a part of the flood around it. Its pair are its two hosts.
    """
    slot, packets, talks = mix(rows["slot"], 0), rows["packets"], rows["payloads"] == BOTH_WAYS
    protocol = np.where(rows["protocol"] == ICMPV6, ICMP, rows["protocol"])
    family = np.where(np.isin(protocol, (TCP, UDP, ICMP)), protocol, 0).astype(np.int64)
    opens = rows["tcp_flags"] & TCP_FLAGS["syn"] > 0
    src, dst = rows["src"], destinations(rows)
    to = mix(slot, dst)
    destination, kin = Groups(to), Groups(mix(to, family << 3 | opens << 2 | (rows["replies"] > 0) << 1 | talks))
    pair = Groups(mix(mix(slot, np.minimum(src, dst)), np.maximum(src, dst)))
    upwards = src < dst
    up = pair.total(np.where(upwards, packets - rows["replies"], rows["replies"])) / pair.total(packets)
    found = {
        "flow_answered": rows["replies"] / packets,
        "flow_talks": talks,
        "flow_packets": packets,
        "flow_packet_bytes": rows["bytes"] / packets,
        "flow_ms": np.maximum(rows["last_ns"] - rows["first_ns"], 0) / MILLISECOND_NS,
        "destination_flows": destination.sizes,
        "destination_sources": destination.distinct(src),
        "destination_packets": destination.total(packets),
        "destination_bytes": destination.total(rows["bytes"]),
        "destination_unanswered": destination.total(rows["replies"] == 0) / destination.sizes,
        "destination_is_group": is_group(rows),
        "busy": (np.maximum(destination.sizes, pair.sizes) >= BUSY_FLOWS) | (kin.total(packets) >= BUSY_PACKETS),
        "kin_flows": kin.sizes,
        "kin_sources": kin.distinct(src),
        "kin_packets": kin.total(packets),
        "kin_ms": kin.spread(rows["first_ns"]) / MILLISECOND_NS,
        "pair_flows": pair.sizes,
        "pair_ms": pair.spread(rows["first_ns"]) / MILLISECOND_NS,
        "pair_answered": np.where(upwards, 1 - up, up),
    }
    return np.stack([found[feature.name] for feature in CONTEXT], axis=1, dtype=np.float32)


def destinations(rows: np.ndarray) -> np.ndarray:
    """A hash of each window's destination, as `src` is of its source."""
    return mix(rows["dst_high"], rows["dst_low"])
