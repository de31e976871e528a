from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedlightning
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.splits import SplitSettings
from fedlightning.dataset import Split
from fedlightning.errors import UserError
from tests.detection.traffic import START, spoofed, write
from tests.samples import make_dataset, write_table, write_window_folders
from tests.test_commands import FLAD, SMALL, TABLE


def dealt(labels, times, by="time", **others):
    dataset = replace(make_dataset(labels, **others), time=np.array(times, float))
    return Clients.deal(dataset, SplitSettings(global_test=0, by=by), None, 0).dataset


def test_each_label_is_cut_at_its_shares_unless_the_order_is_strict():
    labels, times = ["benign"] * 100 + ["syn"] * 10, [*range(100, 0, -1), *range(200, 210)]
    assert dealt(labels, times).split.tolist() == [2] * 10 + [1] * 10 + [0] * 80 + [0] * 8 + [1, 2]
    strict = dealt(labels, times, "strict_time")
    assert strict.split.tolist() == [2] + [1] * 11 + [0] * 88 + [2] * 10
    assert strict.warnings == ("No sample of 'syn' trains (split.by).",)


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.sampled_from("xy"), st.integers(0, 30), st.integers(0, 40)), min_size=1
    )
)
def test_no_side_reaches_into_the_next_and_no_flow_lies_on_two(samples):
    clients, labels, times, flows = map(np.array, zip(*samples, strict=True))
    split = dealt(labels.tolist(), times, clients=clients.tolist(), groups=flows).split
    used = np.flatnonzero(split != Split.UNDECIDED)
    for one, other in ((one, other) for one in used for other in used if clients[one] == clients[other]):
        if split[one] < split[other]:
            assert flows[one] != flows[other]
            assert labels[one] != labels[other] or times[one] < times[other]


def test_what_is_left_out_is_counted():
    data = dealt(["benign"] * 11, [*range(10), np.nan], groups=[*range(9), 0, 10])
    assert data.split.tolist() == [0] * 8 + [1, -1, -1]
    assert [warning.partition(",")[0] for warning in data.warnings] == [
        "1 samples have no time",
        "1 samples are of flows that began before a cut",
        "No sample of 'benign' is tested (split.by).",
    ]


def test_a_captures_latest_windows_are_tested(tmp_path):
    write(tmp_path / "late.pcap", spoofed(20, 80, 20, "10.0.0.9")), write(tmp_path / "early.pcap", spoofed(80, 0, 80))
    (tmp_path / "sites.yaml").write_text("clients: {a: [{files: [late.pcap, early.pcap], label: benign}]}")
    settings = {"data.path": tmp_path / "sites.yaml", "split.by": "time", "split.global_test": 0}
    data = fedlightning.prepare("feddynst_sites", settings).dataset
    assert (data.time[data.split == Split.TEST] - START / 1e9).tolist() == list(range(90, 100))


def test_a_table_trains_and_is_tested_again_in_time_order(tmp_path):
    header, *rows = write_table(tmp_path / "rows.csv").read_text().splitlines()
    lines = [f"{header},ts", *(f"{row},{1_700_000_000 - number}" for number, row in enumerate(rows))]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    settings = SMALL | {"data.path": tmp_path / "rows.csv", "data.label": "verdict", "model": "MLP", "rounds": 1}
    settings |= {"split.by": "strict_time", "partition.clients": 2}
    assert fedlightning.prepare(TABLE, settings).dataset.split.tolist() == [2] * 60 + [1] * 60 + [0] * 480
    metrics = fedlightning.fit(TABLE, settings, out=tmp_path / "run", quiet=True)
    moved = (tmp_path / "rows.csv").rename(tmp_path / "moved.csv")
    assert fedlightning.test(metrics.path, {"data.path": moved})["test"] == metrics["test"]
    assert (
        fedlightning.test(metrics.path, {"data.path": write_table(tmp_path / "untimed.csv", 50, 1)})["test"]["samples"]
        == 50
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "have no times"),
        ({"privacy.epsilon": 2}, "does not go with split.by"),
        ({"split.independent": True}, "independent"),
    ],
)
def test_what_cannot_be_split_by_time_is_refused(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fedlightning.prepare(FLAD, {"data.path": write_window_folders(tmp_path), "split.by": "time"} | settings)
