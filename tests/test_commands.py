"""`fit`, `prepare` and `test`, as users call them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedlightning
from fedlightning.cli import main
from fedlightning.datamodules.shard import ClientShard
from fedlightning.errors import UserError
from fedlightning.models import FedDynST, RBTNet
from tests.samples import write_table, write_window_folders

CONFIGS = Path(__file__).parents[1] / "configs"
FLAD, TABLE = CONFIGS / "feddynst_flad.yaml", CONFIGS / "rbtnet_table.yaml"
SMALL = {
    "rounds": 4,
    "participation": 0.75,
    "local.epochs": 2,
    "local.batch_size": 32,
    "accelerator": "cpu",
    "devices": 1,
}
SMALL_RBTNET = {
    "data.label": "verdict",
    "partition.clients": 3,
    "model.blocks": 1,
    "model.hidden": 8,
    "model.width": 12,
    "local.drop_last": False,
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return SMALL | {"data.path": write_window_folders(tmp_path_factory.mktemp("windows"))}


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fedlightning.fit(FLAD, small, out=folder)
    return folder


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def assert_same_result(folder, other):
    for name in ("last", "best"):
        first, second = (torch.load(f / "checkpoints" / f"{name}.ckpt", weights_only=True) for f in (folder, other))
        torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    assert metrics_of(folder) | {"seconds": 0} == metrics_of(other) | {"seconds": 0}


def devices_of(folder):
    return [json.loads(line) for line in (folder / "devices.jsonl").read_text().splitlines()]


def events_of(folder):
    return EventAccumulator(str(folder)).Reload()


def test_a_run_learns_and_reports_it(run):
    metrics = metrics_of(run)
    assert (metrics["format"], metrics["simulated"], metrics["test"]["samples"]) == (1, False, 120)
    assert metrics["test"]["accuracy"] > 0.9
    assert metrics["clients"]["site-3"]["auc"] is None  # benign only
    batches = {"site-0": 8, "site-1": 5, "site-2": 3, "site-3": 2}
    assert metrics["steps"] == sum(2 * batches[name] for entry in metrics["history"] for name in entry["clients"])
    *phases, logging, total = metrics["seconds"].values()
    assert 0 < logging < total
    assert 0 < sum(phases) <= total


def test_the_best_round_has_the_best_mean_balanced_accuracy_on_validation(run):
    events = events_of(run)

    def mean(name, number):
        return sum(events.Scalars(f"client_validation/{name}/site-{i}")[number].value for i in range(4)) / 4

    best = max(range(1, 5), key=lambda number: (round(mean("balanced_accuracy", number), 6), -mean("loss", number)))
    assert metrics_of(run)["best_round"] == best


def test_tensorboard_has_curves_by_round_and_pictures(run):
    events = events_of(run)
    assert [event.step for event in events.Scalars("validation/accuracy")] == [0, 1, 2, 3, 4]
    wanted = {"loss/cross_entropy", "loss/mutual_information", *(f"client_weight/{name}/site-1" for name in "ALQ")}
    assert wanted <= set(events.Tags()["scalars"])
    assert {"data/mutual information (nats)", "data/samples by client and class"} <= set(events.Tags()["images"])


def test_a_checkpoint_loads_as_a_lightning_one(run):
    path = run / "checkpoints" / "best.ckpt"
    model = FedDynST.load_from_checkpoint(path, weights_only=True)
    torch.testing.assert_close(dict(model.state_dict()), torch.load(path, weights_only=True)["state_dict"])


def test_the_stored_config_repeats_the_run_from_any_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        fedlightning.fit(run / "config.yaml")
    assert_same_result(run, tmp_path / "logs" / "feddynst_flad" / "version_1")


@pytest.mark.parametrize("devices", [2, 3])
def test_weights_are_bit_equal_on_any_number_of_processes(run, small, tmp_path, devices):
    fedlightning.fit(FLAD, small | {"devices": devices}, out=tmp_path)
    assert_same_result(run, tmp_path)


def test_each_round_logs_which_rank_trained_which_client(small, tmp_path):
    metrics = fedlightning.fit(FLAD, small | {"devices": 2}, out=tmp_path)
    for logged, entry in zip(devices_of(tmp_path), metrics["history"], strict=True):
        first, second = logged["ranks"]
        assert sorted(first["clients"] + second["clients"]) == entry["clients"]
        assert first["busy_seconds"] + first["idle_seconds"] == pytest.approx(
            second["busy_seconds"] + second["idle_seconds"]
        )
        assert min(first["idle_seconds"], second["idle_seconds"]) == 0
    assert len(events_of(tmp_path).Scalars("device_seconds/busy/rank 1")) == 4


def test_many_small_clients_are_stacked_with_the_same_weights_on_any_number_of_processes(tmp_path):
    data = {"data.path": write_window_folders(tmp_path, sizes=(900, 900, 900)), "model": "LucidCNN"}
    settings = SMALL | data | {"partition": "IID", "partition.clients": 70, "participation": 0.5}
    assert fedlightning.fit(FLAD, settings, out=tmp_path / "one", quiet=True)["stack"] == 10
    fedlightning.fit(FLAD, settings | {"devices": 3, "rounds": 2}, out=tmp_path / "three", quiet=True)
    fedlightning.fit(FLAD, settings | {"devices": 2, "stack": 1}, out=tmp_path / "three", quiet=True, resume=True)
    assert_same_result(tmp_path / "one", tmp_path / "three")


def start(settings, *more, **options):
    command = [sys.executable, "-m", "fedlightning", "fit", f"--config={FLAD}", *flags(settings), *more]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, **options)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_killed_run_resumes_bit_equal_on_another_number_of_processes(small, tmp_path, compiled):
    settings = small | {"rounds": 25, "compile": compiled, "strategy.compare": "differences"}
    assert fedlightning.fit(FLAD, settings, out=tmp_path / "whole")["compiled"] == compiled
    with start(settings | {"devices": 2, "out": tmp_path / "killed"}, start_new_session=True) as process:
        next(line for line in process.stderr if line.startswith("round  2/"))
        os.killpg(process.pid, signal.SIGKILL)
    assert not (tmp_path / "killed" / "metrics.json").exists()
    with start(settings | {"devices": 3, "out": tmp_path / "killed"}, "--resume") as process:
        assert "Resuming" in process.communicate()[1]
    assert_same_result(tmp_path / "whole", tmp_path / "killed")
    assert [event.step for event in events_of(tmp_path / "killed").Scalars("loss/total")] == list(range(1, 26))
    assert [entry["round"] for entry in devices_of(tmp_path / "killed")] == list(range(1, 26))


def test_an_interrupt_says_how_to_resume_and_ends_the_ranks(small, tmp_path):
    with start(small | {"rounds": 5000, "compile": False, "devices": 2, "out": tmp_path}) as process:
        next(line for line in process.stderr if line.startswith("round    1/"))
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()  # ends when no rank holds the pipe any more
    assert process.returncode == 130
    assert f"--resume --out {tmp_path}" in rest
    assert "Traceback" not in rest


def test_a_resume_can_add_rounds(run, small, tmp_path):
    fedlightning.fit(FLAD, small | {"rounds": 2}, out=tmp_path)
    fedlightning.fit(FLAD, small, out=tmp_path, resume=True)
    assert_same_result(run, tmp_path)


def test_a_run_is_neither_overwritten_nor_resumed_with_other_settings_or_data(run, small, tmp_path):
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    with pytest.raises(UserError, match="already holds a run"):
        fedlightning.fit(FLAD, small, out=run)
    with pytest.raises(UserError, match=r"model\.eta was 0\.3, and is now 0\.5"):
        fedlightning.fit(FLAD, small | {"model.eta": 0.5}, out=run, resume=True)
    with pytest.raises(UserError, match="data have changed"):
        fedlightning.fit(FLAD, small | {"data.path": write_window_folders(tmp_path, seed=1)}, out=run, resume=True)
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before


def test_an_update_that_is_not_finite_is_left_out_and_reported(small, tmp_path, monkeypatch, caplog):
    tensors = ClientShard.tensors

    def diverging(self, split):
        x, y = tensors(self, split)
        return x * (torch.inf if len(y) == 140 else 1), y

    monkeypatch.setattr(ClientShard, "tensors", diverging)
    metrics = fedlightning.fit(FLAD, small | {"participation": 1}, out=tmp_path)
    assert [entry["left_out"] for entry in metrics["history"]] == [["site-1"]] * 4
    assert "Round 4 leaves out the update of 'site-1'" in caplog.text
    assert metrics["test"]["accuracy"] > 0.8


def test_a_run_without_any_finite_update_fails(small, tmp_path):
    with pytest.raises(UserError, match=r"local\.learning_rate"):
        fedlightning.fit(FLAD, small | {"local.learning_rate": 1e30}, out=tmp_path)


@pytest.mark.slow
def test_without_a_compiler_the_run_is_only_traced_and_says_so(small, tmp_path, monkeypatch):
    environment = os.environ | {"CXX": "no-such-compiler", "FEDLIGHTNING_CACHE": str(tmp_path / "cache")}
    with start(small | {"compile": True, "devices": 2, "out": tmp_path / "run"}, env=environment) as process:
        assert process.communicate()[1].count("cannot be compiled") == 1
    monkeypatch.setattr("fedlightning.federation.plan._STEPS_WORTH_TRACING", 1)
    assert_same_result(fedlightning.fit(FLAD, small, out=tmp_path / "traced").path, tmp_path / "run")


def test_test_repeats_the_runs_scores_or_scores_all_of_other_data(run, tmp_path, capsys):
    assert main(["test", str(run), "--json"]) == 0
    scores, metrics = json.loads(capsys.readouterr().out), metrics_of(run)
    assert scores == {key: metrics[key] for key in scores}
    other = fedlightning.test(run, {"data.path": write_window_folders(tmp_path, sizes=(50, 40), seed=2)})
    assert other["test"]["samples"] == 50 + 40 + 4 * 30
    assert other["test"]["accuracy"] > 0.9
    with pytest.raises(UserError, match="seed was 0"):
        fedlightning.test(run, {"seed": 1})


@pytest.mark.parametrize("strategy", ["FedAvg", "DynamicWeights"])
def test_a_table_trains_with_batch_norm_bit_equal_on_two_processes(tmp_path, strategy):
    settings = SMALL | SMALL_RBTNET | {"data.path": write_table(tmp_path / "rows.csv"), "strategy": strategy}
    settings["local.batch_size"] = 36  # five batches for each client of about 160 rows
    metrics = fedlightning.fit(TABLE, settings, out=tmp_path / "one")
    fedlightning.fit(TABLE, settings | {"devices": 2}, out=tmp_path / "two")
    assert_same_result(tmp_path / "one", tmp_path / "two")
    assert metrics["test"]["f1"] > 0.95
    assert sum(scores["support"] for scores in metrics["test"]["classes"].values()) == metrics["test"]["samples"]
    model = RBTNet.load_from_checkpoint(tmp_path / "one" / "checkpoints" / "last.ckpt")
    assert model.body.resnet.body[0].num_batches_tracked == 4 * 2 * 5  # rounds · epochs · batches of a client

    other = fedlightning.test(tmp_path / "one", {"data.path": write_table(tmp_path / "other.csv", 77, seed=1)})
    assert other["test"]["samples"] == 77
    assert other["test"]["accuracy"] > 0.95


def test_a_separate_test_file_is_the_global_test_set_and_no_client(tmp_path):
    files = {
        "data.path": write_table(tmp_path / "a.csv"),
        "data.test_path": write_table(tmp_path / "b.csv", 77, seed=1),
    }
    metrics = fedlightning.fit(TABLE, SMALL | SMALL_RBTNET | files | {"rounds": 1}, out=tmp_path / "run")
    assert metrics["test"]["samples"] == 77
    assert len(metrics["clients"]) == 3
    assert fedlightning.test(tmp_path / "run")["test"] == metrics["test"]


def test_the_simulated_plant_is_called_simulated_everywhere(tmp_path, capsys):
    config = f"--config={CONFIGS / 'feddynst_edge.yaml'}"
    assert main(["prepare", config]) == 0
    assert "simulated" in capsys.readouterr().out
    assert main(["fit", config, "--rounds=1", "--local.epochs=1", "--devices=1", f"--out={tmp_path}"]) == 0
    assert all("simulated" in text for text in capsys.readouterr())
    assert metrics_of(tmp_path)["simulated"] is True
    tags = events_of(tmp_path).Tags()
    assert all("simulated" in path.read_text() for path in [tmp_path / "report.html", *tmp_path.glob("[tf]*s/*")])
    assert {tag.partition("-")[0] for tag in tags["scalars"] + tags["images"]} == {"simulated"}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("compiled", [False, True])
def test_all_gpus_train_a_model_that_scores_the_same_on_a_cpu(small, tmp_path, compiled):
    settings = small | {"accelerator": "cuda", "devices": "auto", "compile": compiled}
    metrics = fedlightning.fit(FLAD, settings, out=tmp_path)
    assert metrics["compiled"] == compiled
    assert metrics["test"]["accuracy"] > 0.9
    on_cpu = fedlightning.test(tmp_path, {"accelerator": "cpu"})
    assert on_cpu["test"]["accuracy"] == pytest.approx(metrics["test"]["accuracy"], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "path", "least"),
    [
        ("feddynst_sites", "captures/sites.yaml", 0.93),
        ("feddynst_flad", "windows/flad", 0.96),
        ("feddynst_edge", None, 0.97),
    ],
)
def test_the_papers_settings_reach_their_accuracy_over_three_seeds(real_data, tmp_path, config, path, least):
    settings = {"accelerator": "cpu", "devices": 1} | ({"data.path": real_data / path} if path else {})
    runs = [
        fedlightning.fit(CONFIGS / f"{config}.yaml", settings | {"seed": s}, out=tmp_path / str(s)) for s in range(3)
    ]
    assert sum(metrics["test"]["accuracy"] for metrics in runs) / 3 >= least


def test_a_client_column_wins_over_the_configs_partitioner_but_not_over_a_flags(tmp_path):
    settings = {"data.path": write_table(tmp_path / "a.csv"), "data.label": "verdict", "data.client_column": "kind"}
    assert fedlightning.prepare(TABLE, settings).dataset.client.names == ("icmp", "tcp", "udp")
    with pytest.raises(UserError, match="Set one of them to null"):
        fedlightning.prepare(TABLE, settings | {"partition.clients": 4})
