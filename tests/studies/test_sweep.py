"""`sweep`, as users call it."""

import html
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import yaml
from lightning import LightningModule

import fedlightning
from fedlightning.cli import main
from fedlightning.errors import UserError
from fedlightning.reports.results import read_results
from fedlightning.simulation.ranks import pinned_threads
from fedlightning.studies.arms import Arms
from fedlightning.studies.study import read_study
from fedlightning.studies.sweep import _choose_base
from fedlightning.training.trainer import LocalTrainer
from tests.detection.traffic import polling, spoofed, write
from tests.samples import write_table, write_window_folders
from tests.test_commands import CONFIGS, FLAD, SMALL_RBTNET, assert_same_result, flags

STUDY = {
    "bases": [str(CONFIGS / "feddynst_sites.yaml"), str(FLAD)],
    "seeds": 2,
    "methods": {
        "FedDynST": {},
        "MLP": {"model": "MLP", "strategy": "FedAvg"},
        "alone": {"model": "MLP", "control.alone": "*"},
        "tree": {"reference": "tree"},
    },
}
TWO_METHODS = {"methods": {"small": {"model": "MLP", "model.hidden": 3}, "large": {"model": "MLP"}}}


class Linear(LightningModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def write_study(folder, **changes):
    (folder / "study.yaml").write_text(yaml.safe_dump(STUDY | changes, sort_keys=False))
    return folder / "study.yaml"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    data = write_window_folders(tmp_path_factory.mktemp("windows"))
    return {"data.path": data, "rounds": 2, "local.epochs": 1, "accelerator": "cpu", "compile": False, "devices": 2}


@pytest.fixture(scope="module")
def swept(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    fedlightning.sweep(write_study(folder), small, out=folder / "out")
    return folder


def test_a_run_of_a_study_equals_the_same_run_by_fit(swept, small, tmp_path):
    fedlightning.fit(FLAD, small | {"model": "MLP", "strategy": "FedAvg", "seed": 1}, out=tmp_path)
    assert_same_result(tmp_path, next(swept.glob("out/runs/mlp-*/seed_1")))


def test_methods_share_their_client_draws_and_test_samples(swept):
    ours, mlp, alone, tree = (row.runs for row in read_results(swept / "out").rows)
    for seed in (0, 1):
        assert [e["clients"] for e in ours[seed][0]["history"]] == [e["clients"] for e in mlp[seed][0]["history"]]
        supports = {m["test"]["classes"]["attack"]["support"] for runs in (ours, mlp, alone, tree) for m in runs[seed]}
        assert len(supports) == 1
    assert ours[0][0]["history"][0]["losses"] != ours[1][0]["history"][0]["losses"]


def test_a_client_alone_is_scored_by_its_own_model(swept):
    row = read_results(swept / "out").rows[2]
    assert len(row.runs[0]) == 4
    for name, scores in row.runs[0][0]["clients"].items():
        stored = json.loads(next(swept.glob(f"out/runs/alone-{name}-*/seed_0/metrics.json")).read_text())
        assert scores == stored["clients"][name]
        assert {tuple(entry["clients"]) for entry in stored["history"]} == {(name,)}


def test_a_restart_does_only_what_is_missing_and_refuses_other_settings_or_data(swept, small, tmp_path):
    out = shutil.copytree(swept / "out", tmp_path / "out")
    lost = next(out.glob("runs/mlp-*/seed_1/metrics.json"))
    lost.unlink()
    before = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/*/metrics.json")}
    assert list(read_results(out).missing.values()) == ["not finished"]
    assert not fedlightning.sweep(swept / "study.yaml", small, out=out).missing
    assert {path: path.stat().st_mtime_ns for path in before} == before
    with pytest.raises(UserError, match="rounds was 2, and is now 3"):
        fedlightning.sweep(swept / "study.yaml", small | {"rounds": 3}, out=out)
    other = write_window_folders(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="data have changed"):
        fedlightning.sweep(swept / "study.yaml", small | {"data.path": other}, out=out)


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the patch")
@pytest.mark.parametrize(("fault", "named"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(7), "status 7")])
def test_a_failed_run_is_named_and_the_rest_go_on(small, tmp_path, monkeypatch, capsys, fault, named):
    train = LocalTrainer.train
    monkeypatch.setattr(LocalTrainer, "train", lambda s, *a: fault() if s.model.hparams.hidden == 3 else train(s, *a))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    command = ["sweep", f"--config={write_study(tmp_path, **TWO_METHODS)}", *flags(small), f"--out={tmp_path / 'out'}"]
    assert main(command) == 1
    assert named in capsys.readouterr().err.splitlines()[-1]
    assert [len(row.runs) for row in read_results(tmp_path / "out").rows] == [0, 2]
    assert named in (tmp_path / "out" / "report.html").read_text()
    monkeypatch.undo()
    assert main(command) == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_worker_behind(small, tmp_path, stop):
    study = write_study(tmp_path, **TWO_METHODS | {"seeds": 200})
    command = [
        sys.executable,
        "-m",
        "fedlightning",
        "sweep",
        f"--config={study}",
        *flags(small),
        f"--out={tmp_path / 'o'}",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "2/400" in line)
        workers = psutil.Process(process.pid).children()
        process.send_signal(stop)
        rest = process.stderr.read()  # ends when no worker holds the pipe any more
    assert len(workers) >= 2
    assert len(list(tmp_path.glob("o/runs/*/*"))) < 20
    assert "Traceback" not in rest


def test_factors_vary_one_at_a_time_and_share_the_base_run(small, tmp_path):
    study = write_study(tmp_path, methods={"ours": {}}, vary={"model.eta": [0.1, 0.3], "model.mu": [0.1, 0]}, seeds=1)
    results = fedlightning.sweep(study, small, out=tmp_path / "out")
    assert [(row.label, row.base) for row in results.rows] == [
        ("model.eta = 0.1", False),
        ("model.eta = 0.3", True),
        ("model.mu = 0.1", True),
        ("model.mu = 0", False),
    ]
    models = [
        yaml.safe_load(path.read_text())["model"]["init_args"] for path in tmp_path.glob("out/runs/*/*/config.yaml")
    ]
    assert sorted((model["eta"], model["mu"]) for model in models) == [(0.1, 0.1), (0.3, 0), (0.3, 0.1)]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"method": {}}, "is not a study"),
        ({"methods": ["a"]}, "methods must"),
        ({"methods": {"a": {"rounds": 0}}}, "row 'a': rounds is 0"),
        ({"methods": {"a": {"model.depth": 1}}}, "depth"),
        ({"methods": {"a": {"strategy": "other.Strategy"}}}, "--allow-import other"),
        ({"methods": {"a": {"model.help": "other.Model"}}}, "cannot set 'model.help'"),
        ({"methods": {"a": {"stored": "other.yaml"}}}, "cannot set 'stored'"),
        ({"vary": {"model": ["other.Model"]}}, "--allow-import other"),
        ({"vary": {"rounds": 3}}, "list of different values"),
        ({"seeds": 0}, "seeds is 0"),
        ({"quoted": [{"rows": {}}]}, "quoted"),
        ({"bases": [str(CONFIGS / "feddynst_cic.yaml")]}, "feddynst_cic.yaml: "),
    ],
)
def test_a_mistake_in_a_study_is_refused_before_anything_is_written(small, tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        fedlightning.sweep(write_study(tmp_path, **changes), small, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def varying(key, values, **method):
    return {"methods": {"a": {name.replace("__", "."): value for name, value in method.items()}}, "vary": {key: values}}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (varying("local.epochs", [1, 2], strategy="FLAD"), "local.epochs has no effect .* FLAD sets"),
        (varying("participation", [0.25], strategy="FLAD"), "participation has no effect .* FLAD chooses"),
        (varying("participation", [0.5, 1], control__pooled=True), "one client trains"),
        (varying("encoding.categories", ["code", "one_hot"]), "only table rows"),
        (varying("split.test", [0.1, 0.2]), "their own split"),
        (varying("model.eta", [0.1, 0.2], model__graphs=False), "model.graphs is false"),
        (varying("strategy", ["FedAvg", "FedProx"], reference="tree"), "strategy has no effect .* reference model"),
        (varying("faults.scale", [1, 2]), "faults.bad_clients is 0"),
        (varying("faults.scale", [1, 2], faults__bad_clients=0.5), "flip_labels"),
        (varying("finetune.learning_rate", [0.1, 0.2]), "finetune.epochs is 0"),
        (varying("local.optimizer", ["adam", "sgd"], model=f"{__name__}.Linear"), "its own optimiser"),
        (varying("strategy", ["FedAvg", "fedavg"]), "the same run"),
        (varying("case", {"x": {"rounds": 1}, "y": {"rounds": 3, "faults.scale": 2}}), "faults.scale has no effect"),
        ({"methods": {"a": {}, "b": {"rounds": 2, "name": "other"}}}, "'a' and 'b' would be the same run"),
        ({"methods": {"a": {"rounds": 1}, "b": {"rounds": 2}}, "vary": {"rounds": [3, 4]}}, "the same run"),
    ],
)
def test_a_setting_without_effect_is_refused_before_any_run(small, tmp_path, changes, named):
    study = write_study(tmp_path, bases=[str(FLAD)], **changes)
    with pytest.raises(UserError, match=named):
        fedlightning.sweep(study, small, out=tmp_path / "out", allow_import=["tests"])
    assert not (tmp_path / "out").exists()


def test_rows_that_turn_out_identical_are_named_on_the_console_and_in_the_report(small, tmp_path, capsys):
    vary = {"participation": [0.5, 0.6, 1], "rounds": [2]}  # of four clients, 0.5 and 0.6 are both two
    study = write_study(tmp_path, methods={"a": {"model": "MLP"}}, vary=vary, seeds=1)
    assert main(["sweep", f"--config={study}", *flags(small | {"devices": 1}), f"--out={tmp_path / 'out'}"]) == 0
    for text in (capsys.readouterr().err, html.unescape((tmp_path / "out" / "report.html").read_text())):
        assert text.count("identical results") == 1
        assert "rows 'participation = 0.5' and 'participation = 0.6' have identical results" in text


def test_a_report_holds_no_absolute_path_of_a_varied_setting_or_a_failure(small, tmp_path):
    hidden = tmp_path / "O'Hara's secret plant"
    paths = [write_window_folders(hidden / name / "windows", seed=seed) for seed, name in enumerate("ab")]
    vary = {"data.path": [*map(str, paths), str(hidden / "absent")]}
    study = write_study(tmp_path, methods={"a": {"model": "MLP"}}, vary=vary, seeds=1)
    out = tmp_path / "out"
    assert len(fedlightning.sweep(study, small | {"devices": 1, "data.path": paths[0]}, out=out).missing) == 1
    for file in [out / "report.html", *out.glob("tables/*"), *out.glob("figures/*")]:
        assert not [name for name in ("secret", *tmp_path.parts[2:]) if name in file.read_text()], file
    assert all(
        f"…/{end}" in (out / "tables" / "global.csv").read_text() for end in ("a/windows", "b/windows", "absent")
    )


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sweep_runs_from_a_process_that_has_used_several_threads(small, tmp_path, threads):
    with pinned_threads(2):
        torch.rand(500, 500).log_softmax(1)
        study = write_study(tmp_path, methods={"MLP": {"model": "MLP"}, "boosting": {"reference": "boosting"}}, seeds=1)
        assert not fedlightning.sweep(study, small | {"threads": threads}, out=tmp_path / "out").missing


def test_a_folder_with_other_files_is_left_alone(small, tmp_path):
    with pytest.raises(UserError, match="not a study folder"):
        fedlightning.sweep(write_study(tmp_path), small, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["study.yaml"]


def small_sites(folder):
    write(folder / "polls.pcap", polling(100, stations=12)), write(folder / "flood.pcap", spoofed(300, 0, 20))
    entries = [{"files": "polls.pcap", "label": "benign"}, {"files": "flood.pcap", "label": "syn_flood"}]
    (folder / "sites.yaml").write_text(yaml.safe_dump({"clients": {"pumps": entries}}))
    return {"data.path": folder / "sites.yaml", "data.simulated_episodes": 20}


@pytest.mark.parametrize("path", sorted((CONFIGS / "studies").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_setting_of_a_shipped_study_has_an_effect(path, small, tmp_path):
    table = {"data.path": write_table(tmp_path / "rows.csv", 200), "data.label": "verdict"}
    study, data = read_study(path, ()), table if path.stem.startswith("rbtnet") else {"data.path": small["data.path"]}
    if path.stem.startswith(("plant", "time_order")):
        data = small_sites(tmp_path)
    assert len(Arms(_choose_base(study.bases, data, ())[1], path, ()).rows(study)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("study", sorted((CONFIGS / "studies").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_study_runs_at_a_tiny_size(study, small, tmp_path):
    settings = small | {"rounds": 1, "devices": 1}
    if study.stem.startswith("rbtnet"):
        settings |= SMALL_RBTNET | {"data.path": write_table(tmp_path / "rows.csv", 200), "model.width": 24}
    if study.stem == "rbtnet_privacy":
        settings |= {"data.classes": ["Normal", "DoS", "Probe"], "data.categorical": ["kind"]}
    if study.stem.startswith(("plant", "time_order")):
        settings |= small_sites(tmp_path)
    results = fedlightning.sweep(study, settings, out=tmp_path / "out", seeds=1)
    assert not results.missing
    assert all(metrics["test"]["samples"] for row in results.rows for metrics in row.runs[0])
    labels = {row.label.partition(" (")[0] for row in results.rows}
    assert all(labels & quote.rows.keys() and not same_data for quote, same_data in results.quotes)
