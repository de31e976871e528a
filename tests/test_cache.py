import os
import shutil
import stat

import pytest

from fedlightning.errors import UserError
from fedlightning.runs.cache import cached_dataset, cached_folder
from tests.samples import make_dataset

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Where the cache will lie, under a umask that hides nothing."""
    monkeypatch.setenv("FEDLIGHTNING_CACHE", str(tmp_path / "cache"))
    before = os.umask(0)
    yield tmp_path / "cache"
    os.umask(before)


def entry():
    return cached_folder("steps", "key", lambda folder: (folder / "file").write_bytes(b"right"))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_dataset_is_built_again_only_when_a_setting_or_an_input_changes(tmp_path):
    file, builds = tmp_path / "input", []

    def load(setting):
        return cached_dataset(setting, [file], lambda: builds.append(setting) or make_dataset([file.read_text()]))

    file.write_text("old")
    assert [load(setting).label.names for setting in (1, 1, 2)] == [("old",)] * 3
    assert builds == [1, 2]

    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_text("new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and modification time
    assert load(1).label.names == ("new",)


def test_a_build_that_fails_leaves_nothing_to_find():
    def fail(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder("test", "key", fail)
    folder = cached_folder("test", "key", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_nothing_in_a_new_cache_is_open_to_others(root):
    entry()
    assert {mode(path) for path in [root, *root.rglob("*")]} == {0o600, 0o700}


def test_an_open_cache_is_closed_and_its_unchecked_entries_are_built_again(root):
    folder = entry()
    (root / "datasets").mkdir()
    folder.with_suffix(".checksums").unlink()
    (folder / "file").write_bytes(b"wrong")
    for path in [root, *root.rglob("*")]:
        path.chmod(0o775)
    assert (entry() / "file").read_bytes() == b"right"
    assert [mode(path) for path in (root, root / "steps", root / "datasets")] == [0o700] * 3


@pytest.mark.parametrize("given", [0o755, 0o1777])
def test_a_folder_that_holds_other_things_keeps_its_mode(root, given):
    (root / "other").mkdir(parents=True)
    root.chmod(given)
    assert (mode(entry().parent), mode(root), mode(root / "other")) == (0o700, given, 0o777)


def test_a_folder_that_others_can_write_is_refused(root):
    (root / "other").mkdir(parents=True)
    with pytest.raises(UserError, match=r"Others can write.*FEDLIGHTNING_CACHE"):
        entry()
    assert [path.name for path in root.iterdir()] == ["other"]


@as_root
@pytest.mark.parametrize("part", ["", "steps"])
def test_another_users_folder_is_refused_and_left_alone(root, part):
    (root / part).mkdir(0o755, parents=True)
    os.chown(root / part, NOBODY, NOBODY)
    with pytest.raises(UserError, match="belongs to another user"):
        entry()
    assert (mode(root / part), list((root / part).iterdir())) == (0o755, [])


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda file: file.write_bytes(b"rig"), id="cut off"),
        pytest.param(lambda file: file.write_bytes(b"righu"), id="one bit"),
        pytest.param(lambda file: file.unlink(), id="missing"),
        pytest.param(lambda file: file.with_name("more").touch(0o600), id="added"),
        pytest.param(lambda file: (shutil.rmtree(file.parent), file.parent.touch(0o600)), id="no folder"),
        pytest.param(lambda file: file.parent.with_suffix(".checksums").write_bytes(b"\xff"), id="checksums"),
        pytest.param(lambda file: file.chmod(0o666), id="writable"),
        pytest.param(lambda file: os.chown(file, NOBODY, NOBODY), id="another's", marks=as_root),
    ],
)
def test_a_damaged_entry_is_built_again_once(damage, caplog):
    damage(entry() / "file")
    for _ in range(2):
        assert {path.name: path.read_bytes() for path in entry().iterdir()} == {"file": b"right"}
        assert caplog.text.count("Building it again") == 1
