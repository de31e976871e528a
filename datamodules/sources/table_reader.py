"""From the files of a `Table` to its samples: choose the rows, the classes and the columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedlightning.dataset import Dataset, Names, Split
from fedlightning.errors import UserError, require
from fedlightning.tables.cells import decimal_mark
from fedlightning.tables.features import after_guesses, as_features, without_label_names
from fedlightning.tables.files import TableFile, name_from_path
from fedlightning.tables.labels import (
    blanks_as_benign,
    class_key,
    present,
    read_classes,
    read_clients,
    without_unused,
)
from fedlightning.tables.names import find_columns, listed, name_key
from fedlightning.tables.rows import FileRows, check_every_file_has, interpret, joined_column, origins, renamed_cells
from fedlightning.tables.schema import Schema, shipped_schemas
from fedlightning.tables.sheet import Sheet
from fedlightning.tables.times import read_times, time_columns

if TYPE_CHECKING:
    from .table import Table


@dataclass
class TableReader:
    """Reads each file with `add`, and joins them with `dataset`.

    Attributes:
        recognised: the schema's name, if the first file's header chose it. Labels that it lacks are then classes too.
        for_training: false for a trained model's rows, which need no times and may have any label. A blank one is "".
        time_column: the one whose times are read, as the first file has it.
    """

    table: "Table"
    schema: Schema
    recognised: str | None = None
    for_training: bool = True
    time_column: str | None = None
    training_files: list[FileRows] = field(default_factory=list)
    test_files: list[FileRows] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, file: TableFile, is_test: bool) -> None:
        table, schema = self.table, self.schema
        client_column = None if is_test else table.client_column
        sheet = file.sheet(schema)
        if table.reads_times and not self.training_files:
            self.time_column = self._find_time_column(file.path, sheet)
        dropped, time_column = self._dropped(), None if is_test else self.time_column
        rows = interpret(file.path, sheet, schema, client_column, dropped, self._declared(), table.decimal, time_column)
        (self.test_files if is_test else self.training_files).append(rows)
        self.warnings += rows.warnings

    def dataset(self) -> Dataset:
        table, schema, warnings = self.table, self.schema, self.warnings
        files, names, dropped = self.training_files + self.test_files, self._column_names(), self._dropped()
        left_out = {name: dropped[key] for key, name in names.items() if key in dropped}
        if self.recognised:
            warnings.insert(0, self._recognition_warning(left_out))

        origin = origins(files)
        is_test = origin.codes >= len(self.training_files)
        label, client = self._labels(files), self._clients()
        client = Names(np.append(client.codes, np.zeros(is_test.sum(), np.int32)), client.names)
        if not self.for_training:
            label = Names(np.where(label.codes < 0, len(label.names), label.codes), (*label.names, ""))
        used = self._usable_rows(label, client, is_test)
        label, origin, client, is_test = without_unused(label[used]), origin[used], client[used], is_test[used]
        client.codes[is_test] = client.codes[0]  # a test row is no client's, and must not make one up
        if self.for_training:
            self._check_classes(label, origin, is_test)

        wanted = schema.keys(table.columns) or {key for file in self.training_files for key in file.columns}
        columns = {name: joined_column(files, key)[used] for key, name in names.items() if key in wanted}
        numeric = {key: False for file in self.training_files for key in file.categorical} | self._declared()
        protected = schema.keys(table.keep + table.columns + table.numeric + table.categorical + schema.keep)
        if not table.guesses_columns:
            protected, numeric = set(wanted), dict.fromkeys(wanted, True) | numeric
        if table.two_classes and len(present(label, ~is_test)) == 1:
            columns = without_label_names(columns, protected, warnings)
        columns = after_guesses(columns, protected, without_unused(label[~is_test]), ~is_test, warnings)
        check_every_file_has(columns, files)
        features, x = as_features(columns, numeric, ~is_test, warnings)

        kinds = [feature.kind for feature in features]
        details = [f"{file.path}: {len(file):,} rows" for file in files]
        details.append(f"Features: {kinds.count('log')} of numbers, {kinds.count('category')} of categories")
        details += [f"Left out column {name!r}: {reason}" for name, reason in left_out.items()]
        return Dataset(
            x=x,
            features=features,
            label=label,
            client=without_unused(client),
            origin=without_unused(origin),
            length=np.ones(len(x), np.int16),
            group=np.arange(len(x), dtype=np.int64),
            split=np.where(is_test, Split.GLOBAL_TEST, Split.UNDECIDED).astype(np.int8),
            details=tuple(details),
            warnings=tuple(warnings),
            time=self._times(used),
        )

    def _find_time_column(self, path: Path, sheet: Sheet) -> str | None:
        table, cells = self.table, renamed_cells(sheet, self.schema, path)
        if table.time_column:
            named = self.schema.renamed(table.time_column)
            return named if self.for_training or name_key(named) in map(name_key, cells) else None
        found = time_columns(cells, sheet.decimal or table.decimal or decimal_mark(cells, sheet.separator, str(path)))
        if not self.for_training:
            return next(iter(found), None)
        require(
            bool(found),
            f"split.by needs each row's time, but no column of {path} looks like a timestamp. "
            "Name the column in data.time_column, or set split.by to random.",
        )
        others = f", not {listed(found[1:])}" if found[1:] else ""
        self.warnings.append(f"The column {found[0]!r} gives the rows' times{others}; data.time_column names another")
        return found[0]

    def _times(self, used: np.ndarray) -> np.ndarray | None:
        """The rows of `test_path` have their side, and need none."""
        if not self.time_column:
            return None
        times, texts = np.full(len(used), np.nan), Names.concatenate([f.time for f in self.training_files if f.time])
        try:
            times[: len(texts.codes)] = read_times(texts, self.time_column)
        except UserError:
            if self.for_training:
                raise
            return None
        return times[used]

    def _recognition_warning(self, left_out: Mapping[str, str]) -> str:
        found = f"{self.training_files[0].path} has the columns of {self.recognised}, and is read with that schema"
        return f"{found}. Left out: {listed(left_out, 20)}" if left_out else found

    def _declared(self) -> dict[str, bool]:
        """Whether a column holds numbers, by key, where the schema or the user says so."""
        categorical = self.schema.keys(self.table.categorical + self.schema.categorical)
        return dict.fromkeys(categorical, False) | dict.fromkeys(self.schema.keys(self.table.numeric), True)

    def _dropped(self) -> dict[str, str]:
        """The reason for each column that the schema or the user leaves out, by key."""
        table, schema = self.table, self.schema
        wanted, unwanted = schema.keys(table.keep + table.columns), schema.keys(table.drop)
        reasons = {name_key(schema.renamed(name)): reason for name, reason in schema.drop.items()}
        reasons |= dict.fromkeys(schema.keys(filter(None, [table.time_column])), "data.time_column")
        return {key: why for key, why in reasons.items() if key not in wanted} | dict.fromkeys(unwanted, "data.drop")

    def _column_names(self) -> dict[str, str]:
        """Every column of the training files, by key. A setting that names any other column is an error."""
        table, schema = self.table, self.schema
        names: dict[str, str] = {}
        for file in self.training_files:
            names |= {key: name for key, name in file.names.items() if key not in names}
        for setting in ("columns", "keep", "drop", "categorical", "numeric"):
            asker = f"data.{setting}" if self.for_training else "the model"
            find_columns(map(schema.renamed, getattr(table, setting)), names.values(), f"{table.path}: {asker}")
        if table.time_column and self.for_training:
            find_columns([schema.renamed(table.time_column)], names.values(), f"{table.path}: data.time_column")
        # A shipped schema serves several releases, which lack one column or another; a user's may hold a slip.
        absent = [name for name in [*schema.drop, *schema.keep, *schema.categorical] if name_key(name) not in names]
        if absent and table.schema and table.schema not in shipped_schemas():
            self.warnings.append(f"{table.schema} names the column {listed(absent)}, which the table lacks")
        return names

    def _labels(self, files: Sequence[FileRows]) -> Names:
        table, column = self.table, self.schema.label
        unlisted = {class_key(name): (name, labels) for name, labels in self.schema.classes.items()}
        classes = {name: unlisted.pop(class_key(name), (name, []))[1] for name in table.classes}
        classes |= dict(unlisted.values())
        from_paths = self._labels_from_paths(files, classes) if table.label_from else {}
        texts = [file.label or Names.repeat(from_paths[file.path], len(file)) for file in files]
        may_guess = bool(table.classes) or not table.columns  # `columns` alone asks for the table as it stands
        label = read_classes(Names.concatenate(texts), classes, column, may_guess, self.warnings)
        return blanks_as_benign(label, self._allowed_classes(), self.warnings) if may_guess else label

    def _labels_from_paths(self, files: Sequence[FileRows], classes: Mapping[str, list[str]]) -> dict[Path, str]:
        """A file's name takes its folder's before it where the `classes` list it so, as in `mirai/udp`."""
        if self.table.label_from == "folder":
            return {file.path: name_from_path(file.path, folder=True) for file in files}
        stated = {class_key(text) for name, texts in classes.items() for text in (name, *texts)}
        labels = {}
        for file in files:
            name = name_from_path(file.path)
            with_folder = f"{name_from_path(file.path, folder=True)}/{name}"
            labels[file.path] = with_folder if class_key(with_folder) in stated else name
        if self.table.client_from == "folder":
            counts = Counter((self.table.client_of(file.path), labels[file.path]) for file in self.training_files)
            if repeated := sorted({name for (_, name), count in counts.items() if count > 1}):
                self.warnings.append(
                    f"A client has several files named {listed(repeated)}, and files of one name are one class. "
                    "To tell them apart, list them as FOLDER/NAME in data.classes or in a schema's classes"
                )
        return labels

    def _allowed_classes(self) -> list[str]:
        """Empty if any label is a class."""
        return self.table.classes or ([] if self.recognised else list(self.schema.classes))

    def _clients(self) -> Names:
        texts = [
            file.client or Names.repeat(self.table.client_of(file.path), len(file)) for file in self.training_files
        ]
        return read_clients(Names.concatenate(texts))

    def _usable_rows(self, label: Names, client: Names, is_test: np.ndarray) -> np.ndarray:
        table = self.table
        class_of = {class_key(text): name for name, texts in self.schema.classes.items() for text in texts}
        named = {name: class_key(name) for name in table.drop_classes}
        keys = [class_key(name) for name in label.names]
        if not table.classes and (absent := [name for name, key in named.items() if key not in keys]):
            meant = [class_of[named[name]] for name in absent if named[name] in class_of]
            hint = f", which the schema counts as {listed(meant)}" if meant else ""
            raise UserError(
                f"data.drop_classes names {listed(absent)}{hint}. Choose from the classes {listed(label.names)}."
            )
        unwanted = [code for code, key in enumerate(keys) if key in named.values()]
        faults = {f"with nothing in the label column {self.schema.label!r}": label.codes < 0}
        faults |= {f"of class {label.names[code]!r} (data.drop_classes)": label.codes == code for code in unwanted}
        faults[f"with nothing in the client column {table.client_column!r}"] = client.codes < 0
        used, dropped = np.ones(len(is_test), bool), []
        for reason, rows in faults.items():
            if count := np.count_nonzero(rows & used):
                dropped.append(f"Dropped {count:,} row(s) {reason}")
            used &= ~rows
        for path, rows in ((table.path, ~is_test), (table.test_path, is_test)):
            if path and not used[rows].any():
                raise UserError(f"No row of {path} is left. {'. '.join(dropped)}. Check these settings.")
        self.warnings += dropped
        return used

    def _check_classes(self, label: Names, origin: Names, is_test: np.ndarray) -> None:
        for known, fault, remedy in (
            (self._allowed_classes() or label.names, "unknown", "Add it to the classes"),
            (
                label.names if self.table.two_classes else present(label, ~is_test),
                "untrained",
                "Add rows of it to data.path",
            ),
        ):
            rows = np.isin(label.codes, [code for code, name in enumerate(label.names) if name not in known])
            if rows.any():
                raise UserError(
                    f"{listed(present(origin, rows), 3)}: {rows.sum():,} row(s) have the {fault} label "
                    f"{listed(present(label, rows))}; the classes are {listed(known, 20)}. "
                    f"{remedy}, or leave it out with data.drop_classes."
                )
        if lone := [label.names[code] for code in np.flatnonzero(np.bincount(label.codes) == 1)]:
            self.warnings.append(
                f"Only one row has the class {listed(lone)}; data.drop_classes leaves out a stray label"
            )
