import sys
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.dataset import Split
from fedlightning.errors import UserError
from fedlightning.simulation.ranks import choose_devices, launch, spread
from fedlightning.training.placement import group, place
from fedlightning.training.resident import ResidentShards


def test_the_largest_task_goes_first_to_the_least_loaded_rank():
    assert place({0: 3, 1: 9, 2: 4, 3: 5}, 2) == [[3, 2], [1, 0]]


def test_groups_hold_clients_of_similar_steps():
    assert group({0: 3, 1: 9, 2: 4, 3: 5, 4: 4}, 2) == [(1, 3), (2, 4), (0,)]


@given(st.lists(st.integers(0, 100), max_size=20), st.integers(1, 5))
def test_every_task_is_placed_once_and_loads_differ_by_at_most_one_task(costs, ranks):
    placed = place(dict(enumerate(costs)), ranks)
    assert sorted(task for tasks in placed for task in tasks) == list(range(len(costs)))
    loads = [sum(costs[task] for task in tasks) for tasks in placed]
    assert max(loads) - min(loads) <= max(costs, default=0)


def report(folder, fabric):
    results = spread(fabric, {0: 1, 1: 5, 2: 2}, lambda task: (task, fabric.global_rank))
    addresses = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    (folder / str(fabric.global_rank)).write_text(repr((list(results.values()), addresses)))
    fabric.barrier()


def test_ranks_share_all_results_and_listen_on_loopback_only(tmp_path):
    launch(partial(report, tmp_path), "cpu", 2)
    for rank in "01":
        assert (tmp_path / rank).read_text() == repr(([(0, 0), (1, 1), (2, 0)], {"127.0.0.1"}))


def refuse(fabric):
    raise UserError("Mend\nthis.")


def test_a_users_mistake_on_a_rank_stays_one():
    with pytest.raises(UserError, match=r"^Mend\nthis\.$"):
        launch(refuse, "cpu", 2)


def check_mapped(array, fabric):
    assert isinstance(array, np.memmap)
    assert array.filename is not None
    assert array.tolist() == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always spawn")
def test_a_spawned_rank_maps_the_cache_again(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(3))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    launch(partial(check_mapped, np.load(tmp_path / "a.npy", mmap_mode="r")), "cpu", 2)


def test_devices_are_all_gpus_that_a_round_can_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert choose_devices("auto", "auto", useful=6) == ("cuda", 4)
    assert choose_devices("auto", "auto", useful=2) == ("cuda", 2)
    assert choose_devices("cpu", 3, useful=2) == ("cpu", 3)
    with pytest.raises(UserError, match="4 GPUs"):
        choose_devices("gpu", 5, useful=6)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="no CUDA device"):
        choose_devices("cuda", 1, useful=1)


def test_a_split_stays_on_the_device_only_if_all_of_it_fits():
    loads = []

    class Shard(int):
        def size(self, split):
            return 5

        def tensors(self, split):
            loads.append((int(self), split))
            return torch.zeros(5, 4), torch.zeros(5)  # 100 bytes

    data = ResidentShards([Shard(client) for client in range(3)], torch.device("cpu"), budget_bytes=599)
    for split in (Split.VALIDATION, Split.TRAIN) * 2:
        assert len(data.get([2, 0], split)[1]) == 10
    assert loads == [(2, Split.VALIDATION), (0, Split.VALIDATION), *[(2, Split.TRAIN), (0, Split.TRAIN)] * 2]
