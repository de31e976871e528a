"""A run's best model with the samples that it is asked about: the run's own, as they were split, or other ones."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedlightning.config.files import Overrides
from fedlightning.datamodules.clients import Clients, digest_of
from fedlightning.datamodules.shard import class_indices
from fedlightning.datamodules.sources import Table
from fedlightning.datamodules.splits import sample_hashes
from fedlightning.dataset import Dataset, Names, Source, Split, benign_class
from fedlightning.display import listed
from fedlightning.errors import UserError, require
from fedlightning.federation.host import predictions
from fedlightning.runs.trained import TrainedRun
from fedlightning.simulation.ranks import choose_devices, pinned_threads, single_rank
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.files import find_files
from fedlightning.tables.labels import class_key, without_unused
from fedlightning.tables.unlabelled import read_inputs

log = logging.getLogger(__name__)

UNLABELLED = ""
_FREE = ("data", "name", "devices", "accelerator", "compile", "stack", "timeout", "callbacks", "loggers", "threads")
_ROWS_AT_ONCE = 16_384
_SPLIT_NAMES = {"test": "global test samples", "validation": "validation samples", "train": "training samples"}


def open_run(
    run: str | Path, overrides: Overrides, allow_import: Sequence[str], command: str, client: str | None = None
) -> TrainedRun:
    """With its model on the device that the settings choose. The overrides may change the data, but not the model."""
    trained = TrainedRun.open(run, overrides, allow_import, client)
    fixed = [change for key, change in trained.changes.items() if not key.startswith(_FREE)]
    require(not fixed, f"{command} takes other data and devices, but no other settings: {'; '.join(fixed)}.")
    require(
        trained.has_other_data or trained.metadata["data"] is not None,
        f"The data of {run} are at its sites. Name others with --data.path.",
    )
    trained.model.to(single_rank(choose_devices(trained.settings.accelerator, 1, useful=1)[0]).device)
    return trained


def source_of(run: TrainedRun) -> Source:
    """The run's own, or one that reads the other data as its model needs them."""
    source = run.settings.data
    if run.has_other_data:
        source.only_client = None
        if isinstance(source, Table) and isinstance(run.encoder, TableEncoder) and source.path:
            path = source.test_path if "data.test_path" in run.changes and source.test_path else source.path
            return source.for_model(path, run.encoder, run.metadata["classes"])
    return source


@dataclass(frozen=True)
class Samples:
    """Other data than the run's `own` are all test samples.

    Attributes:
        named_benign: Classes of the model or labels of the data that the user says are no attack.
    """

    run: TrainedRun
    clients: Clients
    own: bool
    named_benign: Sequence[str] = ()

    @classmethod
    def read(cls, run: TrainedRun, benign: str | Sequence[str] = (), keep_unlabelled: bool = False) -> "Samples":
        benign = [benign] if isinstance(benign, str) else benign
        dataset, path = source_of(run).load(run.settings.seed), run.folder.path
        require(len(dataset) > 0, "The data hold no samples. Check data.path.")
        labelled = _labelled(dataset)
        own = False
        if len(labelled):
            original = run.settings.of_site(labelled)
            own = digest_of(original, sample_hashes(original)) == run.metadata["data"]
        require(
            own or run.has_other_data,
            f"The data have changed since {path} was trained, so its test samples are unknown. "
            "Restore them, or name others with --data.path.",
        )
        kind = "flow windows" if run.metadata["windows"] else "table rows"
        require(dataset.windows == run.metadata["windows"], f"The model takes {kind}; give data of that kind.")
        if own:
            return cls(run, run.settings.deal(labelled), True, benign)
        require(keep_unlabelled or len(labelled) > 0, "No sample has a label. `predict` takes such data.")
        return cls(run, Clients.for_testing(dataset if keep_unlabelled else labelled), False, benign)

    def __post_init__(self) -> None:
        names = list(dict.fromkeys([*self.classes, *self.dataset.label.names]))
        for name in self.named_benign:
            known = class_key(name) in map(class_key, names)
            require(known, f"--benign is {name!r}, which neither the model nor the data have: {listed(names, 30)}.")
        named = list(filter(self._is_named_benign, self.classes))
        require(len(named) <= 1, f"--benign names {listed(named)}, but only one of the model's classes can be benign.")
        require(
            not self.named_benign or self.benign is not None,
            f"Name the model's benign class too, with a further --benign: one of {listed(self.classes, 30)}.",
        )

    @property
    def dataset(self) -> Dataset:
        return self.clients.dataset

    @property
    def classes(self) -> tuple[str, ...]:
        return self.run.model.classes

    @property
    def benign(self) -> int | None:
        """The index of the model's class that is no attack."""
        name = next(filter(self._is_named_benign, self.classes), benign_class(self.classes))
        return None if name is None else self.classes.index(name)

    @cached_property
    def class_of_label(self) -> np.ndarray:
        """Each label's index among the model's classes, or -1. Any name for benign means the model's benign class."""
        names = self.dataset.label.names
        found = class_indices(names, self.classes, self.dataset.windows).copy()
        if self.benign is not None and not self.own:
            harmless = np.array([benign_class([name]) is not None for name in names]) & (found < 0)
            found[harmless | np.array(list(map(self._is_named_benign, names)))] = self.benign
        return found

    def targets(self, rows: np.ndarray) -> Tensor:
        """-1 for a sample whose class the model does not know."""
        return torch.from_numpy(self.class_of_label[self.dataset.label.codes[rows]])

    def unknown_classes(self) -> dict[str, int]:
        """The samples of each label that is no class of the model. Without a benign class they are refused."""
        label = self.dataset.label
        counts = np.bincount(label.codes, minlength=len(label.names)) * (self.class_of_label < 0)
        unknown = {name: count for name, count in zip(label.names, counts.tolist(), strict=True) if count}
        require(
            not unknown or self.benign is not None,
            f"The model does not know the classes {listed(list(unknown), 20)}; it knows {listed(self.classes, 20)}. "
            "Name its benign class with --benign, so that attack is scored against benign, "
            "or leave them out with --data.drop_classes.",
        )
        return unknown

    def rows(self, split: str | None, default: str) -> tuple[np.ndarray, str]:
        """The samples of a split or `all`, in the order of the data, and what to call them."""
        choices = [*_SPLIT_NAMES, "all"]
        require(split in (None, *choices), f"split is {split!r}; choose from {', '.join(choices)}.")
        require(self.own or split in (None, "all"), "Only the run's own data have splits. Leave out --split.")
        name = (split or default) if self.own else "all"
        if name == "all":
            return np.arange(len(self.dataset) - self.clients.added), "samples"
        wanted = self.clients.test_split if name == "test" else Split[name.upper()]
        rows = np.flatnonzero(self.dataset.split[: len(self.dataset) - self.clients.added] == wanted)
        require(len(rows) > 0, f"The run has no {_SPLIT_NAMES[name]}. Choose others with --split.")
        return rows, _SPLIT_NAMES[name]

    @torch.no_grad()
    def logits(self, dataset: Dataset, rows: np.ndarray) -> Tensor:
        """Of these rows of a dataset, which are encoded some thousands at a time."""
        model, found = self.run.model, [torch.zeros(0, len(self.classes))]
        with pinned_threads(self.run.settings.threads):
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                x = torch.from_numpy(self.run.encoder(dataset[rows[start : start + _ROWS_AT_ONCE]])).to(model.device)
                found.append(predictions(model, x, torch.zeros(0), len(self.classes))[0])
        return torch.cat(found)

    def _is_named_benign(self, name: str) -> bool:
        return class_key(name) in map(class_key, self.named_benign)


def unlabelled_samples(run: TrainedRun, reason: UserError) -> list[Samples]:
    """Each file of a table that could not be read with labels, for this `reason`. It is raised if that is not why."""
    table, encoder = run.settings.data, run.encoder
    if not (isinstance(table, Table) and isinstance(encoder, TableEncoder) and "data.path" in run.changes):
        raise reason
    if any(
        key.startswith("data") and key not in ("data.path", "data.decimal", "data.text_encoding") for key in run.changes
    ):
        raise reason
    try:
        paths = find_files(table.path or "", "data.path")
        found = [read_inputs(path, table.own_schema(), encoder, table.decimal, table.text_encoding) for path in paths]
    except UserError:
        raise reason from None
    log.warning("The labels are left empty, as they cannot be read: %s", reason)
    named = (
        replace(each, label=Names.repeat(UNLABELLED, len(each)), client=Names.repeat("all", len(each)))
        for each in found
    )
    return [Samples(run, Clients.for_testing(each), own=False) for each in named]


def _labelled(dataset: Dataset) -> Dataset:
    if UNLABELLED not in dataset.label.names:
        return dataset
    kept = dataset[np.flatnonzero(dataset.label.codes != dataset.label.names.index(UNLABELLED))]
    note = f"Dropped {len(dataset) - len(kept):,} row(s) with nothing in the label column"
    return replace(kept, label=without_unused(kept.label), warnings=(*dataset.warnings, note))
