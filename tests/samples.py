"""Small made-up samples for the tests of the engine."""

import h5py
import numpy as np

from fedlightning.dataset import Dataset, Feature, Names
from fedlightning.federation.encoders import ENCODERS
from fedlightning.tables.encoding import TableEncoding


def make_dataset(labels, clients=None, groups=None, x=None, length=None):
    """Windows of 4 packets and 3 features, unless `x` says otherwise; `labels` and `clients` are lists of names."""
    count = len(labels)
    x = np.random.default_rng(0).normal(size=(count, 4, 3)).astype(np.float32) if x is None else x

    def names(values):
        unique, codes = np.unique(values, return_inverse=True)
        return Names(codes.astype(np.int32), tuple(map(str, unique)))

    return Dataset(
        x=x,
        features=tuple(Feature(f"f{index}") for index in range(x.shape[-1])),
        label=names(labels),
        client=names(clients or ["only"] * count),
        origin=Names.repeat("made up", count),
        length=np.asarray(length if length is not None else [x.shape[1] if x.ndim == 3 else 1] * count, np.int16),
        group=np.asarray(groups if groups is not None else range(count), np.int64),
        split=np.full(count, -1, np.int8),
    )


def fit_encoder(clients, settings=None):
    """As the server merges it from these clients' training samples."""
    clients, settings = list(clients), settings or TableEncoding()
    kind, features = ENCODERS["windows" if clients[0].windows else "rows"], clients[0].features
    summaries = [kind.summarise(client, features, settings) for client in clients if len(client)]
    return kind.merge(summaries, clients[0].x.shape[1:], features, settings)


def write_window_folders(root, sizes=(230, 140, 90, 61), seed=0):
    """FLAD client folders whose attack windows are shifted in two features. The last client is benign only."""
    rng = np.random.default_rng(seed)
    for index, size in enumerate(sizes):
        folder = root / f"site-{index}"
        folder.mkdir(parents=True)
        for part, count in (("train", size), ("val", 30), ("test", 30)):
            y = rng.integers(2, size=count) * (index < len(sizes) - 1)
            x = rng.random((count, 10, 11)) / 2
            x[:, :, :2] += y[:, None, None] * 0.4
            x[np.arange(10) >= rng.integers(1, 11, count)[:, None]] = 0
            with h5py.File(folder / f"10t-10n-{part}.hdf5", "w") as file:
                file["set_x"], file["set_y"] = x, y
    return root


def write_table(path, rows=600, seed=0):
    """Three classes, told apart by `level` and `kind`."""
    rng = np.random.default_rng(seed)
    lines = ["level,noise,kind,verdict"]
    for _ in range(rows):
        label = rng.choice(["Normal", "DoS", "Probe"], p=[0.6, 0.3, 0.1])
        level = rng.normal(50 if label == "DoS" else 5, 1)
        lines.append(
            f"{level:.2f},{rng.random():.2f},{'icmp' if label == 'Probe' else rng.choice(['tcp', 'udp'])},{label}"
        )
    path.write_text("\n".join(lines) + "\n")
    return path
