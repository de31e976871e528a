from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.datamodules.sources.paper_clients import PaperClient, PaperTable, deal, quotas, scale_down
from fedlightning.dataset import Dataset, Feature, Names, Split
from fedlightning.errors import UserError
from tests.datamodules.miniature import counts

TABLE = PaperTable("Table 9", (PaperClient(("A", "B"), 21), PaperClient(("A",), 29), PaperClient(("C",), 50)))


def pools(**flows_by_label):
    """A pool for each label, from the flow of each of its windows. A window's value is its serial number."""
    first, made = 0, []
    for label, flows in flows_by_label.items():
        n = len(flows)
        x = np.arange(first, first + n, dtype=np.float32).reshape(n, 1, 1)
        names, undecided = Names.repeat(label, n), np.full(n, Split.UNDECIDED, np.int8)
        flows = np.array(flows, np.int64)
        made.append(Dataset(x, (Feature("serial"),), names, names, names, np.ones(n, np.int16), flows, undecided))
        first += n
    return made


def flows(first, windows, each=1):
    return [first + window // each for window in range(windows)]


def clients_per_flow(data):
    return Counter(flow for flow, _ in set(zip(data.group, data.client.codes, strict=True)))


def test_ample_data_give_the_tables_counts_in_whole_flows():
    ample = pools(benign=flows(0, 140, 7), A=flows(100, 60, 4), B=flows(200, 10), C=flows(300, 99), D=flows(400, 9))
    data = deal(ample, TABLE, seed=0)
    assert counts(data) == {
        "client-1": {"A": 11, "B": 10, "benign": 21},
        "client-2": {"A": 29, "benign": 29},
        "client-3": {"C": 50, "benign": 50},
    }
    assert set(clients_per_flow(data).values()) == {1}
    assert data.warnings == ()
    np.testing.assert_array_equal(deal(ample, TABLE, seed=0).x, data.x)
    assert not np.array_equal(deal(ample, TABLE, seed=1).x, data.x)


def test_a_flow_with_several_labels_stays_in_one_client():
    table = PaperTable("Table 9", (PaperClient(("A",), 10), PaperClient(("A",), 10)))
    data = deal(pools(A=flows(0, 20), benign=flows(0, 20)), table, seed=0)
    assert clients_per_flow(data) == dict.fromkeys(range(20), 1)


def test_a_flow_is_shared_only_for_want_of_others():
    data = deal(pools(benign=[0] * 100, A=flows(100, 40), B=flows(200, 10), C=flows(300, 50)), TABLE, seed=0)
    assert len(data) == 200
    assert data.warnings == ("Flows with windows in more than one client, as no other flows were left: 1.",)


def test_a_scarce_type_shrinks_alone_and_an_absent_one_drops_its_client():
    data = deal(pools(benign=flows(0, 100), A=flows(100, 20), B=flows(200, 10)), TABLE, seed=0)
    assert counts(data) == {"client-1": {"A": 5, "B": 10, "benign": 15}, "client-2": {"A": 14, "benign": 14}}
    assert data.client.names == ("client-1", "client-2")
    assert "from 200 to 58 windows" in data.warnings[0]
    assert "A has 20 of 40, C has 0 of 50" in data.warnings[0]
    assert "client-3" in data.warnings[1]


def test_scarce_benign_windows_spare_a_type_that_is_already_small():
    table = PaperTable("Table 9", (PaperClient(("A",), 100), PaperClient(("B",), 100)))
    assert scale_down(quotas(table), {"A": 500, "B": 10, "benign": 60}) == [
        {"A": 50, "benign": 50},
        {"B": 10, "benign": 10},
    ]


def test_no_client_at_all_is_an_error():
    with pytest.raises(UserError, match=r"Table 9.*benign has 0 of 100.*--data\.path"):
        deal(pools(A=flows(0, 50), benign=[]), TABLE, seed=0)


@given(st.fixed_dictionaries({label: st.integers(20, 120) for label in ("benign", "A", "B", "C")}), st.integers(1, 9))
def test_any_supply_gives_balanced_clients_and_no_window_twice(supply, each):
    given_pools = pools(**{label: flows(0, windows, each) for label, windows in supply.items()})
    data, whole = deal(given_pools, TABLE, seed=0), Dataset.concatenate(given_pools)
    serials = data.x.ravel().astype(int)
    assert len(set(serials)) == len(data)
    np.testing.assert_array_equal(data.label.codes, whole.label.codes[serials])
    np.testing.assert_array_equal(data.group, whole.group[serials])
    for held, row in zip(counts(data).values(), TABLE.rows, strict=True):
        assert held.pop("benign") == sum(held.values()) <= row.attack_windows
        assert set(held) == set(row.attacks)
    possible = min(supply["benign"], min(supply["A"], 40) + 10 + min(supply["C"], 50))
    assert possible - 4 <= len(data) // 2 <= possible  # each of the four quotas rounds down
