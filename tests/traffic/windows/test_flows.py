"""The flow table, the features and the sampler against their plain versions in `reference`."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.reader import CaptureReader
from fedlightning.traffic.windows.flows import IGNORED, FlowTable
from fedlightning.traffic.windows.sampling import Sampler
from tests.traffic import wire
from tests.traffic.windows import reference
from tests.traffic.wire import SECOND, T0

CODES = {"ignore": IGNORED, "benign": 0, "odd": 1, "large": 2}
UNCAPPED = [math.inf] * 3
CHUNKS = st.sampled_from([70, 333, 1 << 20])


def label_of(packet):
    return label_by_length(len(packet.frame()) - (18 if packet.vlan else 14))


def label_by_length(ip_length):
    return {29: "ignore", 41: "ignore", 49: "odd", 30: "large", 50: "large"}.get(ip_length, "benign")


def sampled(data, chunk, table, sampler):
    for packets in CaptureReader().read(wire.Trickle(data, chunk), "test"):
        labels = np.array([CODES[label_by_length(length)] for length in packets["ip_length"]], np.int32)
        sampler.offer(table.add(packets, labels))
    sampler.offer(table.flush())
    return sampler.sample()


def as_pcap(records):
    return wire.pcap([(time, packet.frame()) for time, packet in records])


@settings(max_examples=200)
@given(reference.traffic(), st.sampled_from([1, 3, 10]), st.sampled_from([SECOND // 4, 10 * SECOND]), CHUNKS)
def test_windows_equal_the_plain_version(records, size, slot_ns, chunk):
    rows, x = sampled(as_pcap(records), chunk, FlowTable(size, slot_ns), Sampler(UNCAPPED, math.inf, (size, 20), 0))
    expected = reference.windows(records, label_of, slot_ns)
    assert rows["label"].tolist() == [CODES[label] for _, label, _ in expected]
    assert rows["held"].tolist() == [min(size, len(held)) for _, _, held in expected]
    assert x.tolist() == np.float32([reference.features(held, size) for _, _, held in expected]).tolist()
    pairs = {(flow, group) for (flow, _, _), group in zip(expected, rows["flow"], strict=True)}
    assert len(pairs) == len(set(rows["flow"])) == len({flow for flow, _, _ in expected})


@given(reference.traffic(), st.lists(st.integers(1, 6), min_size=4, max_size=4), st.integers(0, 2**40), CHUNKS)
def test_the_streaming_sample_equals_one_drawn_from_all_windows(records, caps, seed, chunk):
    data, (flow_cap, *label_caps) = as_pcap(records), caps
    rows, x = sampled(data, 1 << 20, FlowTable(2, SECOND), Sampler(UNCAPPED, math.inf, (2, 20), 0))
    tickets = mix(np.array([seed]), rows["key"])
    taken = reference.sample(tickets, rows["flow"], rows["label"], label_caps, flow_cap)
    sampler = Sampler(label_caps, flow_cap, (2, 20), seed)
    few_rows, few_x = sampled(data, chunk, FlowTable(2, SECOND), sampler)
    assert few_rows["number"].tolist() == taken
    assert few_x.tolist() == x[taken].tolist()
    assert sampler.found.sum() == len(rows)


def test_every_window_is_equally_likely():
    data = wire.pcap([(T0 + n * SECOND, wire.frame(wire.udp(n % 4))) for n in range(20)])
    draws = [
        sampled(data, 1 << 20, FlowTable(1, SECOND), Sampler([5], math.inf, (1, 20), seed))[0] for seed in range(400)
    ]
    counts = np.bincount(np.concatenate([rows["number"] for rows in draws]))
    assert len(counts) == 20
    assert np.abs(counts - 100).max() < 4 * math.sqrt(400 * 0.25 * 0.75)


def test_a_window_is_given_once_no_late_packet_can_join_it():
    times = [T0, T0 + 11 * SECOND - 1, T0 + 10 * SECOND - 1, T0 + 11 * SECOND]
    packets, _ = wire.read(wire.pcap([(time, wire.frame(ident=n)) for n, time in enumerate(times)]))
    table = FlowTable(10, 10 * SECOND)
    given_counts = [table.add(packets[n : n + 1], np.zeros(1, np.int32)).rows["packets"].tolist() for n in range(4)]
    assert given_counts == [[], [], [], [2]]
    assert table.flush().rows["packets"].tolist() == [2]


@given(CHUNKS)
def test_a_full_slot_opens_no_more_windows_but_feeds_those_it_has(chunk):
    ports = [1, 2, 3, 4, 1, 3]
    records = [
        (T0 + slot * SECOND + n, wire.frame(wire.udp(p), ident=n)) for slot in range(5) for n, p in enumerate(ports)
    ]
    table = FlowTable(10, SECOND, max_flows_per_slot=2)
    rows, _ = sampled(wire.pcap(records), chunk, table, Sampler(UNCAPPED, math.inf, (10, 20), 0))
    assert rows["packets"].tolist() == [2, 1] * 5
    assert table.overflow == 3 * 5
