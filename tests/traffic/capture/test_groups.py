"""Grouping and recent sums, against plain Python."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.traffic.capture.groups import Groups, RecentSums, find

KEYS = st.lists(st.sampled_from([0, 1, 2, 3, 2**63, 2**64 - 1]), max_size=40)


@given(KEYS, KEYS)
def test_groups_and_finding(keys, table):
    groups, values = Groups(np.array(keys, np.uint64)), np.arange(len(keys)) % 3
    members = [[value for other, value in zip(keys, values, strict=True) if other == key] for key in keys]
    assert groups.keys.tolist() == list(dict.fromkeys(keys))
    assert groups.total(values).tolist() == list(map(sum, members))
    assert groups.distinct(values).tolist() == [len(set(each)) for each in members]
    assert groups.spread(values).tolist() == [max(each) - min(each) for each in members]
    places = find(np.array(keys, np.uint64), np.array(table, np.uint64))
    assert places.tolist() == [table.index(key) if key in table else -1 for key in keys]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3), st.integers(0, 9)), min_size=1), st.integers(0, 12))
def test_recent_sums_do_not_depend_on_the_calls(rows, cut):
    rows, recent = sorted(rows, key=lambda row: row[0]), RecentSums(3)
    slots, keys, values = np.array(rows).T
    found = [
        recent.add(keys[part].astype(np.uint64), slots[part], values[part])[0] for part in (slots < cut, slots >= cut)
    ]
    expected = [sum(v for s, k, v in rows if k == key and slot - 3 < s <= slot) for slot, key, _ in rows]
    assert np.concatenate(found).tolist() == expected
