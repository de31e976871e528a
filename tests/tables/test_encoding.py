import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata
from sklearn.preprocessing import StandardScaler

from fedlightning.errors import UserError
from fedlightning.tables.encoding import TableEncoder, TableEncoding
from tests.samples import fit_encoder
from tests.tables.helpers import rows

SETTINGS = st.builds(
    TableEncoding, st.sampled_from(["log", "rank"]), st.sampled_from(["one_hot", "code"]), st.integers(1, 4)
)


def fit(dataset, clients=1, **settings):
    shards = np.array_split(np.arange(len(dataset)), clients)
    return fit_encoder((dataset[shard] for shard in shards), TableEncoding(**settings))


def ranks(encoded):
    return encoded[:, 0] / math.sqrt(12) + 0.5


@given(
    st.lists(st.integers(-(10**6), 10**6), min_size=2, max_size=60).filter(lambda v: len(set(v)) > 1), st.integers(1, 9)
)
def test_merged_summaries_equal_pooled_statistics(values, clients):
    dataset = rows(a=values)
    logs = [[math.copysign(math.log(1 + abs(value)), value)] for value in values]
    np.testing.assert_allclose(fit(dataset, clients)(dataset), StandardScaler().fit_transform(logs), atol=1e-5)
    expected = (rankdata(values) - 0.5) / len(values)
    np.testing.assert_allclose(ranks(fit(dataset, clients, scaling="rank")(dataset)), expected, atol=1e-6)


def test_ranks_stay_close_and_keep_values_apart_when_summaries_are_thinned():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(1.1, 0.01, 30_000), np.zeros(20_000), -(10 ** rng.uniform(0, 38, 500))])
    dataset = rows(a=values.tolist())
    encoder = fit(dataset, 4, scaling="rank")
    np.testing.assert_allclose(ranks(encoder(dataset)), (rankdata(values) - 0.5) / len(values), atol=1e-3)
    assert (np.diff(encoder(rows(a=[1.1 + step * 1e-6 for step in range(100)]))[:, 0]) > 0).all()
    assert len(encoder.state()["rules"][0]["knots"]) <= 2048


def test_missing_infinite_and_enormous_numbers():
    training = rows(a=[1 - math.e, math.e - 1, None, math.inf])  # signed logs of -1 and 1
    probe = rows(a=[math.e**2 - 1, None, math.inf, -math.inf, -6.8e37])
    np.testing.assert_allclose(fit(training)(probe), [[2, 0], [0, 1], [10, 0], [-10, 0], [-10, 0]], atol=1e-6)
    np.testing.assert_allclose(ranks(fit(training, scaling="rank")(probe)), [1, 0.5, 1, 0, 0], atol=1e-6)


@given(st.floats(allow_infinity=False), st.integers(1, 7), st.sampled_from(["log", "rank"]))
def test_constant_columns_give_no_input(value, clients, scaling):
    encoder = fit(rows(a=[value] * 21, b=["x"] * 21, c=list(range(21))), clients, scaling=scaling)
    assert (encoder.shape, encoder.columns) == ((1,), ("a", "b", "c"))


def test_one_hot_keeps_the_most_frequent_categories_of_all_clients():
    encoder = fit(rows(a=["rare", "tcp", None, "udp", "tcp", None, "tcp", "udp"]), 4, max_categories=3)
    encoded = encoder(rows(a=["udp", "new", "rare", None, "tcp"]))
    assert encoded.tolist() == [[0, 0, 1], [3 / 8, 2 / 8, 2 / 8], [0, 0, 0], [0, 1, 0], [1, 0, 0]]


def test_a_category_outside_the_training_rows_is_unseen():
    dataset = rows(a=["x", "y", "test only"])
    assert fit(dataset[np.arange(2)])(dataset).tolist() == [[1, 0], [0, 1], [0.5, 0.5]]


def test_codes_are_standardised_and_rare_ones_stay_apart():
    assert fit(rows(a=["y", "x"]), categories="code")(rows(a=["x", "y", "new"])).tolist() == [[-1], [1], [0]]
    encoded = fit(rows(a=["a"] * 5000 + list("bcd")), categories="code", max_categories=3)(rows(a=list("abcd")))[:, 0]
    assert (np.diff(encoded) > 0).all()
    assert encoded[-1] == 10


@given(st.lists(st.sampled_from("abcdef"), min_size=2).filter(lambda words: len(set(words)) > 1), SETTINGS)
def test_an_unseen_category_gets_the_mean_of_the_training_inputs(words, settings):
    encoder = fit_encoder([rows(a=words)], settings)
    np.testing.assert_allclose(encoder(rows(a=["new"]))[0], encoder(rows(a=words)).mean(0), atol=1e-5)
    assert encoder.unseen_warnings(rows(a=words)) == []


def test_an_encoder_stored_without_shares_estimates_them():
    def stored(words, **settings):
        rule = fit(rows(a=words), **settings).state()["rules"][0]
        return TableEncoder.from_state({"rules": [{key: rule[key] for key in rule.keys() - {"shares", "rare"}}]})

    new = rows(a=["new"])
    np.testing.assert_allclose(stored(list("aaab"))(new), [[0.75, 0.25]], atol=1e-3)
    assert stored(list("aaab"), categories="code")(new).tolist() == [[0]]
    full = stored([f"c{number}" for number in range(17)])  # cannot tell the 17th from a new one
    assert not full(new).any()
    assert "rare or unseen" in full.unseen_warnings(new)[0]


def test_columns_match_by_name_whatever_their_order_and_kind():
    encoder = fit(rows(Size=[1 - math.e, math.e - 1], method=["0", "get"]))
    other = rows(extra=[1, 2, 3], METHOD=[-0.0, 5, None], size=[repr(math.e - 1), "broken", None])
    np.testing.assert_allclose(encoder(other), [[1, 1, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]], atol=1e-6)
    with pytest.raises(UserError, match="'method'"):
        encoder(rows(size=[1]))


@given(st.lists(st.tuples(st.floats(), st.sampled_from(["a", "b", "c", None])), min_size=2), st.floats(), SETTINGS)
def test_any_input_is_bounded_and_the_state_is_plain_json(records, probe, settings):
    numbers, words = map(list, zip(*records, strict=True))
    training = rows(a=numbers, b=words, c=list(range(len(records))))
    encoder = fit_encoder([training[np.arange(1)], training[np.arange(1, len(records))]], settings)
    restored = TableEncoder.from_state(json.loads(json.dumps(encoder.state(), allow_nan=False)))
    dataset = rows(a=[*numbers, probe], b=[*words, "new"], c=[probe] * (len(records) + 1))
    encoded = encoder(dataset)
    assert (encoded.dtype, encoded.shape[1:]) == (np.float32, encoder.shape)
    assert (np.abs(encoded) <= 10).all()
    np.testing.assert_array_equal(restored(dataset), encoded)


def test_what_cannot_be_encoded_is_refused():
    with pytest.raises(UserError, match="constant"):
        fit(rows(a=[1, 1]))
    with pytest.raises(UserError, match="No client has a training row"):
        fit(rows(a=[]))
    with pytest.raises(UserError, match=r"4,097 inputs.*max_categories"):
        fit(rows(a=[f"c{n}" for n in range(4097)]), max_categories=5000)
    with pytest.raises(UserError, match="max_categories is 0"):
        TableEncoding(max_categories=0)
