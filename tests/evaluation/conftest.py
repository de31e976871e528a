import pandas as pd
import pytest

import fedlightning
from tests.samples import write_table, write_window_folders

QUICK = {"accelerator": "cpu", "compile": False, "devices": 1, "model": "MLP", "strategy": "FedAvg", "rounds": 4}


def fit_table(path, out, **settings):
    own = {"data.path": path, "data.label": "verdict", "partition.clients": 2, "local.learning_rate": 0.02}
    own |= {"encoding.categories": "one_hot", "local.batch_size": 32, "local.epochs": 2}
    return fedlightning.fit("rbtnet_table", QUICK | own | settings, out=out, quiet=True)


def predicted_on(run, path, **options):
    return fedlightning.predict(run.path, {"data.path": path}, **options)


@pytest.fixture(scope="session")
def table_run(tmp_path_factory):
    """`level` tells DoS, `kind` tells Probe, and `noise` nothing."""
    folder = tmp_path_factory.mktemp("table")
    return fit_table(write_table(folder / "rows.csv", 2000), folder / "run")


@pytest.fixture(scope="session")
def window_run(tmp_path_factory):
    """The first two features tell an attack."""
    folder = tmp_path_factory.mktemp("windows")
    settings = {"data.path": write_window_folders(folder / "data"), "participation": 1, "local.learning_rate": 0.02}
    return fedlightning.fit("feddynst_flad", QUICK | settings, out=folder / "run", quiet=True)


@pytest.fixture
def other(tmp_path):
    """300 new rows of the same kind, as text."""
    return pd.read_csv(write_table(tmp_path / "other.csv", 300, seed=1), dtype=str)


@pytest.fixture
def save(tmp_path):
    def saved(rows, name="saved.csv"):
        rows.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return saved
