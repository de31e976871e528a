import logging

import pytest

from fedlightning.deployment.identity import Kit
from fedlightning.deployment.kits import kits


def trial_kits(folder, sites, address="hub.example.org:8002"):
    kits(folder, sites=sites, coordinator=address)
    return {name: Kit.open(folder / name) for name in ["coordinator", *sites]}


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    return trial_kits(tmp_path_factory.mktemp("kits"), ["A", "B", "C"])


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    """Another federation with the same names."""
    return trial_kits(tmp_path_factory.mktemp("strangers"), ["A", "B", "C"])


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "fedlightning")
    return caplog
