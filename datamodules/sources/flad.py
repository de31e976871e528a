"""Ready-made windows in the HDF5 files that LUCID and FLAD write."""

from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np

from fedlightning.dataset import BENIGN, Dataset, Feature, Names, Source, Split
from fedlightning.errors import UserError
from fedlightning.runs.cache import cached_dataset

_ENDINGS = {Split.TRAIN: "-train.hdf5", Split.VALIDATION: "-val.hdf5", Split.TEST: "-test.hdf5"}
_LAYOUT = "a folder per client, each with one *-train.hdf5, one *-val.hdf5 and one *-test.hdf5"
_REMEDY = "Fetch the file again, or write it again with LUCID's parser."

# The files name no feature. LUCID's source gives the order of its 11; other widths go by position.
_LUCID_FEATURES = (
    "timestamp",
    "packet_length",
    "highest_layer",
    "ip_flags",
    "protocols",
    "tcp_length",
    "tcp_ack",
    "tcp_flags",
    "tcp_window_size",
    "udp_length",
    "icmp_type",
)


@dataclass
class FladWindows(Source):
    """LUCID or FLAD window files, which bring their own clients, scaling and split.

    Args:
        path: A folder of client folders, or one client folder. A client folder holds one `*-train.hdf5`, one
            `*-val.hdf5` and one `*-test.hdf5`. Or one file, which brings no split.
        attack_types: Give each folder's attacks a class of their own, named after it. FLAD's have one type each.
    """

    path: str | None = None
    attack_types: bool = False

    def load(self, seed: int) -> Dataset:
        if not self.path:
            raise UserError(f"No window files were named. Give --data.path, which must hold {_LAYOUT}.")
        path = Path(self.path).expanduser().resolve()
        if path.is_file():
            files = [(path, Split.UNDECIDED)]
        else:
            folders = _client_folders(path)
            files = [(_only_file(folder, ending), split) for folder in folders for split, ending in _ENDINGS.items()]
        dataset = cached_dataset(["flad", files], [file for file, _ in files], lambda: _read_all(files))
        if not self.attack_types:
            return dataset
        types = Names(dataset.label.codes * (dataset.client.codes + 1), (BENIGN, *dataset.client.names))
        return replace(dataset, label=Names.concatenate([types])).with_attack_types()


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. --data.path must hold {_LAYOUT}.") from None


def _holds_windows(folder: Path) -> bool:
    return folder.is_dir() and any(entry.suffix.lower() == ".hdf5" for entry in _entries(folder))


def _client_folders(root: Path) -> list[Path]:
    clients = [folder for folder in _entries(root) if _holds_windows(folder)]
    if clients and _holds_windows(root):
        raise UserError(
            f"{root} holds .hdf5 files of its own as well as client folders such as {clients[0].name}. "
            "Move those files into a client folder, or give one client folder as --data.path."
        )
    if not clients and not _holds_windows(root):
        raise UserError(f"{root} has no .hdf5 file in it or one level down. --data.path must hold {_LAYOUT}.")
    return clients or [root]


def _only_file(folder: Path, ending: str) -> Path:
    found = [entry for entry in _entries(folder) if entry.name.lower().endswith(ending) and entry.is_file()]
    if len(found) != 1:
        held = ", ".join(file.name for file in found) or "none"
        raise UserError(f"{folder} must hold exactly one *{ending}, and holds {held}. Arrange {_LAYOUT}.")
    return found[0]


def _read_all(files: list[tuple[Path, Split]]) -> Dataset:
    parts = [_read(file, split) for file, split in files]
    for (file, split), part in zip(files, parts, strict=True):
        if part.x.shape[1:] != parts[0].x.shape[1:]:
            raise UserError(
                f"{file} has windows of {part.x.shape[1:]} (packets, features), but {files[0][0]} has "
                f"{parts[0].x.shape[1:]}. Use files that were made with the same settings."
            )
        if split == Split.TRAIN and not len(part):
            raise UserError(f"{file} holds no window, so its client cannot train. Remove the client's folder.")
    whole = Dataset.concatenate(parts)
    return replace(whole, group=np.arange(len(whole)))  # the files do not say which windows share a flow


def _read(file: Path, split: Split) -> Dataset:
    x, y = _arrays(file)
    if x.ndim != 3 or 0 in x.shape[1:] or x.shape[1] > np.iinfo(np.int16).max:
        raise UserError(f"{file}: set_x has the shape {x.shape}, not (windows, packets, features). {_REMEDY}")
    if y.shape not in [(len(x),), (len(x), 1)]:
        raise UserError(f"{file}: set_y has the shape {y.shape}, but set_x holds {len(x)} windows. {_REMEDY}")
    if not np.isin(y, (0, 1)).all():
        raise UserError(f"{file}: set_y holds values other than 0 (benign) and 1 (attack). Use two-class files.")
    if not (np.abs(x) <= np.finfo(np.float32).max).all():
        raise UserError(f"{file}: set_x holds values that are NaN, infinite or too large for float32. {_REMEDY}")
    x = x.astype(np.float32)
    length = (x.any(axis=2) * np.arange(1, x.shape[1] + 1)).max(axis=1)
    if not length.all():
        raise UserError(f"{file}: window {length.argmin()} of set_x is all padding. {_REMEDY}")
    names = _LUCID_FEATURES if x.shape[2] == len(_LUCID_FEATURES) else [f"feature_{i}" for i in range(x.shape[2])]
    return Dataset(
        x=x,
        features=tuple(Feature(name) for name in names),
        label=Names(y.reshape(len(x)).astype(np.int32), (BENIGN, "attack")),
        client=Names.repeat(file.parent.name, len(x)),
        origin=Names.repeat(f"{file.parent.name}/{file.name}", len(x)),
        length=length.astype(np.int16),
        group=np.zeros(len(x), np.int64),
        split=np.full(len(x), split, np.int8),
    )


def _arrays(file: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        # Only reading, and data sets often lie on file systems that refuse locks.
        with h5py.File(file, "r", locking=False) as stored:
            return _array(file, stored, "set_x"), _array(file, stored, "set_y")
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, MemoryError) as error:  # h5py raises them all
        raise UserError(f"{file} cannot be read as HDF5: {error}. {_REMEDY}") from None


def _array(file: Path, stored: h5py.File, name: str) -> np.ndarray:
    link = stored.get(name, getlink=True)
    if link is None:
        raise UserError(f"{file} has no {name}, so it is not a LUCID or FLAD window file. {_REMEDY}")
    # Links, external storage and virtual data sets would let a downloaded file read any other file on this machine.
    array = stored[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
        raise UserError(f"{file}: {name} is not an array stored in the file itself; links are not followed. {_REMEDY}")
    if array.dtype.kind not in "biuf":
        raise UserError(f"{file}: {name} holds {array.dtype}, not numbers. {_REMEDY}")
    return np.asarray(array, np.float64)
