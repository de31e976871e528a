"""`export` says how well a model validates and what it takes along, and refuses a useless one."""

import json
import shutil

import numpy as np
import pytest
import torch

import fedlightning
from fedlightning.cli import main
from fedlightning.detection.detector import Detector
from fedlightning.detection.validation import Validation
from fedlightning.display import scores_table
from fedlightning.errors import UserError
from tests.samples import write_table
from tests.test_commands import SMALL, TABLE

pytestmark = pytest.mark.xdist_group("detector")


def fit_table(folder, **changes):
    settings = SMALL | {"data.path": write_table(folder / "rows.csv"), "data.label": "verdict", "model": "MLP"}
    return fedlightning.fit(TABLE, settings | {"partition.clients": 2} | changes, out=folder / "run", quiet=True).path


def test_a_site_without_attacks_is_shown_its_validation_recall(plant_run, detector):
    metrics = json.loads((plant_run / "metrics.json").read_text())
    line = f"Validation recall of attacks: {metrics['history'][metrics['best_round'] - 1]['validation']['recall']:.4f}"
    assert line in (detector / "README.md").read_text()
    assert line in scores_table(metrics) and "hold no attack" in scores_table(metrics)


@pytest.mark.parametrize("rate", [0.0, 1.0], ids=["never alerts", "always alerts"])
def test_a_useless_model_of_windows_is_refused_whatever_its_test_accuracy(plant_run, tmp_path, rate):
    run = shutil.copytree(plant_run, tmp_path / "run")
    metrics = json.loads((run / "metrics.json").read_text())
    metrics["history"][metrics["best_round"] - 1]["validation"] |= {"recall": rate, "false_positive_rate": rate}
    (run / "metrics.json").write_text(json.dumps(metrics))
    with pytest.raises(UserError, match=f"no better than a guess.*recall of attacks: {rate:.4f}"):
        fedlightning.export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_table_model_that_learned_nothing_is_refused_with_or_without_its_data(tmp_path):
    run = fit_table(tmp_path, **{"local.learning_rate": 1e-9, "rounds": 1})
    for _ in range(2):
        with pytest.raises(UserError, match="not exported"):
            fedlightning.export(run, tmp_path / "out")
        (tmp_path / "rows.csv").unlink(missing_ok=True)


def test_a_table_model_names_its_texts_and_a_clients_own_is_judged_by_itself(tmp_path, capsys):
    run = fit_table(tmp_path, **{"finetune.epochs": 1})
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--client", "client_0"]) == 0
    for text in (capsys.readouterr().err, (tmp_path / "out" / "README.md").read_text()):
        assert "Validation recall of attacks: " in text and "kind: " in text
        assert all(f"'{name}'" in text for name in ("tcp", "udp", "icmp"))
    assert len(Detector.open(tmp_path / "out").manifest.attack_scores) == 101

    checkpoint = torch.load(run / "checkpoints" / "clients.ckpt", weights_only=True)
    for value in checkpoint["fedlightning"]["clients"]["client_1"].values():
        if isinstance(value, torch.Tensor):
            value.zero_()
    torch.save(checkpoint, run / "checkpoints" / "clients.ckpt")
    with pytest.raises(UserError, match="no better than a guess"):
        fedlightning.export(run, tmp_path / "other", client="client_1")
    (tmp_path / "rows.csv").unlink()
    with pytest.raises(UserError, match="has diverged"):
        fedlightning.export(run, tmp_path / "other", client="client_1")


def test_validation_counts_attacks_against_benign():
    found = Validation.of_scores(np.array([0.9, 0.6, 0.1, 0.2, 0.7, 0.0]), np.array([1, 1, 1, 1, 0, 0], bool))
    assert (found.recall, found.false_positive_rate, found.useless) == (0.5, 0.5, True)
    unknown = Validation.of_scores(np.array([0.1]), np.array([False]))
    assert (unknown.recall, unknown.useless, unknown.doubtful) == (None, False, True)
