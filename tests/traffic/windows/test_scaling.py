from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.dataset import Feature
from fedlightning.errors import UserError
from fedlightning.moments import Moments
from fedlightning.traffic.windows.features import FEATURES
from fedlightning.traffic.windows.scaling import WindowScaler
from tests.samples import fit_encoder, make_dataset


@given(st.lists(st.lists(st.floats(-1e6, 1e6), max_size=6), min_size=1, max_size=5).filter(any))
def test_merged_moments_equal_those_of_the_pooled_values(parts):
    merged = reduce(Moments.merge, (Moments.of(np.array([*p, 9e9]), np.arange(len(p) + 1) < len(p)) for p in parts))
    pooled = np.concatenate(parts)
    assert [merged.mean, merged.deviation] == pytest.approx([pooled.mean(), pooled.std()], abs=1e-6)


def test_real_packets_are_logged_and_standardised_and_padding_stays_zero():
    x = np.array([[[np.e - 1, 1, 0.1], [0, 0, 0]], [[1 - np.e, 4, 0.1], [0, 7, 0.1]]], np.float32)
    features = Feature("a", "log"), Feature("b"), Feature("constant")
    dataset = replace(make_dataset(["benign"] * 2, x=x, length=[1, 2]), features=features)
    scaler = fit_encoder([dataset[np.array([0])], dataset[np.array([1])]])
    expected = np.array([[[1, -1, 0], [0, 0, 0]], [[-1, 0, 0], [0, 1, 0]]]) * 1.5**0.5
    np.testing.assert_allclose(WindowScaler(**scaler.state())(dataset), expected, atol=1e-6)


def test_fields_of_a_header_that_a_packet_lacks_are_zero_and_not_in_the_moments():
    packets = [{"protocol": 17, "udp_length": 8}, {"protocol": 17, "udp_length": 80}]
    packets += [{"protocol": 6, "tcp_header_length": 20, "tcp_flags": flags} for flags in (0, 18)]
    packets[3] |= {"modbus_length": 6}
    x = np.array([[[packet.get(feature.name, 0) for feature in FEATURES]] for packet in packets], np.float32)
    dataset = replace(make_dataset(["benign"] * 4, x=x), features=FEATURES)
    scaler = fit_encoder([dataset])
    scaled = dict(zip(scaler.columns, scaler(dataset)[:, 0].T, strict=True))
    np.testing.assert_allclose(scaled["udp_length"], [-1, 1, 0, 0], atol=1e-6)
    np.testing.assert_allclose(scaled["tcp_flags"], [0, 0, -1, 1], atol=1e-6)
    assert (scaled["modbus_length"].tolist(), scaled["modbus_protocol"].tolist()) == ([0, 0, 0, 0], [0, 0, 0, 2])


def test_windows_of_another_shape_are_refused():
    scaler = fit_encoder([make_dataset(["benign"] * 3)])
    with pytest.raises(UserError, match="4 packets"):
        scaler(make_dataset(["benign"], x=np.ones((1, 5, 3), np.float32)))
