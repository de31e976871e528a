from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.partitioners import IID, Dirichlet
from fedlightning.datamodules.splits import SplitSettings, sample_hashes
from fedlightning.dataset import Names, Split
from fedlightning.errors import UserError
from tests.samples import fit_encoder, make_dataset


def draw_split(dataset, settings, seed):
    return Clients.deal(dataset, settings, None, seed).dataset.split


def scaler_of(clients):
    return fit_encoder(part for shard in clients.shards(1) for part in shard.parts(Split.TRAIN))


def test_five_percent_come_first_then_eight_to_one_to_one_for_each_client_and_label():
    dataset = make_dataset(["benign", "flood"] * 2000, ["a"] * 2000 + ["b"] * 2000)
    split = draw_split(dataset, SplitSettings(), seed=1)
    for part in (split[:2000:2], split[1:2000:2], split[2000::2], split[2001::2]):
        assert np.bincount(part).tolist() == [760, 95, 95, 50]


@given(
    st.lists(st.tuples(st.integers(0, 15), st.sampled_from("xy"), st.sampled_from("ab")), min_size=1),
    st.integers(0, 99),
)
def test_a_flow_is_never_split_and_something_trains(samples, seed):
    groups, labels, clients = map(list, zip(*samples, strict=True))
    split = draw_split(make_dataset(labels, clients, groups), SplitSettings(), seed)
    assert len(set(zip(clients, groups, split, strict=True))) == len(set(zip(clients, groups, strict=True)))
    assert not np.isin(np.array(groups)[split >= Split.TEST], np.array(groups)[split == Split.TRAIN]).any()
    assert Split.TRAIN in split


@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from("wxyz"), st.sampled_from("abc")), min_size=1))
def test_a_client_splits_and_thins_the_same_alone_as_among_others(samples):
    groups, labels, clients = map(np.array, zip(*samples, strict=True))
    groups, settings = groups * 1000 + [ord(name) for name in clients], SplitSettings(0.2, 0.2, 0.2, max_per_class=2)
    together = draw_split(make_dataset(list(labels), list(clients), groups), settings, 3)
    for name in set(clients):
        rows = clients == name
        alone = make_dataset(list(labels[rows]), list(clients[rows]), groups[rows])
        other_order = Names(len(alone.label.names) - 1 - alone.label.codes, alone.label.names[::-1])
        assert draw_split(replace(alone, label=other_order), settings, 3).tolist() == together[rows].tolist()


def test_the_seed_draws_the_split():
    dataset = make_dataset(["benign"] * 200)
    first, again, other = (draw_split(dataset, SplitSettings(), seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_a_sources_own_test_set_stands_and_no_other_is_drawn():
    dataset = make_dataset(["benign"] * 130)
    dataset.split[100:] = Split.GLOBAL_TEST
    split = draw_split(dataset, SplitSettings(), 0)
    assert np.bincount(split[:100]).tolist() == [80, 10, 10]
    assert (split[100:] == Split.GLOBAL_TEST).all()


def test_test_samples_do_not_depend_on_the_partitioner():
    dataset = make_dataset(["benign", "flood"] * 200)
    iid, skewed = (Clients.deal(dataset, SplitSettings(), p, 0).dataset for p in (IID(4), Dirichlet(3)))
    assert iid.split.tolist() == skewed.split.tolist()


def test_thinning_touches_training_samples_only_and_is_counted():
    x = (np.arange(400) % 20.0)[:, None]
    dataset = make_dataset(["common"] * 399 + ["rare"], x=x)
    plain = Clients.deal(dataset, SplitSettings(0), None, 0).dataset
    thinned = Clients.deal(dataset, SplitSettings(0, drop_duplicates=True, max_per_class=15), None, 0).dataset
    held_out, trains = plain.split != Split.TRAIN, thinned.split == Split.TRAIN
    assert thinned.split[held_out].tolist() == plain.split[held_out].tolist()
    assert np.bincount(thinned.label.codes[trains]).tolist() == [15, 1]
    assert len(set(x[:399][trains[:399], 0])) == 15
    assert [int(line.split()[0]) for line in thinned.warnings] == [(~held_out).sum() - 21, 5]


@given(st.lists(st.tuples(*[st.sampled_from([0.0, -0.0, 1.0, 2.0, np.inf, np.nan])] * 3), min_size=2, max_size=30))
def test_hashes_are_equal_exactly_for_equal_samples(rows):
    x = np.array(rows)
    hashes = sample_hashes(make_dataset(["a"] * len(x), x=x))
    for row, digest in zip(x, hashes, strict=True):
        assert (hashes == digest).tolist() == [np.array_equal(row, other, equal_nan=True) for other in x]


def test_a_copy_in_any_clients_training_marks_a_test_sample():
    dataset = make_dataset(["benign"] * 4, ["a", "b", "b", "b"])
    dataset.x[1], dataset.split[:] = dataset.x[0], [Split.TRAIN, Split.TEST, Split.TEST, Split.TRAIN]
    clients = Clients.deal(dataset, SplitSettings(), None, 0)
    assert clients.copied_in_training(clients.rows_of(Split.TEST)).tolist() == [True, False]


def test_held_out_samples_do_not_touch_the_scaler():
    dataset = make_dataset(["benign"] * 100)
    clients = Clients.deal(dataset, SplitSettings(), None, 0)
    x = np.where((clients.dataset.split == Split.TRAIN)[:, None, None], dataset.x, np.float32(1e6))
    other = Clients.deal(replace(dataset, x=x), SplitSettings(), None, 0)
    assert scaler_of(other) == scaler_of(clients)
    assert other.digest != clients.digest


@pytest.mark.parametrize("settings", [{"test": 1.0}, {"validation": 0.5, "test": 0.5}, {"max_per_class": 0}])
def test_a_split_that_cannot_work_is_refused(settings):
    with pytest.raises(UserError, match=f"split.{next(iter(settings))}"):
        SplitSettings(**settings)
