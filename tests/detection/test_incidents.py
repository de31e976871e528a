"""The rules for opening and closing an incident, on verdicts written by hand."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.detection.incidents import Incidents
from fedlightning.detection.verdicts import VERDICT, Verdicts
from tests.traffic.wire import SECOND

SLOT = 10 * SECOND


def flagged(slot, windows, victim=1, packets=1, score=0.99):
    rows = np.zeros(windows, VERDICT)
    rows["slot"], rows["due"], rows["packets"], rows["score"], rows["ip_version"] = slot, slot, packets, score, 4
    rows["first_ns"] = rows["last_ns"] = slot * SLOT
    rows["dst"] = rows["dst_low"] = victim
    rows["src"] = rows["src_low"] = 100 + np.arange(windows)
    return rows


def parted(rows):
    """The flagged windows, and the others."""
    return Verdicts.of(rows[rows["score"] >= 0.5]), Verdicts.of(rows[rows["score"] < 0.5])


def events(*calls):
    incidents, alerts = Incidents(0.5, SLOT), []
    for call in calls:
        clock_ns = (int(call["slot"][-1]) + 1) * SLOT + SECOND
        alerts += incidents.add(*parted(call), clock_ns)
    alerts += incidents.advance(10**15)
    return [(alert["event"], alert["victim"], alert["time"][14:19], alert["windows"]) for alert, _ in alerts]


def test_stray_windows_open_nothing():
    assert events(*(flagged(slot, 6, packets=20) for slot in range(50))) == []
    assert events(flagged(0, 1, packets=5000, score=0.7), flagged(1, 500, score=0.4)) == []


def test_a_burst_a_slow_flood_and_one_busy_flow_each_open_one():
    assert events(flagged(0, 20)) == [("open", "0.0.0.1", "00:10", 20), ("close", "0.0.0.1", "00:40", 20)]
    slow = events(*(flagged(slot, 7) for slot in range(9)))
    assert slow == [("open", "0.0.0.1", "00:30", 21), ("close", "0.0.0.1", "02:00", 63)]
    assert len(events(flagged(0, 1, packets=500))) == 2


def test_a_pause_of_thirty_seconds_ends_an_incident_and_strays_do_not_prolong_it():
    assert len(events(flagged(0, 50), flagged(3, 50))) == 2
    assert len(events(flagged(0, 50), flagged(4, 50))) == 4
    assert events(flagged(0, 50), *(flagged(slot, 2) for slot in range(1, 20)))[1][2] == "00:40"


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 30), st.integers(1, 3)), min_size=1, max_size=20))
def test_incidents_do_not_depend_on_how_slots_arrive(steps):
    slots = np.cumsum([step for step, _, _ in steps])
    calls = [flagged(slot, windows, victim) for slot, (_, windows, victim) in zip(slots, steps, strict=True)]
    assert events(*calls) == events(np.concatenate(calls))
