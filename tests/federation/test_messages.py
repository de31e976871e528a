import gc
import tracemalloc
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.dataset import Feature
from fedlightning.errors import UserError
from fedlightning.federation.agreement import merge_descriptions
from fedlightning.federation.messages import Description, Train, from_bytes, to_bytes
from fedlightning.strategies import ModelState, Update
from fedlightning.training.settings import LocalSettings

MODEL = ModelState(torch.arange(6.0)[::2], {"count": torch.tensor(3)})
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(PLAIN, inner)))
def test_plain_values_come_back(value):
    assert repr(from_bytes(to_bytes(value))) == repr(value)


def test_records_arrays_and_tensors_come_back():
    value = {7: [Update(MODEL, 5, {"total": np.inf}), torch.zeros(0, 2), np.eye(2, dtype=bool), Counter("aab")]}
    value[8] = Train(1, 0, MODEL, LocalSettings(clip_norm=2.0), 0.1)
    assert repr(from_bytes(to_bytes(value))) == repr(value)


@pytest.mark.parametrize(
    "text", ['["print","a"]', '["array","O",[0]]', '["array","<f8",[-1]]', '["tensor","<f4",[99]]']
)
def test_a_message_holds_no_code_and_no_more_than_its_bytes(text):
    with pytest.raises(ValueError):
        from_bytes(len(text).to_bytes(8) + text.encode())


@given(st.integers(0, 400), st.binary(max_size=3))
def test_damaged_bytes_give_a_value_or_one_kind_of_error(place, inserted):
    content = to_bytes(Update(MODEL, 5, {"total": 0.5}))
    with suppress(ValueError):
        assert from_bytes(content[:place] + inserted + content[place + 1 :]) is not None


def rows(classes, *features):
    return Description("rows", (len(features),), features, tuple(classes))


def test_descriptions_unite_their_classes_and_categories_in_any_order_of_columns():
    level, kinds = Feature("level", "log"), [Feature("Kind", "category", (name,)) for name in ("udp", "tcp")]
    one, other = rows(["Normal", "DoS", "b10"], level, kinds[0]), rows(["normal", "b2"], kinds[1], level)
    merged = merge_descriptions([one, other], "ab")
    assert merged == rows(["Normal", "b2", "DoS", "b10"], level, Feature("Kind", "category", ("tcp", "udp")))


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ([Feature("x", "log")], "north lacks the column 'y', which south has"),
        ([Feature("x", "category"), Feature("y", "log")], "'x' holds categories at north, but numbers at south"),
    ],
)
def test_clients_that_disagree_on_a_column_are_named(features, words):
    with pytest.raises(UserError, match=words):
        merge_descriptions(
            [rows("ab", *features), rows("ab", Feature("x", "log"), Feature("y", "log"))], ["north", "south"]
        )


def test_a_message_is_freed_without_the_garbage_collector():
    values = np.zeros(1 << 20, np.uint8)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            from_bytes(to_bytes([values]))
        assert tracemalloc.get_traced_memory()[0] < values.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()
