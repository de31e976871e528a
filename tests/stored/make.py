"""Stores runs, a study and detectors from simulated data: python -m tests.stored.make FOLDER

Run it once with each release that raises a format, and keep the folder as it is. `expected.json` holds what that
release made of them. The files name FOLDER and the host, so choose neutral ones.
"""

import json
import lzma
import os
import shutil
import sys
from pathlib import Path

import fedlightning
from tests.detection.traffic import as_bytes, polling, spoofed
from tests.samples import write_table

SITES = """\
clients:
  pumps: [{files: pumps.pcap.xz, label: benign}, {files: flood.pcap.xz, label: syn}]
  valves: [{files: valves.pcap.xz, label: benign}]
"""
STUDY = """\
title: A stored study of simulated rows
bases: {../study_base.yaml: {}}
seeds: 1
methods: {averaged: {}, adam: {strategy: FedAdam}, tree: {reference: tree}}
"""
TABLE = {"data.label": "verdict", "partition.clients": 3, "local.schedule": "constant", "local.batch_size": 32}
TINY_RBTNET = {"model.channels": 2, "model.blocks": 1, "model.hidden": 3, "model.heads": 1, "model.width": 4}
# By name: the config, the file of `data`, and the settings. Between them they hold every kind of stored state.
RUNS = {
    "batch_norm": (
        "rbtnet_table",
        "rows.csv",
        TABLE | TINY_RBTNET | {"strategy": "FedBN", "finetune.epochs": 1, "model.class_balance": 0.5, "rounds": 3},
    ),
    "own_strategy": (
        "rbtnet_table",
        "rows.csv",
        TABLE | {"model": "MLP", "strategy": "examples.strategy.Reputation", "participation": 0.7, "rounds": 2},
    ),
    "scaffold": (
        "feddynst_sites",
        "sites.yaml",
        {"strategy": "Scaffold", "model.channels": 4, "model.hidden": 4, "model.embedding": 2, "participation": 1}
        | {"rounds": 2, "local.class_balance": 0.5, "faults.dropout": 0.2},
    ),
    "plant": (
        "plant",
        "sites.yaml",
        {"data.simulated_episodes": 400, "model.hidden": 16, "model.filters": 4, "local.schedule": "constant"}
        | {"rounds": 12, "local.batch_size": 64, "strategy": "FedAvgM"},
    ),
}
DETECTORS = {"plant": "attacked.pcap.xz", "own_strategy": "rows.csv"}  # each run's input to `detect`
CPU = {"accelerator": "cpu", "devices": 1, "compile": False}


def resumed(run, data):
    """The metrics after two more rounds."""
    rounds = json.loads((run / "metrics.json").read_text())["rounds"] + 2
    settings = {"rounds": rounds, "data.path": data}
    return fedlightning.fit(run / "config.yaml", settings, out=run, resume=True, quiet=True, allow_import=["examples"])


def write_data(data):
    data.mkdir()
    captures = {
        "pumps": [polling(60, stations=12)],
        "valves": [polling(60, stations=5, rate=2)],
        "flood": [spoofed(400, 3, 10)],
        "attacked": [polling(100), spoofed(2500, 25, 12)],
    }
    for name, parts in captures.items():
        (data / f"{name}.pcap.xz").write_bytes(lzma.compress(as_bytes(*parts)))
    write_table(data / "rows.csv", rows=400)
    (data / "sites.yaml").write_text(SITES)
    (data / "study.yaml").write_text(STUDY)


def main():
    data, expected = Path("data"), {"resumed": {}, "alerts": {}}
    write_data(data)
    for name, (config, file, settings) in RUNS.items():
        settings = settings | CPU | {"data.path": data / file, "name": f"simulated_{name}"}
        run = fedlightning.fit(config, settings, out=name, quiet=True, allow_import=["examples"]).path
        metrics = resumed(shutil.copytree(run, Path("copy")), data / file)
        expected["resumed"][name] = {key: metrics[key] for key in ("history", "best_round", "test", "clients")}
        shutil.rmtree("copy")
    for name, file in DETECTORS.items():
        detector = fedlightning.export(name, f"{name}_detector", allow_import=["examples"])
        expected["alerts"][name] = list(fedlightning.detect(detector, [data / file]))[:20]
    shutil.copy("own_strategy/config.yaml", "study_base.yaml")
    fedlightning.sweep(data / "study.yaml", {"strategy": "FedAvg"}, out="study", allow_import=["examples"])
    for page in ("tables", "figures"):  # `report` writes them anew
        shutil.rmtree(Path("study", page))
    Path("study", "report.html").unlink()
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    main()
