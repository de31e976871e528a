"""Table files as a data source."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from fedlightning.dataset import Dataset, Source
from fedlightning.errors import UserError, require
from fedlightning.runs.cache import cached_dataset
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.files import TableFile, find_files, name_from_path, path_below
from fedlightning.tables.names import listed
from fedlightning.tables.recognition import recognise
from fedlightning.tables.schema import Schema, load_schema, shipped_schemas

from .table_reader import TableReader


@dataclass
class Table(Source):
    """Labelled rows from CSV, TSV, Parquet, ARFF or Excel files, or from Zeek logs.

    Args:
        path: A file, a folder or a glob. Text files may be compressed.
        schema: A shipped schema (kdd, nsl_kdd, scada_gas, scada_water, toniot, edge_iiotset, cicddos2019) or a YAML
            file of your own. By default a shipped one, if the header is its data set's.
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
        label_from: In place of label: each row's class is the name of its file, or of the folder that holds the file.
        client_from: In place of client_column: each file is a client, or each folder directly within path.
        time_column: The column of the rows' times, for split.by. It is no feature. By default the first timestamp.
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
    label_from: Literal["file", "folder"] | None = None
    client_from: Literal["file", "folder"] | None = None
    time_column: str | None = None
    # No settings: they follow from a run's others, through `adapted`.
    guesses_columns = True
    reads_times = False
    two_classes = False  # whether the model tells attack from benign alone, and so takes any label

    @property
    def names_clients(self) -> bool:
        """Whether a setting says which client each row belongs to."""
        return bool(self.client_column or self.client_from)

    def load(self, seed: int) -> Dataset:
        return self._load(for_training=True)

    def for_model(self, path: str, encoder: TableEncoder, classes: Sequence[str]) -> Source:
        """The source that reads `path` into a trained model's columns and class names, and warns of new categories.

        Other labels follow as further classes, and a row without one has the label "".
        """
        columns, categorical = list(encoder.columns), list(encoder.categorical)
        numeric = [name for name in columns if name not in categorical]
        table = replace(self, columns=columns, categorical=categorical, numeric=numeric, keep=[], drop=[])
        table = replace(table, path=path, test_path=None, client_column=None, client_from=None)
        table = table if self.two_classes else replace(table, classes=list(classes))
        return _TableForModel(table.adapted(self.reads_times, self.two_classes), encoder)

    def adapted(self, reads_times: bool, two_classes: bool) -> "Table":
        """For a run that splits by time, or that tells attack from benign alone."""
        table = copy(self)
        table.reads_times, table.two_classes = reads_times, two_classes
        return table

    def without_guesses(self) -> "Table":
        """No cell decides about a column: all are used, and hold numbers unless they are declared categorical."""
        table = copy(self)
        table.guesses_columns = False
        return table

    def own_schema(self) -> Schema:
        """The schema that the settings state, without a look at the files."""
        if not self.schema:
            return Schema(self.label or "")
        return self._relabelled(load_schema(self.schema, needs_label=not self.label_from))

    def client_of(self, file: Path) -> str:
        """The client of a file that has no client column."""
        if not self.client_from:
            return "all"
        relative = path_below(self.path or "", file)
        if self.client_from == "file":
            return (relative.parent / name_from_path(file)).as_posix()
        require(
            len(relative.parts) > 1,
            f"data.client_from is folder, but {file} is in no folder within data.path. "
            "Give the folder that holds a folder for each client.",
        )
        return relative.parts[0]

    def _load(self, for_training: bool) -> Dataset:
        schema = self.own_schema()
        if not self.path:
            wanted = f"Set --data.path to {schema.wants or 'a CSV, TSV, Parquet, ARFF or Excel file'}"
            labelled = schema.label or self.label_from
            raise UserError(wanted if labelled else f"{wanted}, and --data.label to the column that holds the class.")
        tests = find_files(self.test_path, "data.test_path") if self.test_path else []
        held_out = {path.resolve() for path in tests}
        paths = [path for path in find_files(self.path, "data.path") if path.resolve() not in held_out]
        require(bool(paths), "data.test_path takes every file of data.path. Give it other files, or leave it out.")
        modes = [for_training, self.guesses_columns, self.reads_times, self.two_classes]
        key = [self, schema, modes, list(map(str, paths + tests))]
        return cached_dataset(key, paths + tests, lambda: self._read(paths, tests, for_training))

    def _read(self, paths: list[Path], tests: list[Path], for_training: bool) -> Dataset:
        reader = None
        for position, path in enumerate(paths + tests):
            file = TableFile.read(path, self.text_encoding)
            reader = reader or self._reader(file, for_training)
            reader.add(file, is_test=position >= len(paths))
        del file  # its text is as large as the samples
        assert reader is not None
        return reader.dataset()

    def _reader(self, first_file: TableFile, for_training: bool) -> TableReader:
        """With the stated schema or, unless the user chose the columns, with one that the file is recognised by."""
        reader = TableReader(self, self.own_schema(), for_training=for_training)
        # A model of one shipped data set may be tried on its sibling, as one of KDD Cup 99 on NSL-KDD.
        may_differ = not (self.schema or self.columns) if for_training else self.schema in (None, *shipped_schemas())
        if may_differ and (known := recognise(first_file.first_rows())) and known[0] != self.schema:
            schema = self._relabelled(known[1])
            if for_training or schema.spells(self.columns, self.classes):  # as the model was trained
                reader = TableReader(self, schema, known[0], for_training)
        require(
            bool(reader.schema.label or self.label_from),
            "Set --data.label to the column that holds the class, --data.label_from to file or folder, "
            f"or --data.schema to one of {listed(shipped_schemas())}.",
        )
        self._refuse_contradictions(reader.schema)
        return reader

    def _relabelled(self, schema: Schema) -> Schema:
        return schema.with_label(self.label or "") if self.label or self.label_from else schema

    def _refuse_contradictions(self, schema: Schema) -> None:
        require(not (self.label and self.label_from), "Set data.label or data.label_from, not both.")
        require(not (self.client_column and self.client_from), "Set data.client_column or data.client_from, not both.")
        features, client = self.keep + self.columns, [self.client_column] if self.client_column else []
        for first, second, one, other in (
            ("keep or data.columns", "drop", features, self.drop),
            ("keep or data.columns", "client_column", features, client),
            ("label", "keep, data.columns or data.client_column", [schema.label], features + client),
            ("numeric", "categorical", self.numeric, self.categorical),
        ):
            if both := schema.keys(one) & schema.keys(other):
                raise UserError(f"{listed(sorted(both))} is in data.{first} and in data.{second}. Remove it from one.")


@dataclass
class _TableForModel(Source):
    table: Table
    encoder: TableEncoder

    def load(self, seed: int) -> Dataset:
        dataset = self.table._load(for_training=False)
        return replace(dataset, warnings=(*dataset.warnings, *self.encoder.unseen_warnings(dataset)))
