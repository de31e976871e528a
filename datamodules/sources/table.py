"""Table files as a data source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from fedlightning.cache import cached_dataset
from fedlightning.dataset import Dataset, Feature, Names, Source, Split
from fedlightning.errors import UserError
from fedlightning.tables.cells import Column
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.files import find_files, read_sheet
from fedlightning.tables.guesses import MAX_CATEGORIES, reason_to_leave_out
from fedlightning.tables.labels import class_key, present, read_classes, read_clients, select
from fedlightning.tables.names import find_columns, listed, name_key
from fedlightning.tables.rows import FileRows, interpret, joined_column, origins
from fedlightning.tables.schema import Schema, load_schema, shipped_schemas


@dataclass
class Table(Source):
    """Labelled rows from CSV, TSV, Parquet or ARFF files.

    Args:
        path: A file, a folder or a glob. Text files may be compressed.
        schema: A shipped schema (kdd, nsl_kdd, scada_gas, scada_water, toniot, edge_iiotset, cicddos2019) or a YAML
            file of your own.
        label: The column that holds the class. Needed without a schema.
        test_path: A file, folder or glob whose rows are the global test set.
        keep: Columns to use although the schema or a guess leaves them out.
        drop: Further columns to leave out.
        columns: Use exactly these columns, in place of the schema's choice, the guesses and keep.
        categorical: Columns whose numbers are names, such as protocol numbers.
        classes: The classes, in order; any other is an error. By default the schema's, or every label.
        drop_classes: Classes whose rows are left out.
        client_column: The column that names each row's client. It is no feature.
        decimal: The decimal mark. By default each file's own numbers decide.
        text_encoding: The character encoding of text files.
    """

    path: str | None = None
    schema: str | None = None
    label: str | None = None
    test_path: str | None = None
    keep: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    drop_classes: list[str] = field(default_factory=list)
    client_column: str | None = None
    decimal: Literal[".", ","] | None = None
    text_encoding: str = "utf-8"

    def load(self, seed: int) -> Dataset:
        schema = self._schema()
        if not self.path:
            raise UserError(f"Set --data.path to {schema.wants or 'a CSV, TSV, Parquet or ARFF file'}")
        tests = find_files(self.test_path, "data.test_path") if self.test_path else []
        held_out = {path.resolve() for path in tests}
        paths = [path for path in find_files(self.path, "data.path") if path.resolve() not in held_out]
        if not paths:
            raise UserError("data.test_path takes every file of data.path. Give it other files, or leave it out.")
        return cached_dataset([self, schema], paths + tests, lambda: self._read(schema, paths, tests))

    def for_model(self, path: str, encoder: TableEncoder, classes: Sequence[str]) -> "Table":
        """The source that reads `path` into a trained model's columns and class names, with nothing guessed."""
        inputs = replace(self, columns=list(encoder.columns), categorical=list(encoder.categorical), keep=[], drop=[])
        return replace(inputs, path=path, test_path=None, classes=list(classes))

    def _schema(self) -> Schema:
        if self.schema:
            schema = load_schema(self.schema)
            return schema.with_label(self.label) if self.label else schema
        if not self.label:
            raise UserError(
                f"Set {'' if self.path else '--data.path to a CSV, TSV, Parquet or ARFF file, and '}--data.label to "
                f"the column that holds the class, or --data.schema to one of {listed(shipped_schemas())}."
            )
        return Schema(self.label)

    def _read(self, schema: Schema, paths: list[Path], tests: list[Path]) -> Dataset:
        dropped = self._dropped(schema)
        files = [
            interpret(
                path, read_sheet(path, schema, self.text_encoding), schema, self.client_column, dropped, self.decimal
            )
            for path in paths + tests
        ]
        names = self._column_names(schema, files[: len(paths)])
        warnings = [line for file in files for line in file.warnings]
        origin = origins(files)
        is_test = origin.codes >= len(paths)
        label = read_classes(Names.concatenate([file.label for file in files]), self._classes(schema), schema.label)
        client = read_clients(Names.concatenate([file.client for file in files]))
        used = self._usable_rows(schema, label, client, is_test, warnings)
        self._check_classes(schema, label[used], origin[used], is_test[used], warnings)
        label, is_test = select(label, used), is_test[used]

        candidates = {key: name for key, name in names.items() if any(key in file.columns for file in files)}
        if self.columns:
            candidates = {key: name for key, name in candidates.items() if key in _keys(schema, self.columns)}
        columns = {name: joined_column(files, key)[used] for key, name in candidates.items()}
        columns = self._after_guesses(schema, columns, select(label, ~is_test), ~is_test, warnings)
        _check_every_file_has(columns, files)
        categorical = _keys(schema, self.categorical + schema.categorical).union(*(f.categorical for f in files))
        features, cells = [], np.empty((len(columns), len(is_test)))
        for position, (name, column) in enumerate(columns.items()):
            numeric = name_key(name) not in categorical and column[~is_test].numeric
            feature, cells[position] = _numbers(name, column, warnings) if numeric else _categories(name, column)
            features.append(feature)

        kinds = [feature.kind for feature in features]
        details = [f"{file.path}: {len(file):,} rows" for file in files]
        details.append(f"Features: {kinds.count('log')} of numbers, {kinds.count('category')} of categories")
        details += [f"Left out column {names[key]!r}: {reason}" for key, reason in dropped.items() if key in names]
        return Dataset(
            x=np.ascontiguousarray(cells.T),
            features=tuple(features),
            label=label,
            client=select(client, used),
            origin=select(origin, used),
            length=np.ones(len(is_test), np.int16),
            group=np.arange(len(is_test), dtype=np.int64),
            split=np.where(is_test, Split.GLOBAL_TEST, Split.UNDECIDED).astype(np.int8),
            details=tuple(details),
            warnings=tuple(warnings),
        )

    def _dropped(self, schema: Schema) -> dict[str, str]:
        """The reason for each column that the schema or the user leaves out, by key."""
        wanted, unwanted = _keys(schema, self.keep + self.columns), _keys(schema, self.drop)
        if both := _keys(schema, self.keep) & unwanted:
            raise UserError(f"data.keep and data.drop both name {listed(sorted(both))}. Remove it from one.")
        reasons = {name_key(schema.renamed(name)): reason for name, reason in schema.drop.items()}
        return {key: why for key, why in reasons.items() if key not in wanted} | dict.fromkeys(unwanted, "data.drop")

    def _column_names(self, schema: Schema, files: Sequence[FileRows]) -> dict[str, str]:
        """Every column of the training files, by key, once it is clear that the settings name no others."""
        names: dict[str, str] = {}
        for file in files:
            names |= {key: name for key, name in file.names.items() if key not in names}
        for setting in ("columns", "keep", "drop", "categorical"):
            find_columns(map(schema.renamed, getattr(self, setting)), names.values(), f"{self.path}: data.{setting}")
        if roles := _keys(schema, self.keep + self.columns) & _keys(schema, [schema.label, self.client_column or ""]):
            raise UserError(
                f"The label or client column {listed(sorted(roles))} cannot be a feature. "
                "Remove it from data.keep and data.columns."
            )
        return names

    def _classes(self, schema: Schema) -> dict[str, list[str]]:
        """The known classes in order, each with its other labels."""
        unlisted = {class_key(name): (name, labels) for name, labels in schema.classes.items()}
        chosen = {name: unlisted.pop(class_key(name), (name, []))[1] for name in self.classes}
        return chosen | dict(unlisted.values())

    def _usable_rows(
        self, schema: Schema, label: Names, client: Names, is_test: np.ndarray, warnings: list[str]
    ) -> np.ndarray:
        keys = [class_key(name) for name in label.names]
        if not self.classes and (absent := [name for name in self.drop_classes if class_key(name) not in keys]):
            raise UserError(f"data.drop_classes names {listed(absent)}. Choose from the classes {listed(label.names)}.")
        unwanted = [code for code, key in enumerate(keys) if key in map(class_key, self.drop_classes)]
        faults = {f"with nothing in the label column {schema.label!r}": label.codes < 0}
        faults |= {f"of class {label.names[code]!r} (data.drop_classes)": label.codes == code for code in unwanted}
        faults[f"with nothing in the client column {self.client_column!r}"] = client.codes < 0
        used, account = np.ones(len(is_test), bool), []
        for reason, rows in faults.items():
            if count := np.count_nonzero(rows & used):
                account.append(f"Dropped {count:,} row(s) {reason}")
            used &= ~rows
        for path, rows in ((self.path, ~is_test), (self.test_path, is_test)):
            if path and not used[rows].any():
                raise UserError(f"No row of {path} is left. {'. '.join(account)}. Check these settings.")
        warnings += account
        return used

    def _check_classes(
        self, schema: Schema, label: Names, origin: Names, is_test: np.ndarray, warnings: list[str]
    ) -> None:
        trained = present(label, ~is_test)
        for known, fault, remedy in (
            (self.classes or list(schema.classes) or label.names, "unknown", "Add it to the classes"),
            (trained, "untrained", "Add rows of it to data.path"),
        ):
            rows = np.isin(label.codes, [code for code, name in enumerate(label.names) if name not in known])
            if rows.any():
                raise UserError(
                    f"{listed(present(origin, rows), 3)}: {rows.sum():,} row(s) have the {fault} label "
                    f"{listed(present(label, rows))}; the classes are {listed(known, 20)}. "
                    f"{remedy}, or leave it out with data.drop_classes."
                )
        if lone := [label.names[code] for code in np.flatnonzero(np.bincount(label.codes) == 1)]:
            warnings.append(f"Only one row has the class {listed(lone)}; data.drop_classes leaves out a stray label")

    def _after_guesses(
        self, schema: Schema, columns: dict[str, Column], label: Names, training: np.ndarray, warnings: list[str]
    ) -> dict[str, Column]:
        """The columns that look like features. The test files have no say."""
        protected = _keys(schema, self.keep + self.columns + self.categorical + schema.keep + schema.categorical)
        kept, guessed = {}, []
        for name, column in columns.items():
            if name_key(name) in protected:
                kept[name] = column
            elif reason := reason_to_leave_out(name, column[training], label):
                guessed.append(f"{name!r} ({reason})")
            elif column.distinct or not name.startswith("Unnamed: "):  # a separator at the end of each line
                kept[name] = column
        account = f"Left out what looks like no feature: {', '.join(guessed)}. Name a column in data.keep to use it"
        if not kept:
            raise UserError(f"{self.path} has no feature column left. {account if guessed else 'Check data.drop'}.")
        if guessed:
            warnings.append(account)
        return kept


def _keys(schema: Schema, names: Iterable[str]) -> set[str]:
    return {name_key(schema.renamed(name)) for name in names}


def _check_every_file_has(names: Iterable[str], files: Sequence[FileRows]) -> None:
    for file in files:
        if absent := [name for name in names if name_key(name) not in file.columns]:
            raise UserError(
                f"{file.path} lacks the column {listed(absent)}, which other files have. "
                "Add it there, or leave it out with data.drop."
            )


def _numbers(name: str, column: Column, warnings: list[str]) -> tuple[Feature, np.ndarray]:
    if column.words:
        warnings.append(
            f"Column {name!r}: {np.count_nonzero(column.codes >= len(column.numbers)):,} cell(s) that are no number "
            f"count as missing ({listed(column.words, 3)}); data.categorical reads the column as categories"
        )
    return Feature(name, "log"), column.as_numbers()


def _categories(name: str, column: Column) -> tuple[Feature, np.ndarray]:
    if column.distinct > MAX_CATEGORIES:
        raise UserError(
            f"Column {name!r} has {column.distinct:,} categories; the limit is {MAX_CATEGORIES:,}. "
            "Leave it out with data.drop."
        )
    return Feature(name, "category", column.names()), np.where(column.codes < 0, np.nan, column.codes)
