import os

import pytest

from fedlightning.runs.cache import cached_dataset, cached_folder
from tests.samples import make_dataset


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
