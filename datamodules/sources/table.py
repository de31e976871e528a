"""Table files as a data source."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from fedlightning.dataset import Dataset, Names, Source, Split
from fedlightning.errors import UserError
from fedlightning.runs.cache import cached_dataset
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.features import after_guesses, as_features
from fedlightning.tables.files import find_files, read_sheet
from fedlightning.tables.labels import class_key, present, read_classes, read_clients, without_unused
from fedlightning.tables.names import find_columns, listed, name_key
from fedlightning.tables.rows import FileRows, check_every_file_has, interpret, joined_column, origins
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
        numeric: Columns to read as numbers, however many words they hold.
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
    numeric: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    drop_classes: list[str] = field(default_factory=list)
    client_column: str | None = None
    decimal: Literal[".", ","] | None = None
    text_encoding: str = "utf-8"

    @property
    def names_clients(self) -> bool:
        """Whether a setting says which client each row belongs to."""
        return bool(self.client_column)

    def load(self, seed: int) -> Dataset:
        schema = self.own_schema()
        if not self.path:
            raise UserError(f"Set --data.path to {schema.wants or 'a CSV, TSV, Parquet or ARFF file'}")
        self._refuse_contradictions(schema)
        tests = find_files(self.test_path, "data.test_path") if self.test_path else []
        held_out = {path.resolve() for path in tests}
        paths = [path for path in find_files(self.path, "data.path") if path.resolve() not in held_out]
        if not paths:
            raise UserError("data.test_path takes every file of data.path. Give it other files, or leave it out.")
        return cached_dataset([self, schema], paths + tests, lambda: self._read(schema, paths, tests))

    def for_model(self, path: str, encoder: TableEncoder, classes: Sequence[str]) -> "Table":
        """The source that reads `path` into a trained model's columns and class names, with nothing guessed."""
        columns, categorical = list(encoder.columns), list(encoder.categorical)
        numeric = [name for name in columns if name not in categorical]
        inputs = replace(self, columns=columns, categorical=categorical, numeric=numeric, keep=[], drop=[])
        return replace(inputs, path=path, test_path=None, client_column=None, classes=list(classes))

    def own_schema(self) -> Schema:
        if self.schema:
            schema = load_schema(self.schema)
            return schema.with_label(self.label) if self.label else schema
        if not self.label:
            raise UserError(
                f"Set {'' if self.path else '--data.path to a CSV, TSV, Parquet or ARFF file, and '}--data.label to "
                f"the column that holds the class, or --data.schema to one of {listed(shipped_schemas())}."
            )
        return Schema(self.label)

    def _refuse_contradictions(self, schema: Schema) -> None:
        features, client = self.keep + self.columns, [self.client_column] if self.client_column else []
        for first, second, one, other in (
            ("keep or data.columns", "drop", features, self.drop),
            ("keep or data.columns", "client_column", features, client),
            ("label", "keep, data.columns or data.client_column", [schema.label], features + client),
            ("numeric", "categorical", self.numeric, self.categorical),
        ):
            if both := schema.keys(one) & schema.keys(other):
                raise UserError(f"{listed(sorted(both))} is in data.{first} and in data.{second}. Remove it from one.")

    def _read(self, schema: Schema, paths: list[Path], tests: list[Path]) -> Dataset:
        dropped = self._dropped(schema)
        training_files = [self._read_file(path, schema, dropped, self.client_column) for path in paths]
        files = training_files + [self._read_file(path, schema, dropped, None) for path in tests]
        warnings = [line for file in files for line in file.warnings]
        names = self._column_names(schema, training_files, warnings)

        origin = origins(files)
        is_test = origin.codes >= len(paths)
        label = read_classes(Names.concatenate([file.label for file in files]), self._classes(schema), schema.label)
        client = read_clients(Names.concatenate([file.client for file in training_files]))
        client = Names(np.append(client.codes, np.zeros(is_test.sum(), np.int32)), client.names)
        used = self._usable_rows(schema, label, client, is_test, warnings)
        label, origin, client, is_test = without_unused(label[used]), origin[used], client[used], is_test[used]
        client.codes[is_test] = client.codes[0]  # a test row is no client's, and must not make one up
        self._check_classes(schema, label, origin, is_test, warnings)

        wanted = schema.keys(self.columns) or {key for file in training_files for key in file.columns}
        columns = {name: joined_column(files, key)[used] for key, name in names.items() if key in wanted}
        numeric = self._declared_numeric(schema, training_files)
        protected = schema.keys(self.keep + self.columns + self.numeric + self.categorical + schema.keep)
        columns = after_guesses(columns, protected, without_unused(label[~is_test]), ~is_test, warnings)
        check_every_file_has(columns, files)
        features, x = as_features(columns, numeric, ~is_test, warnings)

        kinds = [feature.kind for feature in features]
        details = [f"{file.path}: {len(file):,} rows" for file in files]
        details.append(f"Features: {kinds.count('log')} of numbers, {kinds.count('category')} of categories")
        details += [f"Left out column {name!r}: {dropped[key]}" for key, name in names.items() if key in dropped]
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
        )

    def _read_file(self, path: Path, schema: Schema, dropped: Collection[str], client: str | None) -> FileRows:
        return interpret(path, read_sheet(path, schema, self.text_encoding), schema, client, dropped, self.decimal)

    def _declared_numeric(self, schema: Schema, files: Sequence[FileRows]) -> dict[str, bool]:
        """Whether a column holds numbers, by key, where a file, the schema or the user says so."""
        categorical = schema.keys(self.categorical + schema.categorical).union(*(file.categorical for file in files))
        return dict.fromkeys(categorical, False) | dict.fromkeys(schema.keys(self.numeric), True)

    def _dropped(self, schema: Schema) -> dict[str, str]:
        """The reason for each column that the schema or the user leaves out, by key."""
        wanted, unwanted = schema.keys(self.keep + self.columns), schema.keys(self.drop)
        reasons = {name_key(schema.renamed(name)): reason for name, reason in schema.drop.items()}
        return {key: why for key, why in reasons.items() if key not in wanted} | dict.fromkeys(unwanted, "data.drop")

    def _column_names(self, schema: Schema, files: Sequence[FileRows], warnings: list[str]) -> dict[str, str]:
        """Every column of the training files, by key, once it is clear that the settings name no others."""
        names: dict[str, str] = {}
        for file in files:
            names |= {key: name for key, name in file.names.items() if key not in names}
        for setting in ("columns", "keep", "drop", "categorical", "numeric"):
            find_columns(map(schema.renamed, getattr(self, setting)), names.values(), f"{self.path}: data.{setting}")
        # A shipped schema serves several releases, which lack one column or another; a user's may hold a slip.
        absent = [name for name in [*schema.drop, *schema.keep, *schema.categorical] if name_key(name) not in names]
        if absent and self.schema not in shipped_schemas():
            warnings.append(f"{self.schema} names the column {listed(absent)}, which the table lacks")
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
