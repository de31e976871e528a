"""An autoencoder that learns benign samples alone."""

import csv
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedlightning
from fedlightning.dataset import Split
from fedlightning.errors import UserError
from fedlightning.models.autoencoder import threshold_shift
from fedlightning.models.classifier import with_zero_logit
from fedlightning.models.metrics import Tally
from fedlightning.runs.trained import TrainedRun
from fedlightning.tables.encoding import BOUND, TableEncoding
from tests.detection.traffic import polling, spoofed, write
from tests.samples import fit_encoder, write_table
from tests.tables.helpers import rows

QUICK = {"rounds": 4, "devices": 1, "compile": False, "local.batch_size": 32}
ROWS = QUICK | {"data.label": "verdict", "partition.clients": 3, "split.validation": 0.3, "model.code": 2}


def fit_rows(folder, lines, **settings):
    folder.mkdir(), (folder / "rows.csv").write_text("".join(lines))
    settings = ROWS | {"data.path": folder / "rows.csv"} | settings
    return fedlightning.fit("autoencoder_table", settings, out=folder / "run", quiet=True)


def learnt(run):
    stored = torch.load(run.path / "checkpoints" / "best.ckpt", weights_only=True)
    weights = {name: value.tolist() for name, value in stored["state_dict"].items()}
    return weights, stored["fedlightning"]["encoder"], run["best_round"], run["rounds"]


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("rows") / "rows.csv", 900).read_text().splitlines(keepends=True)


@pytest.fixture(scope="module")
def run(lines, tmp_path_factory):
    return fit_rows(tmp_path_factory.mktemp("benign") / "all", lines, patience=2)


@given(st.lists(st.floats(-5, 5, width=32), min_size=1, max_size=300), st.floats(0.001, 0.4))
def test_the_threshold_lies_just_above_the_benign_rank_whatever_the_attacks(odds, rate):
    logits, y = with_zero_logit(torch.tensor([*odds, -9, 9])[:, None]), torch.tensor([0] * len(odds) + [1, 1])
    wanted = sorted(odds)[min(math.ceil((len(odds) + 1) * (1 - rate)), len(odds)) - 1]
    assert wanted - 1e-9 <= threshold_shift(Tally.of(logits, y, exact=False), rate) < wanted + 0.09


def test_attacks_touch_neither_scaler_nor_weights_nor_threshold_nor_round(run, lines, tmp_path):
    benign = [line for line in lines if "DoS" not in line and "Probe" not in line]
    disguised = [line.replace("Normal", "Worm") for line in benign[1:200]]  # which would change any choice by score
    for name, changed in {"none": benign, "others": [benign[0], *disguised, *benign[1:], "9e9,0,gre,DoS\n"]}.items():
        assert learnt(fit_rows(tmp_path / name, changed, patience=2)) == learnt(run)


def test_the_threshold_keeps_its_rate_and_finds_what_was_never_learnt(run):
    trained = TrainedRun.open(run.path)
    data = trained.settings.deal(trained.settings.data.load(0)).dataset
    benign = data[(data.split == Split.VALIDATION) & ~data.is_attack]
    errors = trained.model.errors(torch.from_numpy(trained.encoder(benign))).detach().sort().values
    assert 100 < len(errors) < 199 and errors[-1] <= trained.model.log_threshold.exp() < 1.05 * errors[-1]
    assert run["test"]["recall"] == 1 and run["test"]["false_positive_rate"] < 0.05
    assert fedlightning.test(run.path)["test"] == run["test"]


def test_too_few_benign_validation_samples_for_the_rate_are_named_once(lines, tmp_path, caplog):
    fit_rows(tmp_path / "few", lines, **{"model.false_positive_rate": 0.001})
    assert caplog.text.count("benign validation samples are too few for model.false_positive_rate 0.001") == 1


def test_a_run_resumes_to_the_same_model(lines, tmp_path):
    constant = {"local.schedule": "constant"}
    whole, half = (
        fit_rows(tmp_path / "whole", lines, **constant),
        fit_rows(tmp_path / "half", lines, rounds=2, **constant),
    )
    resumed = fedlightning.fit(half.path / "config.yaml", {"rounds": 4}, out=half.path, resume=True, quiet=True)
    assert learnt(resumed) == learnt(whole)


def test_a_benign_file_trains_and_a_test_file_brings_the_attacks(lines, tmp_path):
    flagged = [
        f"{lines[0].strip()},is_attack\n",
        *(f"{line.strip()},{int('Normal' not in line)}\n" for line in lines[1:]),
    ]
    (tmp_path / "test.csv").write_text("".join(flagged[:1] + flagged[700:]))
    benign = [line for line in flagged[:700] if not line.endswith("1\n")]
    run = fit_rows(tmp_path / "benign", benign, **{"data.test_path": tmp_path / "test.csv"})
    assert run["test"]["recall"] == 1 and [rule["name"] for rule in learnt(run)[1]["rules"]] == [
        "level",
        "noise",
        "kind",
    ]
    (found,) = fedlightning.detect(fedlightning.export(run.path, tmp_path / "detector"), [tmp_path / "test.csv"])
    assert (found["class"], found["rows"]) == ("attack", np.array(run["test"]["confusion"])[:, 1].sum())


def test_benign_captures_give_a_detector(tmp_path):
    write(tmp_path / "normal.pcap", polling(100, stations=30)), write(tmp_path / "flood.pcap", spoofed(300, 0, 20))
    (tmp_path / "sites.yaml").write_text("clients: {pumps: [{files: normal.pcap, label: benign}]}")
    run = fedlightning.fit("autoencoder_sites", QUICK | {"data.path": tmp_path / "sites.yaml"}, out=tmp_path / "run")
    detector = fedlightning.export(run.path, tmp_path / "detector")
    for name, (least, most) in {"normal": (0, 0.1), "flood": (1, 1)}.items():
        list(fedlightning.detect(detector, [tmp_path / f"{name}.pcap"], scores=tmp_path / f"{name}.csv"))
        assert (
            least <= np.mean([int(row["attack"]) for row in csv.DictReader((tmp_path / f"{name}.csv").open())]) <= most
        )


@pytest.mark.parametrize(("categories", "width"), [("one_hot", 5), ("code", 4)])
def test_what_never_varied_or_occurred_stands_out(categories, width):
    benign = rows(size=[1, 1, 1], kind=["tcp", "udp", "tcp"], flag=["ok"] * 3)
    encoder = fit_encoder([benign], TableEncoding(categories=categories, novelties=True))
    usual, odd = encoder(rows(size=[1, 2 * math.e - 1], kind=["tcp", "gre"], flag=["ok", "bad"]))
    assert encoder.shape == (width,) and usual[[0, -2, -1]].tolist() == [0, 0, 0]
    assert odd[[0, -2, -1]].tolist() == pytest.approx([1, BOUND, BOUND])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.epsilon": 2}, "privacy.epsilon"),
        ({"best_by": "f1"}, "attacks would choose the round"),
        ({"strategy": "FLAD"}, "steered by scores"),
        ({"strategy": "FedPer"}, "the global model's"),
        ({"finetune.epochs": 1}, "the global model's"),
        ({"split.validation": 0}, "validation samples"),
        ({"reference": "tree"}, "learn from attacks"),
        ({"model": "MLP"}, "needs the model Autoencoder"),
        ({"split.benign_only": False}, "needs split.benign_only"),
        ({"split.benign_only": False, "best_by": "f1"}, "Set split.benign_only"),
        ({"data.drop_classes": ["Normal"]}, "needs a class that is no attack"),
    ],
)
def test_what_would_let_attacks_in_or_miss_the_threshold_is_refused(settings, message, lines, tmp_path):
    (tmp_path / "rows.csv").write_text("".join(lines))
    given = {"data.path": tmp_path / "rows.csv", "data.label": "verdict"} | settings
    with pytest.raises(UserError, match=message):
        fedlightning.fit("autoencoder_table", given, out=tmp_path / "run")
