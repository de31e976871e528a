import numpy as np

from fedlightning.datamodules.sources.table import Table
from fedlightning.dataset import Dataset, Feature, Names


def load(folder, content, name="t.csv", **settings):
    """Write a file, and read it as a table whose label is `label` unless a schema says otherwise."""
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(str(path), **({} if "schema" in settings else {"label": "label"}) | settings).load(0)


def spelled(names):
    return [names.names[code] for code in names.codes]


def cells(dataset):
    """Each feature's values as a list, with categories by name and None for a missing value."""
    return {
        feature.name: [
            None if np.isnan(value) else feature.categories[int(value)] if feature.kind == "category" else value
            for value in column.tolist()
        ]
        for feature, column in zip(dataset.features, dataset.x.T, strict=True)
    }


def rows(**columns):
    """A dataset from lists: one with a string is of categories, and None is missing."""
    features, x = [], []
    for name, values in columns.items():
        words = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
        features.append(Feature(name, "category" if words else "log", words))
        x.append([np.nan if value is None else words.index(value) if words else value for value in values])
    count = len(x[0])
    one = Names.repeat("all", count)
    ones, undecided = np.ones(count, np.int16), np.full(count, -1, np.int8)
    return Dataset(np.array(x, float).T, tuple(features), one, one, one, ones, np.arange(count), undecided)
