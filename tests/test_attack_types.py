"""A class for each attack type of a capture source, and a table that leaves one of its classes out."""

import csv
import json

import numpy as np
import pytest
import torch

import fedlightning
from fedlightning import models
from fedlightning.datamodules.sources import FladWindows
from fedlightning.dataset import Split
from fedlightning.errors import UserError
from tests.datamodules.test_edge_iiotset import write_release
from tests.detection.traffic import one_flow, polling, spoofed, write
from tests.samples import write_table, write_window_folders
from tests.tables.helpers import spelled
from tests.test_commands import SMALL, TABLE
from tests.traffic import wire

CLASSES = ["benign", "syn_flood", "udp_flood"]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    write(folder / "normal.pcap", polling(100, stations=20))
    write(folder / "syn.pcap", spoofed(200, 0, 20))
    write(folder / "udp.pcap", *(one_flow(wire.udp(port, 53, bytes(300)), 5, 0, 5) for port in range(1024, 1224)))
    (folder / "sites.yaml").write_text(
        "clients:\n"
        "  a: [{files: udp.pcap, label: udp_flood}, {files: normal.pcap, label: benign}]\n"
        "  b: [{files: syn.pcap, label: syn_flood}]\n"
    )
    return {"data.path": folder / "sites.yaml", "data.attack_types": True, "devices": 1, "compile": False}


@pytest.fixture(scope="module")
def run(sites):
    settings = sites | {"rounds": 15, "local.batch_size": 32, "partition": "IID", "partition.clients": 2}
    return fedlightning.fit("feddynst_sites_tuned", settings, out=sites["data.path"].parent / "run", quiet=True)


def test_the_types_are_learnt_and_tested(run):
    assert list(run["test"]["classes"]) == CLASSES and run["test"]["f1"] == 1
    assert fedlightning.test(run.path)["test"] == run["test"]


def test_the_detector_scores_any_attack_against_benign(run, tmp_path):
    detector = fedlightning.export(run.path, tmp_path / "detector")
    manifest = json.loads((detector / "detector.json").read_text())
    assert manifest["classes"] == CLASSES and min(manifest["attack_scores"]) > 0.5
    for name, is_attack in {"normal": "0", "syn": "1", "udp": "1"}.items():
        list(fedlightning.detect(detector, [run.path.parent / f"{name}.pcap"], scores=tmp_path / f"{name}.csv"))
        assert {row["attack"] for row in csv.DictReader((tmp_path / f"{name}.csv").open())} == {is_attack}


@pytest.mark.parametrize("name", ["FedDynST", "RBTNet", "FloodNet", "LucidCNN", "FedDDoS", "MLP", "LSTM", "CNNGRU"])
def test_every_model_learns_each_types_logit(name):
    model, x = (
        getattr(models, name)((4, 24), CLASSES),
        torch.randn(6, 4, 24, generator=torch.Generator().manual_seed(0)),
    )
    batches = (models.Batch(x, torch.full([6], y), torch.ones(6), torch.ones(6, model.noise_width)) for y in range(3))
    assert model(x).shape == (6, 3) and len({model.loss(batch)[0].item() for batch in batches}) == 3


def test_the_other_sources_name_their_types(tmp_path):
    write_release(tmp_path / "edge")
    settings = {"data.path": tmp_path / "edge", "data.attack_types": True}
    assert fedlightning.prepare("feddynst_edge", settings).classes == ("benign", "HTTP", "ICMP", "TCP", "UDP")
    path = str(write_window_folders(tmp_path / "flad", sizes=(20, 20, 20)))
    plain, typed = FladWindows(path).load(0), FladWindows(path, attack_types=True).load(0)
    assert spelled(typed.label) == np.where(plain.label.codes, spelled(plain.client), "benign").tolist()


def test_simulated_floods_are_a_type_and_privacy_takes_the_stated_ones(sites, tmp_path):
    settings = sites | {"data.simulated_episodes": 10, "rounds": 1, "privacy.epsilon": 8}
    classes = list(fedlightning.fit("plant", settings, out=tmp_path, quiet=True)["test"]["classes"])
    assert classes == ["benign", "flood (simulated)", "syn_flood", "udp_flood"]


def test_a_model_of_types_cannot_leave_one_out(sites):
    with pytest.raises(UserError, match=r"control.unseen_attack does not go with data.attack_types"):
        fedlightning.prepare("feddynst_sites", sites | {"control.unseen_attack": "syn_flood"})


def test_a_tables_unseen_class_touches_nothing_and_is_tested_against_benign(tmp_path):
    text, found = write_table(tmp_path / "rows.csv").read_text(), []
    settings = SMALL | {"data.label": "verdict", "model": "MLP", "rounds": 2, "control.unseen_attack": "Probe"}
    for name in ("icmp", "tcp"):  # the probes' kind
        (path := tmp_path / f"{name}.csv").write_text(text.replace("icmp", name))
        metrics = fedlightning.fit(
            TABLE, settings | {"data.path": path, "data.keep": ["kind"]}, out=tmp_path / name, quiet=True
        )
        stored = torch.load(metrics.path / "checkpoints" / "best.ckpt", weights_only=True)
        found.append(
            ({key: each.tolist() for key, each in stored["state_dict"].items()}, stored["fedlightning"]["encoder"])
        )
    assert found[0] == found[1]
    assert metrics["test"]["classes"]["attack"]["support"] == text.count("Probe")
    assert fedlightning.test(metrics.path)["test"] == metrics["test"]
    data = fedlightning.prepare(TABLE, settings | {"data.path": path}).dataset
    assert set(spelled(data.label[data.split == Split.GLOBAL_TEST])) == {"Normal", "Probe"}
    with pytest.raises(UserError, match="Normal; it must be an attack type"):
        fedlightning.prepare(TABLE, settings | {"data.path": path, "control.unseen_attack": "Normal"})
