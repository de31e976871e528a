"""Strategies, faults and personalisation in whole runs."""

import json

import numpy as np
import pytest
import torch

import fedlightning
from fedlightning.cli import main
from fedlightning.detection.detector import Detector
from fedlightning.errors import UserError
from fedlightning.runs.trained import TrainedRun
from tests.samples import write_table, write_window_folders
from tests.test_commands import FLAD, SMALL, SMALL_RBTNET, TABLE, assert_same_result, events_of, flags
from tests.training.helpers import CUDA

STRATEGIES = "FedProx FedAvgM FedAdam FedYogi FedAdagrad Scaffold Median TrimmedMean Krum MultiKrum NormClipping FedBN"
STRATEGIES += " FedPer Ditto DittoScaffold DynamicScaffold"
FAULTS = {"faults.dropout": 0.2, "faults.stragglers": 0.3, "faults.bad_clients": 0.2, "faults.behaviour": "noise"}


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    path = write_window_folders(tmp_path_factory.mktemp("windows"))
    return SMALL | {"data.path": path, "partition": "IID", "partition.clients": 7, "model": "MLP"}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    settings = {"data.path": write_table(tmp_path_factory.mktemp("rows") / "rows.csv"), "local.schedule": "constant"}
    return SMALL | SMALL_RBTNET | settings | {"partition.clients": 7}


@pytest.mark.parametrize("strategy", STRATEGIES.split())
@pytest.mark.parametrize("kind", ["windows", pytest.param("rows", marks=pytest.mark.slow)])
def test_a_strategy_with_faults_is_bit_equal_across_ranks_and_a_resume(request, tmp_path, kind, strategy):
    config = FLAD if kind == "windows" else TABLE
    settings = request.getfixturevalue(kind) | FAULTS | {"strategy": strategy, "finetune.epochs": 1}
    whole = fedlightning.fit(config, settings, out=tmp_path / "whole", quiet=True)
    assert whole["history"][-1]["losses"]["total"] < whole["history"][0]["losses"]["total"]
    fedlightning.fit(config, settings | {"rounds": 2, "devices": 2}, out=tmp_path / "parts", quiet=True)
    resumed = fedlightning.fit(config, settings | {"devices": 3}, out=tmp_path / "parts", quiet=True, resume=True)
    resumed.pop("seconds"), whole.pop("seconds")
    assert resumed == whole
    assert_same_result(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("strategy", ["FedProx", "Scaffold", "FedBN"])
def test_a_strategy_with_faults_learns_on_a_gpu(rows, tmp_path, strategy, device):
    settings = rows | FAULTS | {"strategy": strategy, "accelerator": device, "local.class_balance": 0.5, "rounds": 10}
    run = fedlightning.fit(TABLE, settings | {"finetune.epochs": 1}, out=tmp_path, quiet=True)
    assert run["test"]["accuracy"] > 0.9
    assert run["clients"].keys() == run["clients_global"].keys()


def test_faults_and_bytes_are_logged(windows, tmp_path):
    run = fedlightning.fit(FLAD, windows | FAULTS | {"participation": 1}, out=tmp_path, quiet=True)
    size = 4 * sum(weights.numel() for weights in run.model.parameters())
    for entry in run["history"]:
        assert len(entry["clients"]) + len(entry["dropped"]) == 7
        assert entry["bytes"] == {"down": 7 * size, "up": len(entry["clients"]) * size}
    assert all(any(entry[key] for entry in run["history"]) for key in ("dropped", "stragglers"))
    assert len(run["bad_clients"]) == 1
    assert events_of(tmp_path).Scalars("bytes/down")[1].value == 7 * size


@pytest.mark.parametrize("stack", [1, 3])
def test_flipped_labels_teach_the_opposite(windows, tmp_path, stack):
    run = fedlightning.fit(FLAD, windows | {"faults.bad_clients": 1, "stack": stack}, out=tmp_path, quiet=True)
    assert run["history"][-1]["validation"]["accuracy"] < 0.3


def test_the_median_bears_sign_flips_that_ruin_fedavg(windows, tmp_path):
    bad = windows | {"participation": 1, "faults.bad_clients": 0.3, "faults.behaviour": "flip_signs", "faults.scale": 9}
    mean, median = (
        fedlightning.fit(FLAD, bad | {"strategy": name, "rounds": 8}, out=tmp_path / name, quiet=True)["test"]["auc"]
        for name in ("FedAvg", "Median")
    )
    assert mean < 0.6 < 0.85 < median


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"strategy": "Krum", "participation": 0.5}, "needs 5 clients in a round, but a round has 3"),
        ({"faults.stragglers": 0.5, "local.epochs": 1}, "needs local.epochs of 2"),
        ({"faults.bad_clients": 0.01}, "none of 7 clients"),
        ({"strategy": "FedAdam", "strategy.beta_2": 1}, "strategy.beta_2 is 1"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_a_folder_is_made(windows, tmp_path, capsys, settings, words):
    assert main(["fit", f"--config={FLAD}", *flags(windows | settings), f"--out={tmp_path / 'run'}"]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_fedbn_scores_and_exports_each_clients_own_model(rows, tmp_path):
    run = fedlightning.fit(TABLE, rows | {"strategy": "FedBN", "participation": 1}, out=tmp_path / "run", quiet=True)
    assert run["clients"]["client_0"]["loss"] != run["clients_global"]["client_0"]["loss"]
    assert fedlightning.test(run.path)["clients"] == run["clients"]
    own, other = (TrainedRun.open(run.path, client=name).model for name in ("client_0", "client_1"))
    differs = {name for name, value in own.state_dict().items() if not torch.equal(value, other.state_dict()[name])}
    norms = {name for name, layer in own.named_modules() if isinstance(layer, torch.nn.BatchNorm2d)}
    assert {name.rpartition(".")[0] for name in differs} == norms

    detector = Detector.open(fedlightning.export(run.path, tmp_path / "detector", client="client_0"))
    x = torch.randn(5, *own.shape)
    np.testing.assert_allclose(detector.logits(x.numpy()), own(x).detach().numpy(), atol=1e-4)
    with pytest.raises(UserError, match="These do: client_0, client_1"):
        fedlightning.export(run.path, tmp_path / "other", client="nobody")


@pytest.mark.parametrize("strategy", ["FedPer", "Ditto"])
def test_own_models_are_tested_at_home_and_on_the_global_test_set_and_exported(windows, tmp_path, strategy):
    run = fedlightning.fit(FLAD, windows | {"strategy": strategy, "participation": 1}, out=tmp_path / "run", quiet=True)
    assert run["clients"]["client_0"]["loss"] != run["clients_global"]["client_0"]["loss"]
    assert len({scores["loss"] for scores in run["test_by_own_model"].values()} | {run["test"]["loss"]}) == 8
    assert {scores["samples"] for scores in run["test_by_own_model"].values()} == {run["test"]["samples"]}
    again = fedlightning.test(run.path)
    assert (again["clients"], again["test_by_own_model"]) == (run["clients"], run["test_by_own_model"])

    if strategy == "Ditto":  # an export takes seconds
        own = TrainedRun.open(run.path, client="client_0").model
        detector = Detector.open(fedlightning.export(run.path, tmp_path / "detector", client="client_0"))
        x = torch.randn(5, *own.shape)
        np.testing.assert_allclose(detector.logits(x.numpy()), own(x).detach().numpy(), atol=1e-4)


def test_the_report_says_for_each_site_whether_joining_paid(windows, tmp_path):
    methods = {"alone": {"control.alone": "*"}, "joined": {"finetune.epochs": 1}, "pooled": {"control.pooled": True}}
    (tmp_path / "study.yaml").write_text(json.dumps({"bases": [str(FLAD)], "seeds": 3, "methods": methods}))
    settings = SMALL | {"data.path": windows["data.path"], "model": "MLP", "rounds": 6}
    fedlightning.sweep(tmp_path / "study.yaml", settings, out=tmp_path / "out")
    lines = (tmp_path / "out" / "tables" / "joining.csv").read_text().splitlines()[1:]
    assert [line.split(",")[:2] for line in lines] == [[f"site-{n}", "joined"] for n in range(4)]
    assert lines[3].endswith(",yes")  # it has seen no attack
