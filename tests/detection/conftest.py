import pytest

import fedlightning
from tests.detection.traffic import polling, write
from tests.test_commands import CONFIGS

QUICK = {"data.simulated_episodes": 800, "rounds": 25, "local.batch_size": 64, "devices": 1, "compile": False}


@pytest.fixture(scope="session")
def plant_run(tmp_path_factory):
    """A run of a site that has benign captures alone."""
    folder = tmp_path_factory.mktemp("plant")
    write(folder / "normal.pcap", polling(120, stations=12))
    (folder / "sites.yaml").write_text("clients: {pumps: [{files: normal.pcap, label: benign}]}")
    settings = QUICK | {"data.path": folder / "sites.yaml", "accelerator": "cpu"}
    fedlightning.fit(CONFIGS / "plant.yaml", settings, out=folder / "run", quiet=True)
    return folder / "run"


@pytest.fixture(scope="session")
def detector(plant_run):
    return fedlightning.export(plant_run, plant_run.parent / "detector")
