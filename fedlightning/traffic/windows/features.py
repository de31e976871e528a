"""The features of a window's packets, unscaled. None is an address, a port or a TTL."""

import numpy as np

from fedlightning.dataset import Feature
from fedlightning.traffic.capture.packets import ICMP, ICMPV6, MILLISECOND_NS, TCP, TCP_FLAGS, UDP
from fedlightning.traffic.windows.context import CONTEXT
from fedlightning.traffic.windows.flows import Windows

FEATURES = (
    Feature("time_ms", "log"),
    Feature("direction"),
    Feature("ip_length", "log"),
    Feature("ip_flags"),
    Feature("fragment_offset", "log"),
    Feature("protocol"),
    Feature("tcp_payload_length", "log"),
    Feature("tcp_header_length", "log"),
    Feature("tcp_flags"),
    Feature("tcp_window", "log"),
    Feature("tcp_sequence", "log"),
    Feature("tcp_acknowledgement", "log"),
    Feature("udp_length", "log"),
    Feature("icmp_type"),
    Feature("icmp_code"),
    Feature("modbus_length", "log"),
    Feature("modbus_transaction", "log"),
    Feature("modbus_protocol"),
    Feature("modbus_unit"),
    Feature("modbus_function"),
)
_BITS = ("is_tcp", "is_udp", "is_icmp", "is_fragment", *(f"has_{flag}" for flag in TCP_FLAGS))
WITH_CONTEXT = (*FEATURES, *map(Feature, _BITS), *CONTEXT)


def window_features(windows: Windows, window_packets: int) -> np.ndarray:
    """float32 [windows, window_packets, features], zero-padded. A window's context stands in each of its packets."""
    packets, row, position = windows.packets(), windows.places["row"], windows.places["position"]
    first = windows.first_places()[row]
    sequence, acknowledgement = _relative_tcp_numbers(packets, row)
    relative = {
        "time_ms": np.maximum(packets["time_ns"] - packets["time_ns"][first], 0) / MILLISECOND_NS,
        "direction": packets["side"] != packets["side"][first],
        "tcp_sequence": sequence,
        "tcp_acknowledgement": acknowledgement,
    }
    columns = [relative[feature.name] if feature.name in relative else packets[feature.name] for feature in FEATURES]
    if windows.context is not None:
        protocol, fragment = packets["protocol"], (packets["fragment_offset"] > 0) | (packets["ip_flags"] & 1 > 0)
        columns += [protocol == TCP, protocol == UDP, (protocol == ICMP) | (protocol == ICMPV6), fragment]
        columns += [*(packets["tcp_flags"] & bit > 0 for bit in TCP_FLAGS.values()), *windows.context[:][row].T]
    x = np.zeros((len(windows.rows), window_packets, len(columns)), np.float32)
    x[row, position] = np.array(columns, np.float32).T
    return x


def carried_fields(x: np.ndarray) -> np.ndarray:
    """Which of the features [features, packets] a packet has: a UDP packet's TCP window is not 0, but absent."""
    field = {feature.name: x[index] for index, feature in enumerate(FEATURES)}
    headers = {
        "tcp": field["tcp_header_length"] > 0,
        "udp": field["udp_length"] > 0,
        "icmp": ((field["protocol"] == ICMP) | (field["protocol"] == ICMPV6)) & (field["fragment_offset"] == 0),
        "modbus": field["modbus_length"] > 0,
    }
    always = np.ones(x.shape[1:], bool)
    return np.stack([headers.get(feature.name.partition("_")[0], always) for feature in WITH_CONTEXT[: len(x)]])


def _relative_tcp_numbers(packets: np.ndarray, row: np.ndarray) -> np.ndarray:
    """[2, packets]: sequence and acknowledgement numbers, less the window's first number of the same byte stream.

    A connection has a byte stream each way. A sequence number counts in the sender's, an acknowledgement in the other.
    """
    has_header = (packets["protocol"] == TCP) & (packets["fragment_offset"] == 0)
    present = np.stack([has_header, packets["tcp_flags"] & TCP_FLAGS["ack"] != 0], axis=1)
    sent_stream = 2 * row + packets["side"]
    streams = np.stack([sent_stream, sent_stream ^ 1], axis=1)[present]
    numbers = np.stack([packets["tcp_sequence"], packets["tcp_acknowledgement"]], axis=1)[present]
    _, first, stream = np.unique(streams, return_index=True, return_inverse=True)
    relative = np.zeros(present.shape, np.int32)
    relative[present] = (numbers - numbers[first][stream]).view(np.int32)  # the numbers wrap at 32 bits
    return relative.T
