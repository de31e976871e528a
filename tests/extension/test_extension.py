"""Other people's models, data, strategies, callbacks and loggers."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import fedlightning
from fedlightning.callbacks import Callback
from fedlightning.cli import main
from fedlightning.datamodules.wrapped import DataModules
from fedlightning.errors import UserError
from fedlightning.models import Classifier
from fedlightning.strategies import FedProx, Scaffold
from tests.test_commands import assert_same_result
from tests.training.helpers import CUDA

ROOT = Path(__file__).parents[2]
SMALL = {"rounds": 3, "local.epochs": 2, "local.batch_size": 16, "accelerator": "cpu"}


class Images(LightningDataModule):
    """Of three classes, by which row is bright."""

    def __init__(self, seed: int = 0):
        super().__init__()
        self.seed, rng = seed, torch.Generator().manual_seed(seed)
        y = torch.randint(3, [150], generator=rng)
        self.samples = TensorDataset(
            torch.randn(150, 1, 3, 4, generator=rng) + 3 * torch.eye(3)[y][:, None, :, None], y
        )

    def train_dataloader(self):
        return DataLoader(self.samples, 32, sampler=SubsetRandomSampler(range(100)), drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.samples, 7, sampler=range(100, 120))

    def test_dataloader(self):
        return DataLoader(self.samples, 7, sampler=range(120, 150))


class Plain(LightningModule):
    """With what such modules often have: dropout, batch norm, tied and frozen weights, logging and a scheduler."""

    def __init__(self, rate: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        tied = nn.Linear(8, 8)
        layers = nn.LazyLinear(8), nn.BatchNorm1d(8), tied, nn.Dropout(0.1), tied, nn.Linear(8, 3)
        self.net = nn.Sequential(nn.Flatten(), *layers)
        self.net[-1].bias.requires_grad_(False).zero_()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return {"loss": loss}

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Ours(Classifier):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.layer = nn.Linear(12, 3)

    def forward(self, x):
        return self.layer(x.flatten(1))


class Theirs(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(12, 3)

    forward = Ours.forward

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.005)


class Rounds(Callback):
    def __init__(self, path: str | None = None):
        self.path, self.seen = path, []

    def on_round_end(self, progress, report):
        self.seen.append(progress.round)
        if self.path:
            Path(self.path).write_text(str(self.seen))


def sites():
    return {name: Images(seed) for seed, name in enumerate("abc")}


def test_objects_from_python_give_metrics_and_the_trained_model(tmp_path):
    rounds, logger = Rounds(), CSVLogger(tmp_path / "csv")
    run = fedlightning.fit(
        None, SMALL, model=Plain, data=sites(), callbacks=[rounds], loggers=[logger], out=tmp_path / "a"
    )
    assert (run["test"]["samples"], run["steps"], rounds.seen) == (90, 3 * 3 * 2 * 7, [0, 1, 2, 3])
    assert run["test"]["accuracy"] > 0.9
    x, y = Images(9).samples.tensors
    assert isinstance(run.model, Plain)
    assert (run.model(x).argmax(1) == y).float().mean() > 0.9
    assert not run.model.net[-1].bias.any()
    torch.testing.assert_close(
        Plain.load_from_checkpoint(run.path / "checkpoints" / "best.ckpt").eval()(x), run.model(x)
    )
    logged = pd.read_csv(Path(logger.log_dir, "metrics.csv"))["validation/accuracy"].dropna().tolist()
    assert logged[1:] == pytest.approx([entry["validation"]["accuracy"] for entry in run["history"]])
    assert fedlightning.test(run.path, allow_import=["tests"])["test"] == run["test"]


@pytest.mark.parametrize("strategy", [FedProx(mu=1.0), Scaffold()])
def test_a_plain_module_trains_as_the_same_classifier_does(tmp_path, strategy):
    settings = SMALL | {"local.clip_norm": 0.5, "local.schedule": "cosine", "faults.bad_clients": 0.3}
    ours, theirs = (
        fedlightning.fit(None, settings, model=model, data=sites(), strategy=strategy, out=tmp_path / model.__name__)
        for model in (Ours, Theirs)
    )
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


def test_a_plain_module_is_bit_equal_across_ranks_and_a_resume_and_is_left_as_it_was(tmp_path):
    model = Plain(rate=0.01)
    model(torch.zeros(2, 12))
    before, options = (
        model.net[1].weight.clone(),
        {"model": model, "data": sites(), "strategy": Scaffold(), "quiet": True},
    )
    fedlightning.fit(None, SMALL, out=tmp_path / "whole", **options)
    fedlightning.fit(None, SMALL | {"rounds": 1, "devices": 2}, out=tmp_path / "parts", **options)
    fedlightning.fit(None, SMALL | {"devices": 3}, out=tmp_path / "parts", resume=True, **options)
    assert_same_result(tmp_path / "whole", tmp_path / "parts")
    assert torch.equal(model.net[1].weight, before)
    with pytest.raises(UserError, match=r"strategy\.server_learning_rate was 1\.0, and is now 0\.5"):
        fedlightning.fit(None, SMALL, out=tmp_path / "parts", resume=True, **options | {"strategy": Scaffold(0.5)})


@pytest.mark.slow
def test_spawned_ranks_share_no_weights(tmp_path):
    options = {"model": Plain, "data": sites(), "quiet": True}
    for devices in (1, 3):  # with two threads, ranks are not forked
        fedlightning.fit(None, SMALL | {"threads": 2, "devices": devices}, out=tmp_path / str(devices), **options)
    assert_same_result(tmp_path / "1", tmp_path / "3")


@pytest.mark.parametrize("device", [CUDA])
def test_a_plain_module_trains_on_a_gpu(tmp_path, device):
    settings = SMALL | {"accelerator": device, "finetune.epochs": 1, "local.precision": "bfloat16"}
    run = fedlightning.fit(None, settings, model=Plain, data=sites(), strategy=Scaffold(), out=tmp_path)
    assert run["test"]["accuracy"] > 0.9
    assert run.model.device.type == "cpu"


def test_a_config_names_them_all_once_their_packages_are_allowed(tmp_path, capsys):
    modules = {name: {"class_path": f"{__name__}.Images", "init_args": {"seed": n}} for n, name in enumerate("ab")}
    config = SMALL | {
        "model": {"class_path": f"{__name__}.Plain", "init_args": {"rate": 0.03}},
        "data": {"class_path": "DataModules", "init_args": {"datamodules": modules}},
        "strategy": "FedBN",
        "callbacks": [{"class_path": f"{__name__}.Rounds", "init_args": {"path": str(tmp_path / "seen.txt")}}],
        "loggers": [{"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": str(tmp_path)}}],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = ["fit", f"--config={tmp_path / 'config.yaml'}", f"--out={tmp_path / 'run'}", "--allow-import=tests"]
    assert main(command) == 2
    assert "--allow-import lightning" in capsys.readouterr().err
    assert main([*command, "--allow-import=lightning", "--devices=2"]) == 0
    assert (tmp_path / "seen.txt").read_text() == "[0, 1, 2, 3]"
    assert len(pd.read_csv(next(tmp_path.rglob("metrics.csv")))) == 5
    assert main(["test", str(tmp_path / "run"), "--allow-import=tests"]) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": nn.Linear(12, 3)}, "must be a LightningModule"),
        ({"data": DataModules(sites(), list("abcd"))}, r"gives \[2, 3\]; it must give the logits \[2, 4\]"),
        ({"data": DataModules(sites(), list("ab"))}, "between 0 and 1"),
        ({"data": Images()}, "for each client"),
        ({"callbacks": [print]}, "is neither a fedlightning.callbacks.Callback"),
        ({"overrides": {"local.class_balance": 1}}, "needs a Classifier"),
    ],
)
def test_what_cannot_work_is_refused_in_words(tmp_path, options, words):
    with pytest.raises(UserError, match=words):
        fedlightning.fit(out=tmp_path, **{"model": Theirs, "data": sites()} | options)


@pytest.mark.parametrize(
    "arguments",
    [
        ["examples.model"],
        pytest.param(["examples.strategy"], marks=pytest.mark.slow),
        pytest.param(["examples.moon"], marks=pytest.mark.slow),
        pytest.param(["examples.data"], marks=pytest.mark.slow),
        ["fedlightning", "fit", "--config", ROOT / "examples" / "config.yaml", "--allow-import", "examples"],
    ],
)
def test_the_examples_run_and_learn(tmp_path, arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load(next(tmp_path.rglob("metrics.json")).read_text())["test"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    "lines",
    [
        "callbacks: [canary.Thing]",
        "callbacks+: canary.Thing",
        "callbacks: '[canary.Thing]'",
        "loggers: [{class_path: CSVLogger, init_args: {save_dir: elsewhere}}]",
        "loggers: [fedlightning.callbacks.TensorBoard]",
        "data: {class_path: DataModules, init_args: {datamodules: {a: canary.Thing}}}",
        "data: {class_path: DataModules, init_args: '{datamodules: {a: canary.Thing}}'}",
        "data: DataModules\ndata.datamodules.a: canary.Thing",
        "model.class_path: canary.Thing",
        "model: fedlightning.runs.os.mkdir",
        "stored: other.yaml",
        "stored: {model: canary.Thing}",
    ],
)
def test_a_config_imports_nothing_that_is_not_allowed(tmp_path, monkeypatch, lines):
    (tmp_path / "canary.py").write_text("open('imported', 'w').close()")
    (tmp_path / "other.yaml").write_text("model: canary.Thing")
    config = {"data": "EdgeIIoTset", "model": "MLP", "strategy": "FedAvg", "rounds": 1} | yaml.safe_load(lines)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path)
    assert main(["fit", "--config=config.yaml"]) == 2
    assert {path.name for path in tmp_path.iterdir()} == {"canary.py", "other.yaml", "config.yaml"}
