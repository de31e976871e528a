import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# A shell starts background jobs with Ctrl-C ignored, which the processes of our tests would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDLIGHTNING_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEDLIGHTNING_TEST_DATA"):
        pytest.skip("FEDLIGHTNING_TEST_DATA does not name the folder of public captures and tables")
    return Path(os.environ["FEDLIGHTNING_TEST_DATA"]).resolve()
