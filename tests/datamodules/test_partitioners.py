from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.datamodules.partitioners import IID, ByFile, ClassesPerClient, Dirichlet, QuantitySkew
from fedlightning.dataset import Dataset, Feature, Names
from fedlightning.errors import UserError

RANDOM = [IID(4), Dirichlet(4, 0.01, 2), QuantitySkew(4, 0.01, 2), ClassesPerClient(4, 2)]


def samples(class_sizes, group_sizes=None):
    """Samples in order of class. `class_sizes` counts groups, which are single samples unless sizes are given."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    group = np.repeat(np.arange(len(labels)), 1 if group_sizes is None else group_sizes)
    label, count = Names(labels[group], tuple(map(str, range(len(class_sizes))))), len(group)
    one = Names.repeat("all", count)
    return Dataset(
        np.zeros((count, 1)), (Feature("a"),), label, one, one, np.ones(count), group * 7 - 9, np.zeros(count)
    )


def table(partitioner, dataset, seed=0):
    """Samples by client and class."""
    clients = partitioner.assign(dataset, seed)
    counts = np.zeros((len(clients.names), len(dataset.label.names)), int)
    np.add.at(counts, (clients.codes, dataset.label.codes), 1)
    return counts


@pytest.mark.parametrize("partitioner", RANDOM, ids=repr)
@given(st.lists(st.integers(1, 30), min_size=12, max_size=12), st.integers(0, 2**32))
def test_groups_stay_whole_and_no_client_is_empty(partitioner, group_sizes, seed):
    dataset = samples([6, 0, 4, 2], group_sizes)
    clients = partitioner.assign(dataset, seed)
    assert len(clients.names) == 4
    assert set(clients.codes) == {0, 1, 2, 3}
    assert len(set(zip(dataset.group, clients.codes, strict=True))) == 12


@pytest.mark.parametrize("partitioner", RANDOM, ids=repr)
def test_the_seed_decides(partitioner):
    first, again, other = (partitioner.assign(samples([50, 50, 50]), seed).codes.tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_iid_shares_are_equal_and_alike():
    counts = table(IID(10), samples([8000, 2003]))
    assert set(counts.sum(1)) == {1000, 1001}
    assert np.abs(counts[:, 1] - 200).max() < 4 * np.sqrt(1000 * 0.2 * 0.8)


@pytest.mark.parametrize("alpha", [0.1, 1, 20])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    shares = table(Dirichlet(5, alpha), samples([500] * 400)) / 500
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.12)


def test_dirichlet_favours_no_client_with_tiny_classes():
    assert np.abs(table(Dirichlet(5, 20), samples([1] * 1000)).sum(1) - 200).max() < 4 * np.sqrt(1000 * 0.2 * 0.8)


def test_quantity_skew_changes_sizes_and_not_the_mix():
    counts = np.concatenate([table(QuantitySkew(5, 1), samples([1500, 500]), seed) for seed in range(200)])
    sizes = counts.sum(1)
    assert (sizes / 2000).var() == pytest.approx(0.2 * 0.8 / 6, rel=0.15)
    assert (np.abs(counts[:, 1] - sizes / 4) <= 4.5 * np.sqrt(sizes * 0.25 * 0.75)).all()


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 8), st.integers(1, 6), st.integers(0, 99))
def test_classes_per_client_is_exact_whenever_that_is_possible(class_sizes, clients, classes, seed):
    partitioner, dataset = ClassesPerClient(clients, classes), samples(class_sizes)
    if len(class_sizes) <= clients * classes <= sum(min(size, clients) for size in class_sizes):
        counts = table(partitioner, dataset, seed)
        assert (counts > 0).sum(1).tolist() == [classes] * clients
        assert all(np.ptp(held[held > 0]) <= 1 for held in counts.T)
    else:
        with pytest.raises(UserError, match=r"partitioner's (classes|clients) is"):
            partitioner.assign(dataset, seed)


def test_a_group_goes_by_its_most_frequent_label():
    dataset = replace(samples([3], 3), label=Names(np.array([1, 0, 0, 0, 0, 0, 0, 1, 1]), ("a", "b")))
    first, second, third = ClassesPerClient(2, 1).assign(dataset, 0).codes[::3]
    assert first == second != third


@pytest.mark.parametrize(
    ("partitioner", "least"),
    [(IID(10_000), 20), (Dirichlet(10_000, 0.05), 10), (QuantitySkew(10_000, 0.05), 10), (ClassesPerClient(10_000), 2)],
    ids=repr,
)
def test_ten_thousand_clients(partitioner, least):
    assert table(partitioner, samples([150_000, 40_000, 9_950, 50])).sum(1).min() >= least


def test_by_file_names_the_files_that_have_samples():
    dataset = replace(samples([4]), origin=Names(np.array([2, 0, 2, 0]), ("a.csv", "test.csv", "b.csv")))
    clients = ByFile().assign(dataset, 0)
    assert (clients.names, clients.codes.tolist()) == (("a.csv", "b.csv"), [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("partitioner", "message"),
    [
        (IID(0), "clients is 0"),
        (IID(31), "clients is 31. Set it to at most 30"),
        (Dirichlet(2, alpha=0), "alpha is 0"),
        (Dirichlet(2, alpha=float("nan")), "alpha is nan"),
        (QuantitySkew(4), "min_samples is 10. Set it to between 1 and 7"),
        (ClassesPerClient(2, 1), "classes is 1. Set it to between 2 and 3"),
        (ByFile(), "two files or more"),
    ],
)
def test_an_impossible_partition_names_the_setting(partitioner, message):
    with pytest.raises(UserError, match=message):
        partitioner.assign(samples([10, 10, 10]), 0)
