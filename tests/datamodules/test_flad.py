import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.datamodules.sources.flad import FladWindows
from fedlightning.dataset import Split
from fedlightning.errors import UserError


def padded(lengths, features=11):
    return np.repeat(np.arange(10)[:, None] < np.array(lengths)[:, None, None], features, axis=2) * 0.5


def write(file, **arrays):
    with h5py.File(file, "w") as stored:
        stored.update(arrays)


def write_client(folder, features=11):
    folder.mkdir()
    write(folder / "a-train.hdf5", set_x=padded([1, 10, 4], features), set_y=[1, 0, 1])
    write(folder / "a-val.hdf5", set_x=padded([2], features), set_y=[0])
    write(folder / "a-test.hdf5", set_x=padded([3], features), set_y=[1])
    return folder


def load(path):
    return FladWindows(str(path)).load(seed=0)


@pytest.mark.parametrize("features", [11, 20])
def test_folders_are_clients_and_files_fix_the_split(tmp_path, features):
    write_client(tmp_path / "b", features)
    write_client(tmp_path / "a", features)
    (tmp_path / "notes").mkdir()
    data = load(tmp_path)
    assert data.client.names == ("a", "b")
    assert data.client.codes.tolist() == [0] * 5 + [1] * 5
    assert data.split.tolist() == ([Split.TRAIN] * 3 + [Split.VALIDATION, Split.TEST]) * 2
    assert [data.label.names[code] for code in data.label.codes[:3]] == ["attack", "benign", "attack"]
    assert data.x.dtype == np.float32
    np.testing.assert_array_equal(data.x, padded([1, 10, 4, 2, 3] * 2, features))
    assert [feature.kind for feature in data.features] == ["plain"] * features
    assert len(set(data.group)) == 10
    assert not data.simulated


def test_one_client_folder_will_do(tmp_path, monkeypatch):
    monkeypatch.chdir(write_client(tmp_path / "site"))
    assert load(".").client.names == ("site",)


@given(st.lists(st.integers(1, 10), min_size=1, max_size=8))
def test_length_ends_at_the_last_row_that_is_not_zero(tmp_path_factory, lengths):
    folder = write_client(tmp_path_factory.mktemp("flad") / "a")
    x = np.zeros((len(lengths), 10, 11))
    x[np.arange(len(lengths)), np.array(lengths) - 1, 4] = 0.25
    write(folder / "a-train.hdf5", set_x=x, set_y=np.zeros((len(x), 1)))
    assert load(folder).length.tolist() == [*lengths, 2, 3]


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"set_x": padded([1])}, "has no set_y"),
        ({"set_x": np.ones((1, 21)), "set_y": [1]}, r"not \(windows, packets, features\)"),
        ({"set_x": padded([1], 20), "set_y": [1]}, "same settings"),
        ({"set_x": padded([1]), "set_y": [1, 0]}, "holds 1 windows"),
        ({"set_x": padded([1]), "set_y": [2]}, "other than 0"),
        ({"set_x": padded([1]), "set_y": [b"x"]}, "not numbers"),
        ({"set_x": padded([1]) * np.nan, "set_y": [1]}, "NaN"),
        ({"set_x": padded([1]) * 1e300, "set_y": [1]}, "too large"),
        ({"set_x": padded([1, 0]), "set_y": [1, 1]}, "window 1 of set_x is all padding"),
        ({"set_x": padded([]), "set_y": []}, "holds no window"),
    ],
)
def test_wrong_contents_are_named(tmp_path, arrays, complaint):
    write_client(tmp_path / "a")
    write(write_client(tmp_path / "b") / "a-train.hdf5", **arrays)
    with pytest.raises(UserError, match=rf"b/a-train\.hdf5.*{complaint}"):
        load(tmp_path)


@pytest.mark.parametrize("kept_bytes", [0, 7, 1000, -1])
def test_a_cut_off_file_is_named(tmp_path, kept_bytes):
    file = write_client(tmp_path / "a") / "a-val.hdf5"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"a-val\.hdf5 cannot be read"):
        load(tmp_path)


@pytest.mark.parametrize("way", ["link", "soft link to a link", "storage", "virtual"])
def test_data_in_other_files_are_not_read(tmp_path, way):
    folder = write_client(tmp_path / "a")
    other, raw = str(folder / "a-test.hdf5"), tmp_path / "raw"
    padded([3]).tofile(raw)
    with h5py.File(folder / "a-val.hdf5", "w") as stored:
        stored["set_y"] = [1]
        if way == "link":
            stored["set_x"] = h5py.ExternalLink(other, "set_x")
        elif way == "soft link to a link":
            stored.update(set_x=h5py.SoftLink("/next"), next=h5py.ExternalLink(other, "set_x"))
        elif way == "storage":
            stored.create_dataset("set_x", (1, 10, 11), "f8", external=[(str(raw), 0, 880)])
        else:
            layout = h5py.VirtualLayout((1, 10, 11), "f8")
            layout[:] = h5py.VirtualSource(other, "set_x", (1, 10, 11))
            stored.create_virtual_dataset("set_x", layout)
    with pytest.raises(UserError, match="links are not followed"):
        load(folder)


def test_wrong_layouts_say_what_is_wanted(tmp_path):
    for path in (None, str(tmp_path), str(tmp_path / "absent")):
        with pytest.raises(UserError, match=r"--data\.path.*-train\.hdf5"):
            FladWindows(path).load(seed=0)
    folder = write_client(tmp_path / "a")
    (folder / "a-val.hdf5").rename(folder / "b-train.hdf5")
    with pytest.raises(UserError, match=r"holds a-train\.hdf5, b-train\.hdf5"):
        load(tmp_path)
    (folder / "b-train.hdf5").rename(tmp_path / "b-train.hdf5")
    with pytest.raises(UserError, match=r"one \*-val\.hdf5, and holds none"):
        load(folder)
    with pytest.raises(UserError, match="as well as client folders"):
        load(tmp_path)


def test_flads_own_clients(real_data):
    root = real_data / "windows" / "flad"
    data = load(root)
    assert data.client.names == ("00-WebDDoS", "01-LDAP", "02-Portmap", "03-DNS")
    part = data[(data.client.codes == 1) & (data.split == Split.VALIDATION)]
    with h5py.File(next(root.glob("01-LDAP/*-val.hdf5"))) as stored:
        np.testing.assert_allclose(part.x, stored["set_x"], rtol=1e-7)
        np.testing.assert_array_equal(part.label.codes, stored["set_y"])
