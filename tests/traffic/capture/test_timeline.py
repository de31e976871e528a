"""Packets are sent at known true times and stamped by faulty clocks. The timeline must give the true times back."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.traffic.capture.packets import timestamps_ns
from fedlightning.traffic.capture.reader import CaptureReader
from fedlightning.traffic.capture.timeline import LOOK_AHEAD_PACKETS
from tests.traffic import wire
from tests.traffic.wire import MILLISECOND, SECOND, T0

HOUR, STEP = 3600 * SECOND, 20 * MILLISECOND
TRUE = T0 + STEP * np.arange(600)
OFFSETS = st.sampled_from([3 * SECOND // 2, 2 * SECOND, 37 * SECOND, HOUR, 10**9 * SECOND]).flatmap(
    lambda offset: st.sampled_from([offset, -offset])
)


def capture(stamps):
    return wire.pcap([(int(stamp), wire.frame(ident=number)) for number, stamp in enumerate(stamps)])


def elapsed(stamps, chunk=1 << 20):
    packets, _ = wire.read(capture(stamps), chunk)
    assert timestamps_ns(packets).tolist() == list(stamps)
    return packets["time_ns"] - packets["time_ns"][0]


def assert_true_times(stamps, true=TRUE, within=STEP):
    assert np.abs(elapsed(stamps) - (true - true[0])).max() <= within


@given(st.lists(st.sampled_from([0, 1, SECOND, 2 * SECOND, 10**7 * SECOND]), min_size=1, max_size=60), st.data())
def test_timestamps_in_order_to_within_a_second_are_kept(gaps, data):
    stamps = [int(stamp) - data.draw(st.sampled_from([0, SECOND])) for stamp in T0 + np.cumsum(gaps)]
    assert wire.read(capture(stamps), 200)[0]["time_ns"].tolist() == stamps


@given(OFFSETS, st.sampled_from([2, 3, 50]), st.booleans())
def test_a_second_clock_is_fitted_to_the_first(offset, every, rare_one_first):
    times = elapsed(TRUE + offset * (np.arange(600) % every == (0 if rare_one_first else 1)))
    # A clock that is ahead, and at first alone, looks like a gap in the traffic. That happens once.
    start = 1 if rare_one_first and every > LOOK_AHEAD_PACKETS else 0
    assert np.ptp((times - TRUE)[start:]) <= 2 * STEP


def test_five_clocks():
    assert_true_times(TRUE + HOUR * (np.arange(600) * 3 % 5), within=4 * STEP)


@pytest.mark.parametrize("offset", [HOUR, -HOUR])
def test_two_clocks_that_take_turns_and_pause_together(offset):
    true = TRUE + 40 * SECOND * (np.arange(600) // 100)
    second = (np.arange(600) // 30 % 2 == 1) | (np.arange(600) == 3)
    assert_true_times(true + offset * second, true)


@pytest.mark.parametrize("step", [3 * SECOND // 2, 5 * SECOND, HOUR])
@pytest.mark.parametrize("every", [40, 400])
def test_steps_back_take_no_time(step, every):
    steps = np.arange(600) // every
    assert_true_times(TRUE - step * steps, TRUE - STEP * steps, within=0)


@pytest.mark.parametrize("gap", [STEP, 5 * SECOND])
def test_stray_timestamps_move_nothing_else(gap):
    true = T0 + gap * np.arange(600)
    stamps = true.copy()
    stamps[[100, 200, 201, 300, 400]] = [4 * 10**18, 3 * 10**18, 2 * 10**18, 0, true[400] + HOUR]
    assert_true_times(stamps, true, within=2 * gap)


def test_jitter_of_several_seconds_does_not_make_time_race():
    jitter = np.random.default_rng(0).integers(-2 * SECOND, 2 * SECOND, 600)
    assert_true_times(TRUE + jitter, within=4 * SECOND)


@given(st.lists(st.tuples(st.sampled_from([0, T0, T0 + 2 * SECOND, T0 + HOUR, 4 * 10**18]), st.integers(1, 20))))
def test_any_timestamps_give_the_same_times_in_any_chunks_and_none_is_late(runs):
    stamps = [T0, *(start + STEP * number for start, count in runs for number in range(count))]
    times = elapsed(stamps)
    assert elapsed(stamps, 150).tolist() == times.tolist()
    assert (np.maximum.accumulate(times) - times).max() <= SECOND


def test_only_steps_back_of_over_a_second_are_counted():
    _, reader = wire.read(capture([T0, T0 - SECOND, T0 - SECOND - 1, T0 + 10**8 * SECOND, T0]))
    assert str(reader.tally).endswith("steps back of the clock: 2")


def test_a_packet_after_a_jump_is_not_held_back_once_a_pipe_is_idle():
    reading, writing = os.pipe()
    os.write(writing, capture([T0, T0 + 60 * SECOND]))
    os.set_blocking(reading, False)  # so that a wait for more bytes fails the test
    with os.fdopen(reading, "rb", buffering=0) as pipe, os.fdopen(writing, "wb"):
        batches = CaptureReader().read(pipe, "pipe")
        assert [len(next(batches)), len(next(batches))] == [1, 1]
