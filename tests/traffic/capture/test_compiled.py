"""Where machine code is kept."""

import os
import tempfile

import numba
import pytest

from fedlightning.traffic.capture import compiled

NAME = f"fedlightning-kernels-{os.geteuid()}"


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The install's, the cache's and the temporary folder, none of which exists yet."""
    folders = [tmp_path / name for name in ("install", "cache", "temporary")]
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(folders[0]))
    monkeypatch.setenv("FEDLIGHTNING_CACHE", str(folders[1]))
    monkeypatch.setattr(tempfile, "tempdir", str(folders[2]))
    compiled.kernel_folder.cache_clear()
    yield folders
    compiled.kernel_folder.cache_clear()


def successor(number):
    return number + 1


@pytest.mark.parametrize("unwritable", [0, 1, 2, 3])
def test_a_kernel_runs_and_is_kept_in_the_first_writable_place_if_any(places, unwritable):
    for place in places[:unwritable]:
        place.touch()  # not even root can make a folder in a file
    assert compiled.kernel(successor)(1) == 2
    kept = [place for place in places[unwritable:] if list(place.rglob("*.nbc"))]
    assert kept == places[unwritable : unwritable + 1]
    assert str(places[0]) == numba.config.CACHE_DIR


@pytest.mark.parametrize("fault", ["open folder", "open parent", "link", "other owner"])
def test_a_place_that_others_can_write_to_is_passed_over(places, tmp_path, fault):
    folder = places[0] / NAME
    folder.mkdir(0o700, parents=True)
    places[0].chmod(0o777 if fault == "open parent" else 0o755)
    if fault == "open folder":
        folder.chmod(0o777)
    elif fault == "link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    elif fault == "other owner":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(folder, 12345, -1)
    assert compiled.kernel_folder() == places[1] / NAME
