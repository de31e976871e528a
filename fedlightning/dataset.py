"""What a data source gives: labelled samples, before any split or scaling."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal

import numpy as np

BENIGN = "benign"
WINDOW_CLASSES = (BENIGN, "attack")
SIMULATED_LABELS = ("benign (simulated)", "flood (simulated)")  # of windows that are added to real ones
HARMLESS_LABELS = (BENIGN, SIMULATED_LABELS[0])
# What data sets call the class that is no attack, the clearest name first. Zeek-style logs write a dash.
BENIGN_NAMES = (BENIGN, "normal", "legitimate", "clean", "baseline", "background", "none", "0", "-")


def benign_class(classes: Sequence[str]) -> str | None:
    """The class that is no attack, judged by its name. Letter case and a final "traffic" do not count."""
    by_name = {re.sub(r"[ _-]?traffic$", "", name.casefold()): name for name in reversed(classes)}
    return next((by_name[name] for name in BENIGN_NAMES if name in by_name), None)


def attack_flags(labels: Sequence[str], windows: bool) -> np.ndarray:
    """For each label, whether it is an attack."""
    harmless = HARMLESS_LABELS if windows else (benign_class(labels),)
    return np.array([name not in harmless for name in labels], bool)


class Split(IntEnum):
    """The part of the data that a sample serves in."""

    UNDECIDED = -1
    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    GLOBAL_TEST = 3


@dataclass(frozen=True)
class Feature:
    """One position of the samples' last axis.

    A `plain` number is only standardised, a `log` number goes through a signed log1p first, and a `category`
    holds an index into `categories`. NaN is a missing value, in tables only.
    """

    name: str
    kind: Literal["plain", "log", "category"] = "plain"
    categories: tuple[str, ...] = ()


@dataclass(frozen=True)
class Names:
    """A name for each sample, stored as `codes` [samples] into `names`."""

    codes: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def repeat(cls, name: str, samples: int) -> "Names":
        return cls(np.zeros(samples, np.int32), (name,))

    @classmethod
    def concatenate(cls, parts: Sequence["Names"]) -> "Names":
        """Join the parts; names keep the order in which they first appear."""
        index = {name: code for code, name in enumerate(dict.fromkeys(n for part in parts for n in part.names))}
        codes = [np.array([index[name] for name in part.names], np.int32)[part.codes] for part in parts]
        return cls(np.concatenate(codes), tuple(index))

    def __getitem__(self, rows: np.ndarray) -> "Names":
        return Names(self.codes[rows], self.names)


@dataclass(frozen=True)
class Dataset:
    """Flow windows or table rows, as read. Every array has a row per sample.

    Attributes:
        x: float32 [samples, packets, features] for windows, zero-padded; float64 [samples, features] for rows.
        features: the last axis of `x`.
        label: for windows `benign` or an attack type, which models see as `attack` by default; for rows the class.
        client: the source's own clients, which a partitioner may replace.
        origin: the file or capture that a sample came from.
        length: int16, the real packets of a window; 1 for a row.
        group: int64; samples of one group (a flow) stay on one side of every split.
        split: int8, a `Split` where the source fixes it, otherwise `Split.UNDECIDED`.
        simulated: whether the samples are made up.
        details: what `prepare` prints about the reading, such as hits per rule.
        warnings: what every command that uses these samples prints once, such as a cut-off file.
        input_shape: if the rows of `x` are flattened model inputs that need no encoding, the shape of one.
        time: float64, which puts the samples in order; NaN where it is unknown. None if the source has no times.
        classes: what a model tells apart, if not the default: `WINDOW_CLASSES` for windows, and the labels for rows.
    """

    x: np.ndarray
    features: tuple[Feature, ...]
    label: Names
    client: Names
    origin: Names
    length: np.ndarray
    group: np.ndarray
    split: np.ndarray
    simulated: bool = False
    details: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    input_shape: Sequence[int] | None = None
    time: np.ndarray | None = None
    classes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray) -> "Dataset":
        arrays: dict[str, Any] = {name: np.asarray(getattr(self, name))[rows] for name in self._arrays}
        return replace(self, **arrays | {name: getattr(self, name)[rows] for name in _NAMES})

    @property
    def windows(self) -> bool:
        return self.x.ndim == 3

    @property
    def is_attack(self) -> np.ndarray:
        """For each sample."""
        return attack_flags(self.label.names, self.windows)[self.label.codes]

    @property
    def _arrays(self) -> tuple[str, ...]:
        return _ARRAYS if self.time is None else (*_ARRAYS, "time")

    def with_attack_types(self) -> "Dataset":
        """These windows, with a class for each attack type that their source names, whether or not it occurs."""
        return replace(self, classes=(BENIGN, *sorted(set(self.label.names) - set(HARMLESS_LABELS))))

    @classmethod
    def concatenate(cls, parts: Sequence["Dataset"]) -> "Dataset":
        """Join parts that have the same features. Equal `group` values mean the same group in every part."""
        arrays = min((part._arrays for part in parts), key=len)
        joined: dict[str, Any] = {name: np.concatenate([getattr(p, name) for p in parts]) for name in arrays}
        joined |= {name: Names.concatenate([getattr(p, name) for p in parts]) for name in _NAMES}
        joined |= {name: tuple(dict.fromkeys(line for p in parts for line in getattr(p, name))) for name in _TEXTS}
        return cls(
            features=parts[0].features,
            simulated=any(p.simulated for p in parts),
            input_shape=parts[0].input_shape,
            **joined,
        )

    def save(self, folder: Path) -> None:
        rest = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in self._arrays:
            np.save(folder / f"{name}.npy", rest.pop(name))
        for name in _NAMES:
            np.save(folder / f"{name}.npy", rest[name].codes)
            rest[name] = rest[name].names
        (folder / "dataset.json").write_text(json.dumps(rest, default=asdict), encoding="utf-8")

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        """Memory-map what `save` wrote."""
        stored = json.loads((folder / "dataset.json").read_text(encoding="utf-8"))
        arrays = _ARRAYS if "time" in stored else (*_ARRAYS, "time")  # the JSON has it as null, or not at all
        stored |= {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in arrays}
        stored |= {name: Names(np.load(folder / f"{name}.npy"), tuple(stored[name])) for name in _NAMES}
        stored |= {name: tuple(stored[name]) for name in _TEXTS}
        stored["features"] = tuple(Feature(f["name"], f["kind"], tuple(f["categories"])) for f in stored["features"])
        return cls(**stored)


_ARRAYS = ("x", "length", "group", "split")
_NAMES = ("label", "client", "origin")
_TEXTS = ("details", "warnings", "classes")


class Source(ABC):
    """Where samples come from. A subclass's constructor arguments are the config's `data` settings."""

    only_client: str | None = None  # a real site's name: if the source has that client, it need read no other

    @abstractmethod
    def load(self, seed: int) -> Dataset:
        """Read the samples, through the cache. The same inputs and seed give the same samples in the same order."""

    def additions(self, seed: int) -> Dataset | None:
        """Simulated samples for the source's clients. They train and validate, and are never tested."""
        return None
