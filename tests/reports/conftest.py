import shutil
from pathlib import Path

import pytest
import yaml

import fedlightning
from tests.samples import write_table, write_window_folders
from tests.test_commands import FLAD, TABLE

NAME = "=1+1 <b>x</b> $a_b$ | [c](d) \\e & 50%"
QUICK = {"model": "MLP", "rounds": 3, "local.epochs": 1, "local.batch_size": 32, "devices": 1, "compile": False}


@pytest.fixture(scope="session")
def table_settings(tmp_path_factory):
    rows = write_table(tmp_path_factory.mktemp("data") / "rows.csv")
    rows.write_text(rows.read_text().replace("DoS", NAME))
    return QUICK | {"data.path": rows, "data.label": "verdict", "local.epochs": 5, "partition.clients": 3}


@pytest.fixture(scope="session")
def folders(table_settings, tmp_path_factory):
    """Small runs and studies of every kind, each with its page. Tests only read them."""
    root = tmp_path_factory.mktemp("reports")
    windows = QUICK | {"data.path": write_window_folders(tmp_path_factory.mktemp("data") / "windows")}
    crowd = {"partition.clients": 200, "local.epochs": 1, "local.drop_last": False, "rounds": 2}
    runs = {
        "table": (TABLE, table_settings),
        "seed_1": (TABLE, table_settings | {"seed": 1}),
        "tree": (TABLE, table_settings | {"reference": "tree"}),
        "crowd": (TABLE, table_settings | crowd | {"data.path": write_table(root / "many.csv", 3000)}),
        "personal": (FLAD, windows | {"strategy": "FedPer", "participation": 0.75}),
    }
    for name, (config, settings) in runs.items():
        fedlightning.fit(config, settings, out=root / name)

    methods = {"averaged": {}, "a proximal term that holds the clients back": {"strategy": "FedProx"}}
    study = {"bases": [str(TABLE)], "seeds": 3, "methods": methods | {"tree": {"reference": "tree"}}}
    (root / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    fedlightning.sweep(root / "study.yaml", table_settings | {"local.epochs": 1}, out=root / "study")
    shutil.copytree(root / "study", root / "unfinished")
    next(root.glob("unfinished/runs/tree-*/seed_2/metrics.json")).unlink()
    for begun in root.glob("unfinished/runs/a-proximal-*"):
        shutil.rmtree(begun)
    fedlightning.report(root / "unfinished")
    fedlightning.report([root / name for name in ("table", "seed_1", "tree", "personal")], out=root / "comparison")
    for name in ("batch_norm", "plant", "study"):
        fedlightning.report(Path(__file__).parents[1] / "stored" / "format_1" / name, out=root / f"released_{name}")
    return root
