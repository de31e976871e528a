"""A window's context against a count by hand."""

from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.models.floodnet import PACKET_FEATURES
from fedlightning.traffic.windows.context import CONTEXT
from fedlightning.traffic.windows.extract import Caps, Capture, WindowSettings, extract
from fedlightning.traffic.windows.features import FEATURES, WITH_CONTEXT
from fedlightning.traffic.windows.flows import FlowTable
from fedlightning.traffic.windows.rules import Rule
from tests.detection.traffic import polling, spoofed, write
from tests.traffic import wire
from tests.traffic.windows import reference
from tests.traffic.wire import SECOND

NAMES = [feature.name for feature in WITH_CONTEXT]


@given(reference.traffic(), st.integers(1, 40))
def test_the_counts_equal_those_of_the_plain_windows(records, batch):
    packets, table = wire.read(wire.pcap([(t, p.frame()) for t, p in records]))[0], FlowTable(2, SECOND, context=True)
    parts = [table.add(part, np.zeros(len(part), np.int32)) for part in np.array_split(packets, batch)]
    parts = [part for part in [*parts, table.flush()] if len(part.rows)]
    found = sorted((n, *own) for p in parts for n, own in zip(p.rows["number"], p.context[:].tolist(), strict=True))
    by_number = {n: slot for p in parts for n, slot in p.rows[["number", "slot"]].tolist()}
    windows, to = [held for _, _, held in reference.windows(records, lambda _: "benign", SECOND)], defaultdict(list)
    for number, held in enumerate(windows):
        to[by_number[number], held[0][1].ends()[1][0]].append(held)
    for (number, *values), held in zip(found, windows, strict=True):
        context = dict(zip((feature.name for feature in CONTEXT), values, strict=True))
        others = to[by_number[number], held[0][1].ends()[1][0]]
        unanswered = [all(packet.ends() == own[0][1].ends() for _, packet in own) for own in others]
        assert context["flow_packets"] == len(held)
        assert context["destination_flows"] == len(others)
        assert context["destination_sources"] == len({own[0][1].ends()[0][0] for own in others})
        assert context["destination_packets"] == sum(map(len, others))
        assert context["destination_unanswered"] == np.float32(np.mean(unanswered))


def test_context_comes_before_labels_and_sampling(tmp_path):
    path = write(tmp_path / "a.pcap", polling(10), spoofed(300, start=1, seconds=5))
    rules = (Rule("ignore", port=80),)
    polls = extract(Capture((path,), "benign", rules), WindowSettings(context=True), Caps(benign=1), 0)
    context = dict(zip(NAMES, polls.x[0, 0].tolist(), strict=True))
    assert len(polls) == 1
    assert (context["destination_flows"], context["destination_sources"]) == (303, 303)
    assert (context["kin_flows"], context["flow_packets"], context["flow_answered"]) == (3, 20, 0.5)
    assert context["destination_bytes"] == 300 * 40 + 60 * 52
    assert (len(FEATURES), NAMES[-1]) == (PACKET_FEATURES, "busy")  # as FloodNet expects
